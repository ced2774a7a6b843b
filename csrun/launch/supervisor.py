"""Run a container on this machine to its end: for the local scheduler, on a Slurm node and in a pod.

    supervisor -> container -> job_init.py -> command

All four share a process group and terminal, so Ctrl-C, Ctrl-Z and pipes work as they do for the bare
command. A socket, the lifeline, takes the supervisor's signals to job_init.py, and ends the job by closing,
however the supervisor dies.
"""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from csrun.errors import UserError
from csrun.launch import job_init
from csrun.launch.containers.interface import Container
from csrun.launch.job import INTERRUPTED, TIMED_OUT, Invocation, Job, exit_code_of

# Stands for SIGTERM to the command alone. Slurm signals every process of a job, and the others ignore this.
STOP = signal.SIGURG
AWAITED = {*job_init.FORWARDED, signal.SIGCHLD, STOP}
_POLL_SEC = 0.5


def supervised_request(job: Job, container: Container) -> Invocation:
    return container.request(job, ["-I", "-S", job_init.__file__, *job.command])


def supervise(
    request: Invocation,
    time_limit_sec: int | None,
    grace_sec: int,
    variables: dict[str, str] | None = None,
    must_stop: Callable[[], bool] = lambda: False,
) -> int:
    """Call this with the signals held. The command gets `variables` besides those of the request."""
    lifeline, far_end = socket.socketpair()
    lifeline.sendall(job_init.packed(variables or {}))
    with _terminal_returned(), job_init.no_process_left(), lifeline:
        with far_end:
            process = _start(request, far_end)
        timed_out = _relay_signals(process, lifeline, time_limit_sec, grace_sec, must_stop)
        interrupted = _last_word(lifeline) == bytes([signal.SIGINT])
    if timed_out:
        return TIMED_OUT
    return INTERRUPTED if interrupted else exit_code_of(process.returncode)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Block signals here and, by inheritance, in the container's own processes, which they would kill."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no exit status is kept
    before = signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)
    try:
        yield
    finally:
        while signal.sigtimedwait(AWAITED, 0):  # too late for the job, whose status stands
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def next_signal(seconds: float) -> int | None:
    received = signal.sigtimedwait(AWAITED, min(max(seconds, 0), 3600))
    return received.si_signo if received else None


def ends_the_wait(number: int | None) -> bool:
    """Whether this signal drops a job that has not started. Under nohup, SIGHUP does not."""
    enders = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
    return number in enders and not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN)


def _start(request: Invocation, lifeline: socket.socket) -> subprocess.Popen[bytes]:
    lifeline.set_inheritable(True)
    environment = {**request.environment, job_init.LIFELINE_VARIABLE: str(lifeline.fileno())}
    try:
        return subprocess.Popen(request.argv, env=environment, close_fds=False)  # for the shell's <(...)
    except OSError as error:
        raise UserError(f"Cannot start {request.argv[0]}: {error.strerror}.") from None


def _relay_signals(
    process: subprocess.Popen[bytes],
    lifeline: socket.socket,
    time_limit_sec: int | None,
    grace_sec: int,
    must_stop: Callable[[], bool],
) -> bool:
    """Wait for the job to end, and return whether it met its time limit."""
    deadline = time.monotonic() + (time_limit_sec or math.inf)
    stopping = timed_out = False
    while process.poll() is None:
        number = next_signal(min(deadline - time.monotonic(), _POLL_SEC))
        if number not in (*job_init.FORWARDED, STOP) and time.monotonic() >= deadline:
            if stopping:
                say(f"Killing the job: it has used its grace_sec of {grace_sec}.")
                number, deadline = signal.SIGKILL, math.inf
            else:
                say(f"Stopping the job: it has used its job_time_sec of {time_limit_sec}.")
                number, timed_out = signal.SIGTERM, True
        if number == STOP or (number is None and not stopping and must_stop()):
            number = signal.SIGTERM
        if number == signal.SIGTERM and not stopping:
            stopping, deadline = True, time.monotonic() + grace_sec
        if number and number != signal.SIGCHLD:
            with contextlib.suppress(OSError):  # the job may have just ended
                lifeline.send(bytes([number]))
    return timed_out


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr)


def _last_word(lifeline: socket.socket) -> bytes:
    try:
        return lifeline.recv(1, socket.MSG_DONTWAIT)
    except OSError:
        return b""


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
