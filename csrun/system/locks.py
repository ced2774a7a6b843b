"""File locks, which the kernel releases however their holder dies."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def create(path: Path, mode: int) -> int:
    """Open a new file with exactly these permissions, whatever the umask."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    os.fchmod(descriptor, mode)
    return descriptor


def is_held(path: Path) -> bool:
    """Return whether the file is locked. Raise OSError if its file system has no locks."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def hold(descriptor: int) -> bool:
    """Lock the file, waiting if necessary. Return False if its file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Hold the lock on an existing file or folder, if its file system has locks."""
    descriptor = os.open(path, (os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_NOFOLLOW))
    try:
        hold(descriptor)
        yield
    finally:
        os.close(descriptor)
