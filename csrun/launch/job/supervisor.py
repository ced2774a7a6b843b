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
from csrun.launch.job.spec import INTERRUPTED, TIMED_OUT, Invocation, Job, exit_code_of

# Stands for SIGTERM to the command alone. Slurm signals every process of a job, and the others ignore this.
STOP_SIGNAL = signal.SIGURG
_HANDLED_SIGNALS = {*job_init.FORWARDED_SIGNALS, signal.SIGCHLD, STOP_SIGNAL}
_POLL_SEC = 0.5


def supervised_request(job: Job, container: Container) -> Invocation:
    return container.request(job, ["-I", "-S", job_init.__file__, *job.command])


def supervise(
    request: Invocation,
    time_limit_sec: int | None,
    grace_sec: int,
    variables: dict[str, str] | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> int:
    """Call this with the signals held. The command gets `variables` besides those of the request."""
    control, far_end = socket.socketpair()
    control.sendall(job_init.encode_variables(variables or {}))
    with _terminal_returned(), job_init.killing_descendants(), control:
        with far_end:
            process = _start(request, far_end)
        timed_out = _relay_signals(process, control, time_limit_sec, grace_sec, should_stop)
        interrupted = _last_word(control) == bytes([signal.SIGINT])
    if timed_out:
        return TIMED_OUT
    return INTERRUPTED if interrupted else exit_code_of(process.returncode)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Block signals here and, by inheritance, in the container's own processes, which they would kill."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no exit status is kept
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    try:
        yield
    finally:
        while signal.sigtimedwait(_HANDLED_SIGNALS, 0):  # too late for the job, whose status stands
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def next_signal(seconds: float) -> int | None:
    received = signal.sigtimedwait(_HANDLED_SIGNALS, min(max(seconds, 0), 3600))
    return received.si_signo if received else None


def is_stop_signal(number: int | None) -> bool:
    """Whether this signal drops a job that has not started. Under nohup, SIGHUP does not."""
    enders = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
    return number in enders and not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN)


def _start(request: Invocation, control: socket.socket) -> subprocess.Popen[bytes]:
    control.set_inheritable(True)
    environment = {**request.environment, job_init.CONTROL_FD_VARIABLE: str(control.fileno())}
    try:
        return subprocess.Popen(request.argv, env=environment, close_fds=False)  # for the shell's <(...)
    except OSError as error:
        raise UserError(f"Cannot start {request.argv[0]}: {error.strerror}.") from None


def _relay_signals(
    process: subprocess.Popen[bytes],
    control: socket.socket,
    time_limit_sec: int | None,
    grace_sec: int,
    should_stop: Callable[[], bool],
) -> bool:
    """Wait for the job to end, and return whether it met its time limit."""
    deadline = time.monotonic() + (time_limit_sec or math.inf)
    stopping = timed_out = False
    while process.poll() is None:
        number = next_signal(min(deadline - time.monotonic(), _POLL_SEC))
        if number not in (*job_init.FORWARDED_SIGNALS, STOP_SIGNAL) and time.monotonic() >= deadline:
            if stopping:
                print_notice(f"Killing the job: it has used its grace_sec of {grace_sec}.")
                number, deadline = signal.SIGKILL, math.inf
            else:
                print_notice(f"Stopping the job: it has used its job_time_sec of {time_limit_sec}.")
                number, timed_out = signal.SIGTERM, True
        if number == STOP_SIGNAL or (number is None and not stopping and should_stop()):
            number = signal.SIGTERM
        if number == signal.SIGTERM and not stopping:
            stopping, deadline = True, time.monotonic() + grace_sec
        if number and number != signal.SIGCHLD:
            with contextlib.suppress(OSError):  # the job may have just ended
                control.send(bytes([number]))
    return timed_out


def print_notice(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr)


def _last_word(control: socket.socket) -> bytes:
    try:
        return control.recv(1, socket.MSG_DONTWAIT)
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
