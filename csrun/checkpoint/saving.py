"""Writes a checkpoint atomically: to a temporary file, which is synced and then renamed."""

import io
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from csrun.checkpoint.errors import FormatError
from csrun.checkpoint.hdf5_format import storable_leaves, write_hdf5
from csrun.errors import UserError
from csrun.system import interrupts, locks


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write nested dicts, lists and tuples of tensors, numbers, strings and None to `path`."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".saving-{secrets.token_hex(6)}.tmp")
    try:
        with _DeferredErrorFile(temporary, "x+") as file:
            locks.hold(file.fileno())  # or another job could delete it as the leftover of a killed save
            _write(state, file)
            os.fsync(file.fileno())
            temporary.replace(target)
    except FormatError as error:
        raise UserError(f"Cannot save {path}: {error}") from None
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror or error}. Earlier checkpoints are unchanged. "
            f"Check that {target.parent} is a folder that you can write to and that it has room."
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
    _sync_folder(target.parent)


def check_savable(state: Any) -> None:
    try:
        storable_leaves(state)
    except FormatError as error:
        raise UserError(f"A checkpoint could not hold this run's state: {error}") from None


class _DeferredErrorFile(io.FileIO):
    """A file that hides write errors from HDF5 and keeps the first one for `raise_error`.

    After a failed write HDF5 cannot close the file, and may crash the process. Giving HDF5 a Python file
    also stops it from taking a file lock, which many cluster file systems do not support.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def raise_error(self) -> None:
        if self.error:
            raise self.error


def _write(state: Any, file: _DeferredErrorFile) -> None:
    """Raise a write error or handle a signal only between two leaves, where HDF5 can close the file."""
    with interrupts.deferred() as deliver_signals:

        def after_leaf() -> None:
            deliver_signals()
            file.raise_error()

        write_hdf5(state, file, after_leaf=after_leaf)
    file.raise_error()


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, if the file system supports that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
