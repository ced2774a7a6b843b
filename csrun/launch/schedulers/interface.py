"""What the launchers and csctl need of a scheduler. Each is made from the Site, without asking a daemon."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from csrun.launch.containers.interface import Container, choose_container
from csrun.launch.job.record import Record
from csrun.launch.job.spec import Allocation, Invocation, Job
from csrun.launch.site.file import Site


@dataclass(frozen=True)
class Status:
    """What a scheduler knows of a job. It is queued until `started`, and running until `ended`."""

    started: float | None = None  # seconds since the epoch
    ended: float | None = None
    exit_code: int | None = None  # as the launcher would return it
    reason: str = ""  # why it waits, or why it ended without an exit code


@dataclass(frozen=True)
class Node:
    name: str
    state: str  # "up", or the scheduler's word for what is wrong
    cpus: int
    systems: int | None = None  # None where they are not counted
    systems_in_use: int | None = None


class Scheduler(Protocol):
    """Building a request has no effects, so a dry run shows exactly what a real one does.

    A scheduler that cannot be reached raises UserError, saying how to mend that.
    """

    name: ClassVar[str]

    def cores_for(self, allocation: Allocation) -> int | None:
        """The cores that this allocation gets on a node; None means all that its process finds."""

    def nodes_for(self, allocation: Allocation, detached: bool) -> int:
        """On how many of this allocation's nodes a command would run."""

    def notices(self, job: Job) -> list[str]:
        """Say what the job asks for and will not get, or raise UserError if it must not run without."""

    def request(self, job: Job, container: Container) -> Invocation: ...

    def run(self, job: Job, request: Invocation, record: Record) -> int:
        """Run the job to its end, passing on input, output and signals, and return its exit status.

        The caller logs the output and records the end. A scheduler records only `started` and `handle`.
        """

    def detach(self, job: Job, request: Invocation, record: Record) -> None:
        """Hand the job over, so that it runs and meets its time limit with no launcher."""

    def statuses(self, records: Sequence[Record]) -> dict[str, Status]:
        """Return, by id, what is known of these jobs, leaving out any that the scheduler does not know."""

    def cancel(self, record: Record) -> None:
        """Drop a queued job, or give a running one SIGTERM and, after its grace period, SIGKILL."""

    def logs(self, record: Record, follow: bool) -> Iterator[bytes] | None:
        """Return the job's output, or None if it is all in the record's log file."""
        return None

    def log_tail(self, record: Record) -> bytes | None:
        """The same for its last lines, in a time that does not depend on how many came before."""
        return None

    def nodes(self) -> list[Node]: ...


def choose_scheduler(site: Site, kind: str | None = None) -> Scheduler:
    """`kind` is for a recorded job, whose scheduler need not be the site's present one."""
    kind = kind or site.scheduler.kind
    if kind == "kubernetes":
        from csrun.launch.schedulers.kubernetes.scheduler import KubernetesScheduler

        return KubernetesScheduler(site)
    if kind == "slurm":
        from csrun.launch.schedulers.slurm.scheduler import SlurmScheduler

        return SlurmScheduler(site)
    from csrun.launch.schedulers.local import LocalScheduler

    return LocalScheduler(site)


def container_for(site: Site) -> Container:
    if site.scheduler.kind == "kubernetes":
        from csrun.launch.containers.pod import Pod

        return Pod(site.container)
    return choose_container(site.container)
