"""How a run ends when it does not finish: one message and a true exit code."""

import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from csrun import interrupts
from csrun.errors import UserError
from csrun.launch.job_context import mount_hint

_ECHO_SECONDS = 5


class Terminated(BaseException):
    """SIGTERM arrived, as when a scheduler cancels the job or its time is up."""


def terminate() -> NoReturn:
    raise Terminated


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Workers pass on the signal that a whole job gets. Those echoes must not disturb the stopping."""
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


@contextmanager
def reported_exits() -> Iterator[None]:
    """Any other exception is left to Python, which shows its traceback."""
    try:
        with interrupts.never_lost(), _leaving_no_workers():
            yield
    except UserError as error:
        _exit(1, f"error: {error}")
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT, "Interrupted.")
    except Terminated:
        _exit(128 + signal.SIGTERM, "Stopped by SIGTERM.")
    except FileNotFoundError as error:
        if isinstance(error.filename, str) and (hint := mount_hint(error.filename)):
            error.add_note(hint.strip())
        raise


@contextmanager
def _leaving_no_workers() -> Iterator[None]:
    """A signal can cut short the code that would end them, and at its exit Python would wait for them."""
    earlier = multiprocessing.active_children()
    try:
        yield
    except (KeyboardInterrupt, Terminated):
        for worker in set(multiprocessing.active_children()).difference(earlier):
            if not worker.daemon:  # Python ends a loader's itself, and torch raises if they are killed
                worker.kill()
        raise


def _exit(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(code) from None
