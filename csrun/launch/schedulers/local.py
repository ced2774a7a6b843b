"""The local scheduler, which runs a job on this machine.

If the site sets systems.count, jobs wait for a free system in a first-come, first-served queue. The queue
needs no daemon. Each job holds a lock on a file in the state directory until it ends or dies. The locked
files that a job finds when it joins are the jobs ahead of it, and it starts once they leave enough systems
free.
"""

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
from csrun.launch.job.record import Record, find_state_dir
from csrun.launch.job.spec import Allocation, Invocation, Job, exit_code_of, status_of_signal
from csrun.launch.job.supervisor import (
    is_stop_signal,
    job_init_args,
    next_signal,
    signals_blocked,
    supervise,
)
from csrun.launch.schedulers.interface import Node, Scheduler, Status
from csrun.launch.site.file import Site
from csrun.system import locks

_POLL_SEC = 0.1


class QueueEntry:
    """A job's place in the queue: a locked file named `ticket.<host>@<job id>+<systems>`."""

    def __init__(self, state_dir: Path, job_id: str, systems: int = 1) -> None:
        self._path = state_dir / f"{_entry_prefix()}{job_id}+{systems}"
        with locks.exclusively(state_dir):
            self._ahead = sorted(live_entries(state_dir), key=_joined_at)
            self._descriptor = locks.create(self._path, 0o644)
            if not locks.hold(self._descriptor):
                self.leave()
                raise UserError(
                    f"systems.count needs file locks, and {state_dir} has none. "
                    "Put state_dir on a local disk."
                )

    def position(self, count: int) -> int:
        """Return the position among the waiting jobs, from 1, or 0 if this job may start.

        `count` is the number of systems on this machine.
        """
        self._ahead = list(filter(_is_held, self._ahead))
        needs = itertools.accumulate(systems_of([entry]) for entry in (*self._ahead, self._path))
        return sum(need > count for need in needs)

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        os.close(self._descriptor)


@dataclass(frozen=True)
class LocalScheduler(Scheduler):
    site: Site
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    name = "local"

    def cores_for(self, allocation: Allocation) -> int | None:
        return min(allocation.cores_per_node, self.cores) if allocation.cores_per_node else None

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
        return container.request(job, job_init_args(job.command))

    def run(self, job: Job, request: Invocation, record: Record) -> int:
        gpus = local_gpus(job.allocation.gpus)
        with signals_blocked():
            if entry := self._join_queue(job):
                # Leave only after the end is recorded, so that csctl never shows too many jobs running.
                atexit.register(entry.leave)
            return self._run(job, request, record, entry, gpus)

    def detach(self, job: Job, request: Invocation, record: Record) -> None:
        """Run the job in a forked child, which inherits the launcher's locks and its place in the queue."""
        gpus, entry = local_gpus(job.allocation.gpus), self._join_queue(job)
        sys.stdout.flush()
        with signals_blocked():
            if pid := os.fork():
                record.update(pid=pid)
                return
            try:
                _daemonize(record)
                record.finish(exit_code_of(self._run(job, request, record, entry, gpus)))
            except Exception as error:
                print(error, file=sys.stderr)
                record.finish(None, "It could not be started; see its log")
            finally:
                if entry:
                    entry.leave()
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
                os.killpg(os.getpgid(record.pid), signal.SIGCONT)  # in case it was suspended with Ctrl-Z
        elif record.launcher_is_alive():
            raise UserError(f"{record.id} runs on {record.host}, out of reach from here. Cancel it there.")

    def nodes(self) -> list[Node]:
        count, in_use, state_dir = self.site.systems.count, 0, find_state_dir(self.site)
        with contextlib.suppress(OSError), locks.exclusively(state_dir):
            in_use = systems_of(live_entries(state_dir))
        return [Node(os.uname().nodename, "up", self.cores, count, count and min(in_use, count))]

    def _join_queue(self, job: Job) -> QueueEntry | None:
        if job.needs_system and self.site.systems.count:
            return QueueEntry(find_state_dir(self.site), job.id, job.systems)
        return None

    def _run(
        self, job: Job, request: Invocation, record: Record, entry: QueueEntry | None, gpus: dict[str, str]
    ) -> int:
        if entry and (number := self._wait(job, entry)):
            return status_of_signal(number)
        record.update(started=time.time())
        return supervise(request, job.time_limit_sec, job.grace_sec, gpus)

    def _wait(self, job: Job, entry: QueueEntry) -> int | None:
        """Wait until the job may start. Return the signal that interrupted the wait, if any."""
        count = self.site.systems.count or 1
        if position := entry.position(count):
            wanted = "a system" if job.systems == 1 else f"{job.systems} systems"
            print(f"{job.id} is number {position} in the queue for {wanted}.", file=sys.stderr)
        while entry.position(count):
            if is_stop_signal(number := next_signal(_POLL_SEC)):
                return number
        return None


def _daemonize(record: Record) -> None:
    """Close all files inherited from the caller, or `id=$(csrun_wse --detach ...)` would wait for the job."""
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(record.path("output.log"), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            # Files opened by Python are not inheritable.
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def live_entries(state_dir: Path) -> list[Path]:
    """Return the queue's locked files, and delete those of killed jobs. Lock the state directory first."""
    held = []
    for entry in state_dir.iterdir():
        if entry.name.startswith(_entry_prefix()):
            if _is_held(entry):
                held.append(entry)
            else:
                with contextlib.suppress(OSError):  # it may belong to another user
                    entry.unlink()
    return held


def systems_of(entries: list[Path]) -> int:
    """Return how many systems these jobs need in total. A name without a number counts as one."""
    matches = [re.search(r"\+([0-9]+)$", entry.name) for entry in entries]
    return sum(int(match[1]) if match else 1 for match in matches)


def _joined_at(entry: Path) -> int:
    with contextlib.suppress(OSError):
        return entry.stat().st_mtime_ns
    return 0


def _is_held(entry: Path) -> bool:
    try:
        return locks.is_held(entry)
    except OSError:
        return False


def _entry_prefix() -> str:
    return f"ticket.{os.uname().nodename}@"  # hosts that share a home folder have separate queues
