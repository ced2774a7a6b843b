"""Handles SIGINT and SIGTERM. A scheduler sends SIGTERM when a job is cancelled or its time is up.

A signal handler raises its exception wherever Python happens to be. `deferred` and `never_lost` deal with the
places where that would do damage or go unnoticed.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_REPEAT_SECONDS = 5


class Terminated(BaseException):
    """SIGTERM arrived."""


def terminate() -> NoReturn:
    raise Terminated


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` on SIGTERM. Repeats within a few seconds are ignored, since workers forward theirs."""
    quiet_until = 0.0

    def handle(*_: object) -> None:
        nonlocal quiet_until
        if (now := time.monotonic()) >= quiet_until:
            quiet_until = now + _REPEAT_SECONDS
            action()

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def never_lost() -> Iterator[None]:
    """Raise KeyboardInterrupt or Terminated again if a finalizer or a weakref callback swallows it."""
    previous = sys.unraisablehook

    def catch(dropped: "sys.UnraisableHookArgs") -> None:
        stop = dropped.exc_value
        if stop is None or isinstance(stop, Exception):
            previous(dropped)
            return

        def raise_again(frame: FrameType, *_: object) -> None:
            if frame.f_code is not catch.__code__:
                raise stop

        sys.setprofile(raise_again)  # runs at the next call or return, and is unset when it raises

    sys.unraisablehook = catch
    try:
        yield
    finally:
        sys.unraisablehook = previous


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Delay the handlers of SIGINT and SIGTERM until the block ends, or until it calls the yielded function.

    Use this for work that must not be interrupted, as when HDF5 calls back into a Python file object. A
    signal mask would not be enough, because another thread could still receive the signal.
    """
    is_main = threading.current_thread() is threading.main_thread()  # handlers run only there
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
    arrived: list[int] = []

    def deliver() -> None:
        while arrived:
            number = arrived.pop(0)
            handlers[number](number, None)

    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        yield deliver
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        deliver()
