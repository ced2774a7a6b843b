"""Writing a checkpoint, so that the file is whole or absent."""

import io
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from csrun.checkpoint.hdf5 import write_hdf5
from csrun.checkpoint.tree import FormatError
from csrun.errors import UserError
from csrun.system import interrupts, locks


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write dicts, lists and tuples of tensors, numbers, strings and None to `path`, replacing it at once."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".saving-{secrets.token_hex(6)}.tmp")
    try:
        with _PatientFile(draft, "x+") as file:
            locks.hold(file.fileno())  # so that no job takes it for the leftover of a killed save
            _write(state, file)
            os.fsync(file.fileno())
            draft.replace(target)
    except FormatError as error:
        raise UserError(f"Cannot save {path}: {error}") from None
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror or error}. Earlier checkpoints are unchanged. "
            f"Check that {target.parent} is a folder that you can write to and that it has room."
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()
    _sync_folder(target.parent)


class _PatientFile(io.FileIO):
    """Keeps a failed write from HDF5, which cannot close a file after one and may crash the process.

    Handing HDF5 a Python file also means that it takes no lock, which many cluster file systems lack.
    """

    fault: OSError | None = None

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        try:
            while rest and not self.fault:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.fault = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.fault = self.fault or error
            return 0

    def raise_fault(self) -> None:
        if self.fault:
            raise self.fault


def _write(state: Any, file: _PatientFile) -> None:
    """A fault or a signal ends the work between two leaves, where HDF5 can still close the file."""
    with interrupts.deferred() as deliver_signals:

        def after_leaf() -> None:
            deliver_signals()
            file.raise_fault()

        write_hdf5(state, file, after_leaf=after_leaf)
    file.raise_fault()


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
