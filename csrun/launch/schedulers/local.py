"""Run a job on this machine: at once, or when one of the site's counted systems is free."""

import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from csrun.errors import UserError
from csrun.launch.containers.interface import Container
from csrun.launch.gpus import local_gpus
from csrun.launch.job import Allocation, Invocation, Job, exit_code_of, status_after
from csrun.launch.records.record import Record
from csrun.launch.records.state_dir import find_state_dir
from csrun.launch.schedulers.interface import Node, Scheduler, Status
from csrun.launch.schedulers.local_queue import Ticket, held_tickets, systems_of
from csrun.launch.site_file import Site
from csrun.launch.supervisor import ends_the_wait, next_signal, signals_held, supervise, supervised_request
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
        with signals_held():
            if ticket := self._join_queue(job):
                atexit.register(ticket.give_up)  # once the end is recorded: csctl never shows a job too many
            return self._run(job, request, record, ticket, gpus)

    def detach(self, job: Job, request: Invocation, record: Record) -> None:
        """Go on in a child, which inherits the launcher's locks and so its place in the queue."""
        gpus, ticket = _gpus_for(job), self._join_queue(job)
        sys.stdout.flush()
        with signals_held():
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
            if record.launcher_lives()
        }

    def cancel(self, record: Record) -> None:
        if record.signal_launcher(signal.SIGTERM):
            with contextlib.suppress(OSError):
                os.killpg(os.getpgid(record.pid), signal.SIGCONT)  # after Ctrl-Z
        elif record.launcher_lives():
            raise UserError(f"{record.id} runs on {record.host}, out of reach from here. Cancel it there.")

    def nodes(self) -> list[Node]:
        count, in_use, state_dir = self.site.systems.count, 0, find_state_dir(self.site)
        with contextlib.suppress(OSError), locks.exclusively(state_dir):
            in_use = systems_of(held_tickets(state_dir))
        return [Node(os.uname().nodename, "up", self.cores, count, count and min(in_use, count))]

    def _join_queue(self, job: Job) -> Ticket | None:
        queues = job.needs_system and self.site.systems.count
        return Ticket(find_state_dir(self.site), job.id, job.systems) if queues else None

    def _run(
        self, job: Job, request: Invocation, record: Record, ticket: Ticket | None, gpus: dict[str, str]
    ) -> int:
        if ticket and (number := self._wait(job, ticket)):
            return status_after(number)
        record.update(started=time.time())
        return supervise(request, job.time_limit_sec, job.grace_sec, gpus)

    def _wait(self, job: Job, ticket: Ticket) -> int | None:
        """Return the signal that cut the wait short, if one did."""
        count = self.site.systems.count or 1
        if place := ticket.place(count):
            wanted = "a system" if job.systems == 1 else f"{job.systems} systems"
            print(f"{job.id} is number {place} in the queue for {wanted}.", file=sys.stderr)
        while ticket.place(count):
            if ends_the_wait(number := next_signal(_POLL_SEC)):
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
