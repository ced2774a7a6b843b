"""Saving and loading nested state. A file is whole or absent, and reading one never runs its code."""

import io
import os
import pickle
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from csrun.errors import UserError
from csrun.state.checkpoint_hdf5 import read_hdf5, write_hdf5
from csrun.state.checkpoint_tree import FormatError

_HDF5_START = b"\x89HDF\r\n\x1a\n"
_ZIP_START = b"PK\x03\x04"
_OLD_TORCH_MARK = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # torch's magic number, as pickle writes it
_ELSEWHERE = "Copy it again, or use another checkpoint."


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write dicts, lists and tuples of tensors, numbers, strings and None to `path`, replacing it at once."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".saving-{secrets.token_hex(6)}.tmp")
    try:
        with _PatientFile(partial, "x+") as file:
            write_hdf5(state, file, after_leaf=file.raise_fault)
            file.raise_fault()
            os.fsync(file.fileno())
        partial.replace(target)
    except FormatError as error:
        raise UserError(f"Cannot save {path}: {error}") from None
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror or error}. Earlier checkpoints are unchanged. "
            f"Check that {target.parent} is a folder that you can write to and that it has room."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()
    _sync_folder(target.parent)


def load(path: str | os.PathLike[str]) -> Any:
    """Read an HDF5 or `torch.save` checkpoint, whatever its suffix, into ordinary tensors on the CPU."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None
    with file:
        try:
            return _read(file)
        except FormatError as error:
            raise UserError(f"Cannot load {path}: {error}") from None
        except MemoryError:
            raise UserError(f"Cannot load {path}: it needs more memory than this job has.") from None
        except Exception as error:  # h5py and torch raise a dozen kinds for damaged bytes
            cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
            raise UserError(
                f"Cannot load {path}: it is truncated or damaged ({cause}). {_ELSEWHERE}"
            ) from None


load_lazily = load


def _read(file: BinaryIO) -> Any:
    start = file.read(64)
    file.seek(0)
    if start.startswith(_HDF5_START):
        return read_hdf5(file)
    if start.startswith(_ZIP_START) or _OLD_TORCH_MARK in start:
        return _read_torch(file)
    if not start:
        raise FormatError(f"it is empty. {_ELSEWHERE}")
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    raise FormatError(
        f"it is not a checkpoint: it starts with {start[:16]!r}, which is neither HDF5 nor a torch.save file."
    )


def _read_torch(file: BinaryIO) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise FormatError(
            f"it is damaged or holds a pickled Python object{f' ({found[1]})' if found else ''}, which could "
            "run code. If you trust it, load it with torch.load and save only its tensors and plain values."
        ) from None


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


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
