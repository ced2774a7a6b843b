"""Saving and loading nested state. A file is whole or absent, and reading one never runs its code."""

import io
import logging
import os
import pickle
import re
import secrets
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from csrun.errors import UserError
from csrun.state.checkpoint_datasets import Datasets, WaryFile
from csrun.state.checkpoint_hdf5 import is_older, read_hdf5, write_hdf5
from csrun.state.checkpoint_lazy import read_all
from csrun.state.checkpoint_names import some
from csrun.state.checkpoint_old_hdf5 import read_old_hdf5
from csrun.state.checkpoint_tree import FormatError

log = logging.getLogger(__name__)

_HDF5_START = b"\x89HDF\r\n\x1a\n"
_ZIP_START = b"PK\x03\x04"
_OLD_TORCH_MARK = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # torch's magic number, as pickle writes it
_ELSEWHERE = "Copy it again, or use another checkpoint."


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write dicts, lists and tuples of tensors, numbers, strings and None to `path`, replacing it at once."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".saving-{secrets.token_hex(6)}.tmp")
    try:
        with _PatientFile(draft, "x+") as file:
            write_hdf5(state, file, after_leaf=file.raise_fault)
            file.raise_fault()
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


def load(path: str | os.PathLike[str]) -> Any:
    """Read an HDF5 or `torch.save` checkpoint, whatever its suffix, into ordinary tensors on the CPU."""
    return _load(path, lazily=False)


def load_lazily(path: str | os.PathLike[str]) -> Any:
    """The same state, whose tensors are `LazyTensor`s or views of the mapped file.

    The file stays open as long as one of them lives. Reading a damaged one raises UserError.
    """
    return _load(path, lazily=True)


def _load(path: str | os.PathLike[str], lazily: bool) -> Any:
    with ExitStack() as opened:
        try:
            file = opened.enter_context(WaryFile(io.FileIO(path)))
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None
        with _explained(path):
            start = file.read(64)
            file.seek(0)
            if start.startswith(_ZIP_START) or _OLD_TORCH_MARK in start:
                mapped = lazily and start.startswith(_ZIP_START) and _is_uncompressed(file)
                return _read_torch(path if mapped else file, mapped)
            if not start.startswith(_HDF5_START):
                raise FormatError(_what_else(start))
            datasets = Datasets(file, guard=partial(_reading, path, file, os.fstat(file.fileno()).st_size))
            opened.enter_context(datasets.file)
            state = _read_any_hdf5(datasets, path)
            if not lazily:
                return read_all(state)
            weakref.finalize(datasets, opened.pop_all().close)
            return state


@contextmanager
def _explained(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FormatError as error:
        raise UserError(f"Cannot load {path}: {error}") from None
    except MemoryError:
        raise UserError(f"Cannot load {path}: it needs more memory than this job has.") from None
    except Exception as error:  # h5py and torch raise a dozen kinds for damaged bytes
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise UserError(f"Cannot load {path}: it is truncated or damaged ({cause}). {_ELSEWHERE}") from None


@contextmanager
def _reading(path: str | os.PathLike[str], file: BinaryIO, size: int) -> Iterator[None]:
    """HDF5 looks at a file's size only on opening it, and later takes missing bytes for zeros."""
    with _explained(path):
        yield
        if os.fstat(file.fileno()).st_size != size:
            raise FormatError("it was truncated or rewritten while it was being read. Try again.")


def _read_any_hdf5(datasets: Datasets, path: str | os.PathLike[str]) -> Any:
    if not is_older(datasets.file.attrs):
        return read_hdf5(datasets)
    state, left_out = read_old_hdf5(datasets)
    log.warning(
        "%s is in an older HDF5 format, so only its weights and its step are read. Left out: %s.",
        path,
        some(left_out, limit=12) or "nothing",
    )
    return state


def _what_else(start: bytes) -> str:
    if not start:
        return f"it is empty. {_ELSEWHERE}"
    if any(mark.startswith(start) for mark in (_HDF5_START, _ZIP_START)):
        return f"it is truncated. {_ELSEWHERE}"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the real file with `git lfs pull`."
    if start[8:10] == b'{"':
        return "it is a safetensors file. Convert it with convert_checkpoint.py and --src-fmt hf."
    return (
        f"it is not a checkpoint: it starts with {start[:16]!r}, which is neither HDF5 nor a torch.save file."
    )


def _is_uncompressed(file: BinaryIO) -> bool:
    """torch.save never compresses, but a file that was zipped again cannot be mapped."""
    with zipfile.ZipFile(file) as archive:
        stored = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    file.seek(0)
    return stored


def _read_torch(source: BinaryIO | str | os.PathLike[str], mapped: bool) -> Any:
    try:
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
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
