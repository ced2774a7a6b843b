"""A training command that is paused between its turns, and whose steps are read from its log.

Pausing is SIGSTOP to all of its processes, so the command needs no support for being benchmarked.
"""

import os
import re
import select
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from csrun.errors import UserError

ROOT = Path(__file__).parents[1]
CSRUN_WSE = (sys.executable, str(ROOT / "bin/csrun_wse"))
SAMPLE_SECONDS = 0.5  # a sample of memory walks the job's page tables, on a core that the job could use
SHOWN_OUTPUT = 4000  # bytes, after a failure

_STEP = re.compile(rb"Step=(\d+),")


class Job:
    """It starts at once. Leaving the `with` block kills whatever is left of it."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.step = 0
        self.peak_bytes = 0  # of anonymous and shared memory, in all its processes
        self._command, self._output = command, b""
        self._process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            _send(signal.SIGKILL, self._processes())

    def run_to(self, step: int, sample_seconds: float = SAMPLE_SECONDS) -> None:
        """Run until this step is logged, sampling memory meanwhile, and pause."""
        _send(signal.SIGCONT, self._processes())
        while self.step < step:
            self._sample_memory()
            if not self._read(sample_seconds):
                raise self._failure()
        _send(signal.SIGSTOP, self._processes())

    def take_turn(self, seconds: float) -> float:
        """Run until the first step that is logged after `seconds`, pause, and return the steps per second.

        A turn begins where the last one ended, just after a step, so it holds a whole number of steps.
        """
        first, paused = self.step, self._processes()
        start = time.perf_counter()
        _send(signal.SIGCONT, paused)
        while True:
            latest = self.step
            if not self._read(timeout=None):
                raise self._failure()
            if self.step > latest and time.perf_counter() - start >= seconds:
                break
        _send(signal.SIGSTOP, self._processes())
        elapsed = time.perf_counter() - start
        self._sample_memory()
        return (self.step - first) / elapsed

    def wait(self) -> None:
        """Let a command that was never paused run to its end, sampling memory meanwhile."""
        while self._read(SAMPLE_SECONDS):
            self._sample_memory()
        if self._process.wait():
            raise self._failure()

    def terminate(self) -> None:
        """Ask the command to end, and wait until it has."""
        self._process.terminate()
        _send(signal.SIGCONT, self._processes())
        while self._read(timeout=None):
            pass
        if self._process.wait() not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
            raise self._failure()

    def _read(self, timeout: float | None) -> bool:
        """Take the output that has come, or comes in time. Return False at its end."""
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            return True
        chunk = os.read(self._process.stdout.fileno(), 2**16)
        self._output = (self._output + chunk)[-SHOWN_OUTPUT:]
        self.step = max([self.step, *map(int, _STEP.findall(self._output))])
        return bool(chunk)

    def _failure(self) -> UserError:
        output, status = self._output.decode(errors="replace"), self._process.wait()
        return UserError(f"{output}\nExit status {status} from: {shlex.join(self._command)}")

    def _processes(self) -> list[psutil.Process]:
        if self._process.returncode is None:  # afterwards its id may be another's
            with suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _sample_memory(self) -> None:
        """PSS counts a shared page once. Mapped files are left out: the contenders share their libraries."""
        kilobytes = 0
        for process in self._processes():
            with suppress(OSError):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                kilobytes += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
        self.peak_bytes = max(self.peak_bytes, 1024 * kilobytes)


def _send(number: signal.Signals, processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
