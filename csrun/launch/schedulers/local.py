"""Run a job on this machine: at once, or when one of the site's counted systems is free."""

import atexit
import contextlib
import itertools
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.containers.interface import Container
from csrun.launch.job.gpus import local_gpus
from csrun.launch.job.record import Record
from csrun.launch.job.spec import Allocation, Invocation, Job, exit_code_of, status_of_signal
from csrun.launch.job.state_dir import find_state_dir
from csrun.launch.job.supervisor import (
    is_stop_signal,
    next_signal,
    signals_blocked,
    supervise,
    supervised_request,
)
from csrun.launch.schedulers.interface import Node, Scheduler, Status
from csrun.launch.site.file import Site
from csrun.system import locks

_POLL_SEC = 0.1


@dataclass(frozen=True)
class LocalScheduler(Scheduler):
    site: Site
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    name = "local"

    def cores_for(self, allocation: Allocation) -> int | None:
        return allocation.cores_per_node and min(allocation.cores_per_node, self.cores)

    def nodes_for(self, allocation: Allocation, detached: bool) -> int:
        return 1

    def notices(self, job: Job) -> list[str]:
        if not job.needs_system:
            return []
        if (count := self.site.systems.count) and job.systems > count:
            raise UserError(
                f"num_csx is {job.systems}, but the site's systems.count is {count}. Ask for fewer."
            )
        notices = []
        if job.allocation.nodes > 1:
            notices.append(
                f"The local scheduler has one node, not {job.allocation.nodes}; the job runs once, here."
            )
        if (job.allocation.cores_per_node or 0) > self.cores:
            notices.append(
                f"The job asks for {job.allocation.cores_per_node} cores and gets the {self.cores} here."
            )
        return notices

    def request(self, job: Job, container: Container) -> Invocation:
        return supervised_request(job, container)

    def run(self, job: Job, request: Invocation, record: Record) -> int:
        gpus = _gpus_for(job)
        with signals_blocked():
            if ticket := self._join_queue(job):
                atexit.register(ticket.give_up)  # once the end is recorded: csctl never shows a job too many
            return self._run(job, request, record, ticket, gpus)

    def detach(self, job: Job, request: Invocation, record: Record) -> None:
        """Go on in a child, which inherits the launcher's locks and so its place in the queue."""
        gpus, ticket = _gpus_for(job), self._join_queue(job)
        sys.stdout.flush()
        with signals_blocked():
            if pid := os.fork():
                record.update(pid=pid)
                return
            try:
                _leave_the_caller(record)
                record.finish(exit_code_of(self._run(job, request, record, ticket, gpus)))
            except Exception as error:
                print(error, file=sys.stderr)
                record.finish(None, "It could not be started; see its log")
            finally:
                if ticket:
                    ticket.give_up()
                os._exit(0)

    def statuses(self, records: Sequence[Record]) -> dict[str, Status]:
        return {
            record.id: Status(record.started, reason="" if record.started else "Waiting for a system")
            for record in records
            if record.launcher_is_alive()
        }

    def cancel(self, record: Record) -> None:
        if record.signal_launcher(signal.SIGTERM):
            with contextlib.suppress(OSError):
                os.killpg(os.getpgid(record.pid), signal.SIGCONT)  # after Ctrl-Z
        elif record.launcher_is_alive():
            raise UserError(f"{record.id} runs on {record.host}, out of reach from here. Cancel it there.")

    def nodes(self) -> list[Node]:
        count, in_use, state_dir = self.site.systems.count, 0, find_state_dir(self.site)
        with contextlib.suppress(OSError), locks.exclusively(state_dir):
            in_use = systems_of(live_entries(state_dir))
        return [Node(os.uname().nodename, "up", self.cores, count, count and min(in_use, count))]

    def _join_queue(self, job: Job) -> QueueEntry | None:
        queues = job.needs_system and self.site.systems.count
        return QueueEntry(find_state_dir(self.site), job.id, job.systems) if queues else None

    def _run(
        self, job: Job, request: Invocation, record: Record, ticket: QueueEntry | None, gpus: dict[str, str]
    ) -> int:
        if ticket and (number := self._wait(job, ticket)):
            return status_of_signal(number)
        record.update(started=time.time())
        return supervise(request, job.time_limit_sec, job.grace_sec, gpus)

    def _wait(self, job: Job, ticket: QueueEntry) -> int | None:
        """Return the signal that cut the wait short, if one did."""
        count = self.site.systems.count or 1
        if place := ticket.place(count):
            wanted = "a system" if job.systems == 1 else f"{job.systems} systems"
            print(f"{job.id} is number {place} in the queue for {wanted}.", file=sys.stderr)
        while ticket.place(count):
            if is_stop_signal(number := next_signal(_POLL_SEC)):
                return number
        return None


def _gpus_for(job: Job) -> dict[str, str]:
    return local_gpus(job.allocation.gpus) if job.allocation.gpus else {}


def _leave_the_caller(record: Record) -> None:
    """Keep nothing of the caller's open, or `id=$(csrun_wse --detach ...)` would wait for the job."""
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(record.path("output.log"), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):  # ours are not inheritable
                os.close(descriptor)


class QueueEntry:
    def __init__(self, state_dir: Path, job_id: str, systems: int = 1) -> None:
        self._path = state_dir / f"{_prefix()}{job_id}+{systems}"
        with locks.exclusively(state_dir):
            self._ahead = sorted(live_entries(state_dir), key=_joined_at)
            self._descriptor = locks.create(self._path, 0o644)
            if not locks.hold(self._descriptor):
                self.give_up()
                raise UserError(
                    f"systems.count needs file locks, and {state_dir} has none. "
                    "Put state_dir on a local disk."
                )

    def place(self, count: int) -> int:
        """Among the jobs that wait for one of `count` systems, from 1; 0 once this one may start."""
        self._ahead = list(filter(_is_held, self._ahead))
        needs = itertools.accumulate(systems_of([ticket]) for ticket in (*self._ahead, self._path))
        return sum(need > count for need in needs)

    def give_up(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        os.close(self._descriptor)


def live_entries(state_dir: Path) -> list[Path]:
    """Call this with the folder locked: it clears away the tickets of killed jobs."""
    held = []
    for ticket in state_dir.iterdir():
        if ticket.name.startswith(_prefix()):
            if _is_held(ticket):
                held.append(ticket)
            else:
                with contextlib.suppress(OSError):  # another user's
                    ticket.unlink()
    return held


def systems_of(tickets: list[Path]) -> int:
    """A ticket with no number is from an earlier release."""
    return sum(int(match[1]) if (match := re.search(r"\+([0-9]+)$", each.name)) else 1 for each in tickets)


def _joined_at(ticket: Path) -> int:
    with contextlib.suppress(OSError):
        return ticket.stat().st_mtime_ns
    return 0


def _is_held(ticket: Path) -> bool:
    try:
        return locks.is_held(ticket)
    except OSError:
        return False


def _prefix() -> str:
    return f"ticket.{os.uname().nodename}@"  # hosts that share a home folder each have their own systems
