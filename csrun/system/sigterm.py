"""Handling SIGTERM, which is how a scheduler cancels a job or says that its time is up."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_ECHO_SECONDS = 5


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
            quiet_until = now + _ECHO_SECONDS
            action()

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
