"""Turns a failed or stopped run into one message and the right exit status."""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.system import interrupts
from csrun.system.sigterm import Terminated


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
