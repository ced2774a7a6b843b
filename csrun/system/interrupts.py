"""A signal's handler raises wherever Python happens to be, and some places cannot take that."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def never_lost() -> Iterator[None]:
    """Python drops what a finalizer or a weakref's callback raises. A request to stop is raised again."""
    previous = sys.unraisablehook

    def catch(dropped: "sys.UnraisableHookArgs") -> None:
        if (stop := dropped.exc_value) is None or isinstance(stop, Exception):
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
    """SIGINT and SIGTERM wait for a call of the given function, or else for the end.

    For work that cannot be cut short, as when HDF5 calls a Python file. Blocking the signals would not do,
    since any other thread could still take one.
    """
    is_main = threading.current_thread() is threading.main_thread()  # handlers run nowhere else
    stops = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers = {int(number): handler for number in stops if callable(handler := signal.getsignal(number))}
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
