"""Stand between the user and srun.

srun kills a job outright on SIGTERM or SIGHUP, so it runs in a session of its own, where the terminal's
signals cannot reach it, and the launcher passes signals on through Slurm.
"""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from typing import IO

from csrun.errors import UserError
from csrun.launch import job_init
from csrun.launch.job.output import start_thread, write_all
from csrun.launch.job.spec import Invocation, exit_code_of, status_of_signal
from csrun.launch.job.supervisor import is_stop_signal, next_signal, signals_blocked

_PR_SET_PDEATHSIG = 1
_TIMEOUT_SEC = 5  # before saying why the job has not started
_CHATTER = re.compile(
    rb"srun: (error: \S+: task 0: Exited with exit code \d+"
    rb"|cluster configuration lacks support for cpu binding)\r?\n"
)


def run_srun(request: Invocation, pass_on: Callable[[int], bool], explain_wait: Callable[[], None]) -> int:
    """`pass_on` sends the job a signal, and returns False if it has not started."""
    has_terminal = "--pty" in request.argv
    with signals_blocked():
        srun = _start(request, subprocess.PIPE if os.isatty(0) and not has_terminal else None)
        errors = start_thread(lambda: _copy_errors(srun.stderr))
        if srun.stdin:
            start_thread(lambda: _copy_typing(srun.stdin))
        signal.signal(signal.SIGWINCH, lambda number, _: srun.send_signal(number))
        dropped_by = None
        impatient_at: float | None = time.monotonic() + _TIMEOUT_SEC
        while srun.poll() is None:
            number = next_signal(1)
            if number == signal.SIGHUP and not is_stop_signal(number):  # nohup does not reach the node
                continue
            if number in job_init.FORWARDED_SIGNALS and not pass_on(number) and is_stop_signal(number):
                dropped_by = number
                srun.terminate()
            if impatient_at and time.monotonic() > impatient_at:
                impatient_at = None
                explain_wait()
        errors.join()
    if dropped_by:
        return status_of_signal(dropped_by)
    status = exit_code_of(srun.returncode)
    return status_of_signal(signal.SIGINT) if status == 128 + signal.SIGINT else status


def _start(request: Invocation, stdin: int | None) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl

    def end_with_the_launcher() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    try:
        return subprocess.Popen(
            request.argv,
            env=request.environment,
            stdin=stdin,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            preexec_fn=end_with_the_launcher,
        )
    except OSError as error:
        raise UserError(f"Cannot start srun: {error.strerror}.") from None


def _copy_errors(pipe: IO[bytes] | None) -> None:
    assert pipe
    with pipe, contextlib.suppress(OSError):
        while data := pipe.read(1 << 16):
            write_all(2, _CHATTER.sub(b"", data))


def _copy_typing(pipe: IO[bytes] | None) -> None:
    """Outside our session, srun would read the terminal even when we are in the background."""
    assert pipe
    with contextlib.suppress(OSError), pipe:
        while True:
            try:
                typed = os.read(0, 4096)
            except OSError:  # in the background, since this thread blocks SIGTTIN
                time.sleep(0.5)
                continue
            if not typed:
                return
            pipe.write(typed)
