"""Run a job at once on this machine.

    launcher -> container -> job_init.py -> command

All four share the launcher's process group and terminal, so Ctrl-C, Ctrl-Z and pipes work as they do for
the bare command. A socket, the lifeline, takes the launcher's signals to job_init.py, and ends the job by
closing, however the launcher dies.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from csrun.errors import UserError
from csrun.launch import job_init
from csrun.launch.containers.interface import Container
from csrun.launch.job import Allocation, Job, Request

GRACE_SEC = 30  # from SIGTERM to SIGKILL at the time limit
TIMED_OUT = 124  # as from timeout(1)

_AWAITED = {*job_init.FORWARDED, signal.SIGCHLD, signal.SIGALRM}


@dataclass(frozen=True)
class LocalScheduler:
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    name = "local"

    def cores_for(self, allocation: Allocation) -> int | None:
        return allocation.cores_per_node and min(allocation.cores_per_node, self.cores)

    def notices(self, job: Job) -> list[str]:
        if job.context.device != "CSX":
            return []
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

    def request(self, job: Job, container: Container) -> Request:
        return container.request(job, ["-I", "-S", job_init.__file__, *job.command])

    def run(self, job: Job, request: Request, record: object) -> int:
        lifeline, far_end = socket.socketpair()
        with _signals_held(), _terminal_returned(), job_init.no_process_left(), lifeline:
            with far_end:
                process = _start(request, far_end)
            signal.alarm(job.time_limit_sec or 0)
            timed_out = _relay_signals(process, lifeline, job)
            signal.alarm(0)
            interrupted = _last_word(lifeline) == bytes([signal.SIGINT])
        if timed_out:
            return TIMED_OUT
        if interrupted:  # a shell leaves its loop or script only if the command itself dies of Ctrl-C
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return job_init.shell_status(process.returncode)


def _start(request: Request, lifeline: socket.socket) -> subprocess.Popen[bytes]:
    lifeline.set_inheritable(True)
    environment = {**request.environment, job_init.LIFELINE_VARIABLE: str(lifeline.fileno())}
    try:
        return subprocess.Popen(request.argv, env=environment, close_fds=False)  # for the shell's <(...)
    except OSError as error:
        raise UserError(f"Cannot start {request.argv[0]}: {error.strerror}.") from None


def _relay_signals(process: subprocess.Popen[bytes], lifeline: socket.socket, job: Job) -> bool:
    """Wait for the job to end, and return whether it met its time limit."""
    timed_out = False
    while process.poll() is None:
        number = signal.sigwait(_AWAITED)
        with contextlib.suppress(OSError):  # the job may have just ended
            if number == signal.SIGALRM and job.time_limit_sec:
                lifeline.send(bytes([signal.SIGKILL if timed_out else signal.SIGTERM]))
                signal.alarm(GRACE_SEC)
                if not timed_out:
                    timed_out = True
                    print(
                        f"Stopping the job: it has used its job_time_sec of {job.time_limit_sec}.",
                        file=sys.stderr,
                    )
            elif number in job_init.FORWARDED:
                lifeline.send(bytes([number]))
    return timed_out


def _last_word(lifeline: socket.socket) -> bytes:
    try:
        return lifeline.recv(1, socket.MSG_DONTWAIT)
    except OSError:
        return b""


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Block signals here and, by inheritance, in the container's own processes, which they would kill."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no exit status is kept
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        yield
    finally:
        while signal.sigtimedwait(_AWAITED, 0):  # too late for the job, whose status stands
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _terminal_returned() -> Iterator[None]:
    """Take the terminal back from a shell in the job, which cannot name our process group to return it."""
    yield
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        try:
            os.killpg(os.tcgetpgrp(terminal.fileno()), 0)
        except ProcessLookupError:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
            os.tcsetpgrp(terminal.fileno(), os.getpgrp())
