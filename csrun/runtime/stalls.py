"""Notices that a job has stopped moving, and finds the worker that holds it up."""

import faulthandler
import mmap
import os
import re
import signal
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

_STACK_SIGNAL = signal.SIGUSR2
_ANSWER_SECONDS = 2.0
# The innermost frame of a worker that only waits for another.
_WAITING = re.compile(
    r'(runtime/stream\.py", .* in take|distributed/allreduce\.py", .*|connection\.py", .* in _recv)$'
)
_moved = mmap.mmap(-1, 1)  # every worker inherits it


def note_progress() -> None:
    _moved[0] = 1


def has_progressed() -> bool:
    """Since this was last asked."""
    moved, _moved[0] = _moved[0], 0
    return bool(moved)


class StackReader:
    """Made before a worker's fork. The worker answers in a signal handler, even from deep in a kernel."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("csrun"), "r+b", buffering=0)

    def answer(self) -> None:
        faulthandler.register(_STACK_SIGNAL, self._file, all_threads=False)

    def read(self, pid: int) -> list[str]:
        """The frames, innermost first, down to where the worker was started."""
        self._file.seek(0)
        self._file.truncate()
        os.kill(pid, _STACK_SIGNAL)
        os.kill(pid, signal.SIGCONT)
        deadline, text = time.monotonic() + _ANSWER_SECONDS, ""
        while " in _live" not in text and time.monotonic() < deadline:
            time.sleep(0.01)
            text = os.pread(self._file.fileno(), 2**16, 0).decode(errors="replace")
        return text.partition(" in _live")[0].splitlines()[1:-1]

    def close(self) -> None:
        self._file.close()


class Suspect(NamedTuple):
    name: str
    pid: int
    stack: StackReader


def find_holdups(suspects: list[Suspect]) -> list[str]:
    """A paragraph on each worker that is not merely waiting for another."""
    stopped = set()
    for suspect in suspects:  # all before any is woken
        with suppress(psutil.Error):
            if psutil.Process(suspect.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                stopped.add(suspect.pid)
    findings = []
    for name, pid, stack in sorted(suspects, key=lambda suspect: suspect.pid in stopped):
        frames, subject = stack.read(pid), f"{name.capitalize()} (process {pid})"
        if not frames:
            findings.append(f"{subject} does not answer, as when a file system or a device hangs.")
        elif pid in stopped or not _WAITING.search(frames[0]):
            state = "was stopped by a signal" if pid in stopped else "is stuck"
            findings.append("\n".join([f"{subject} {state} here (innermost call first):", *frames]))
    return findings
