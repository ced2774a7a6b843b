"""How a run ends when it does not finish: one message and a true exit code."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from csrun import interrupts
from csrun.errors import UserError
from csrun.launch.job_context import mount_hint


class Terminated(BaseException):
    """SIGTERM arrived, as when a scheduler cancels the job or its time is up."""


def terminate() -> NoReturn:
    raise Terminated


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def reported_exits() -> Iterator[None]:
    """Any other exception is left to Python, which shows its traceback."""
    try:
        with interrupts.never_lost():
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


def _exit(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(code) from None
