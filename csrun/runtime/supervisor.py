"""The supervisor: it forks every worker, hears from them, notices a death and ends them all."""

import ctypes
import errno
import gc
import multiprocessing
import os
import resource
import selectors
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil
import torch

from csrun.errors import UserError
from csrun.runtime.stalls import StackReader, Suspect, find_holdups, has_progressed
from csrun.system import interrupts
from csrun.system.heap import keeping_freed_memory

_libc = ctypes.CDLL(None)
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_OMP_PAUSE_HARD = 2
_POLL_SECONDS = 1.0
PEER_SECONDS = 1800  # another node may be compiling, and reports its own stalls


class WorkerLost(UserError):
    """It died or stalled, which may not happen again, unlike an exception."""


class Failure(NamedTuple):
    text: str

    @classmethod
    def of(cls, name: str, error: BaseException) -> "Failure":
        if isinstance(error, UserError):
            return cls(str(error))
        return cls(f"{name.capitalize()} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


@dataclass(eq=False)
class Worker:
    name: str
    process: BaseProcess
    connection: Connection
    stack: StackReader

    def send(self, message: object) -> None:
        with suppress(OSError):  # its death is reported when the supervisor next listens
            self.connection.send(message)


class Supervisor:
    def __init__(self, stall_seconds: float = 0, *, has_peers: bool = False) -> None:
        """With `stall_seconds`, that long a silence with no progress in any worker is an error."""
        self._stall_seconds = stall_seconds
        self._longest_wait = max(2 * stall_seconds, PEER_SECONDS if has_peers else 0)
        self.workers: list[Worker] = []
        self._selector = selectors.PollSelector()
        # A stage for each layer of a deep model takes more descriptors than the usual soft limit.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def start(
        self, name: str, work: Callable[[Connection], None], threads: int = 1, heap_bytes: int = 0
    ) -> Worker:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        stack = StackReader()
        process = context.Process(
            target=_live, args=(name, work, theirs, stack, threads, heap_bytes, os.getpid()), name=name
        )
        # A forked child would wait for ever on the OpenMP threads that it did not inherit.
        _libc.omp_pause_resource_all(_OMP_PAUSE_HARD)
        with interrupts.deferred():  # in the worker too, until it has its own handlers
            process.start()
            self.workers.append(worker := Worker(name, process, ours, stack))
        theirs.close()
        self._selector.register(ours, selectors.EVENT_READ, worker)
        return worker

    def watch(self, source: Any, on_readable: Callable[[], None]) -> None:
        """Attend to something besides the workers while listening."""
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def listen(self) -> Iterator[tuple[Worker, Any]]:
        """Wait for messages. A worker's failure or death is raised."""
        still = 0.0  # counted in polls, so that a job that was suspended whole has not stalled
        while not (ready := self._selector.select(_POLL_SECONDS)):
            # A dead worker's own children may hold its connection open.
            if dead := next((worker for worker in self.workers if not worker.process.is_alive()), None):
                raise _death_of(dead)
            still = 0.0 if has_progressed() else still + _POLL_SECONDS
            if self._stall_seconds:
                self._check_for_stall(still)
        for key, _ in ready:
            if not isinstance(key.data, Worker):
                key.data()
                continue
            try:
                message = key.data.connection.recv()
            except (EOFError, OSError):
                raise _death_of(key.data) from None
            if isinstance(message, Failure):
                raise UserError(message.text)
            yield key.data, message

    def _check_for_stall(self, still: float) -> None:
        """If no worker here is at fault, one on another node may be, and that node should speak first."""
        gives_up = still >= self._longest_wait
        if not (gives_up or 0 <= still - self._stall_seconds < _POLL_SECONDS):
            return
        findings = find_holdups([Suspect(w.name, w.process.pid or 0, w.stack) for w in self.workers])
        if findings or gives_up:
            raise WorkerLost(
                f"The job has made no progress for {still:,.0f} s. "
                + ("\n".join(findings) or "Every worker here waits for another, or for another node.")
                + "\nIf it is only slow, raise runconfig.stall_timeout_sec."
            )

    @interrupts.deferred()
    def close(self) -> None:
        """Workers keep nothing that is not in shared memory, so none needs time to stop."""
        for worker in self.workers:
            if worker.process.is_alive():
                for descendant in _descendants(worker):
                    with suppress(psutil.Error):
                        descendant.kill()
                worker.process.kill()
        for worker in self.workers:
            worker.process.join()
            worker.process.close()
            worker.connection.close()
            worker.stack.close()
        self.workers.clear()


@contextmanager
def naming_shortages() -> Iterator[None]:
    """For code that makes workers and what they share."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            raise
        raise UserError(
            f"Cannot start the job's workers: {error.strerror}. Raise its limits on processes, open files "
            "and memory, or lower num_stages, num_csx or num_workers."
        ) from None


def _descendants(worker: Worker) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(worker.process.pid).children(recursive=True)
    return []


def _death_of(worker: Worker) -> WorkerLost:
    worker.process.join(_POLL_SECONDS)
    code = worker.process.exitcode or 0
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    how = f"was killed by {name}" if code < 0 else f"ended with exit code {code}"
    hint = " If nobody killed it, the job ran out of memory." if code == -signal.SIGKILL else ""
    return WorkerLost(f"{worker.name.capitalize()} (process {worker.process.pid}) {how}.{hint}")


def _live(
    name: str,
    work: Callable[[Connection], None],
    coordinator: Connection,
    stack: StackReader,
    threads: int,
    heap_bytes: int,
    parent: int,
) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    _libc.prctl(_PR_SET_NAME, name.encode())
    stack.answer()
    # The coordinator decides how the job ends, whichever of its processes is signalled.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(parent, signal.SIGTERM))
    gc.freeze()  # a collection would copy every page that holds one of the parent's objects
    torch.set_num_threads(threads)
    try:
        with keeping_freed_memory(heap_bytes):
            work(coordinator)
    except Exception as error:
        coordinator.send(Failure.of(name, error))
    while True:  # only a death that nobody asked for closes the connection
        signal.pause()
