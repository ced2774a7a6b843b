"""A process pool that returns results in order and bounds the number of tasks in flight."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self

from csrun.errors import UserError
from csrun.system import interrupts

_inherited: tuple[Callable[[Any], Any], ...] = ()


class ForkedPool:
    """A pool of forked workers. They inherit `functions`, so the functions need not be picklable."""

    def __init__(self, count: int, *functions: Callable[[Any], Any]) -> None:
        self._window, self._functions = 2 * count, functions
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (functions,))

    def __enter__(self) -> Self:
        self._submit(int).result()  # fork now, before any file is open or any thread runs
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if isinstance(error, BrokenProcessPool):
            raise UserError("A worker process was killed, perhaps for want of memory. Use fewer.") from None

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        number = self._functions.index(function)
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(self._submit(_call, number, item))
            if len(pending) >= self._window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _submit(self, *call: Any) -> Future[Any]:
        with interrupts.deferred():  # an interrupt in here would leave the pool unable to stop its workers
            return self._pool.submit(*call)


def _start(functions: tuple[Callable[[Any], Any], ...]) -> None:
    global _inherited
    _inherited = functions
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(number: int, item: Any) -> Any:
    return _inherited[number](item)
