"""Reading a checkpoint in any format, without running its code."""

import errno
import io
import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, BinaryIO

from csrun.checkpoint.datasets import Datasets
from csrun.checkpoint.hdf5 import is_older, read_attributes, read_hdf5
from csrun.checkpoint.lazy import read_all
from csrun.checkpoint.names import some
from csrun.checkpoint.old_hdf5 import read_old_hdf5
from csrun.checkpoint.torch_file import OLD_MARK, ZIP_START, read_torch
from csrun.checkpoint.tree import Damage, FormatError, cause_of, printable
from csrun.checkpoint.trial import try_out
from csrun.errors import UserError
from csrun.system import interrupts
from csrun.user_input.files import regular
from csrun.user_input.hdf5_file import UnsafeFile, WaryFile

log = logging.getLogger(__name__)

_HDF5_START = b"\x89HDF\r\n\x1a\n"
# From these versions on, HDF5 keeps checksums of its own structures, and so survives damage to them.
_GUARDED_HDF5_STARTS = (_HDF5_START + b"\x02", _HDF5_START + b"\x03")
_NOT_THE_FILES_FAULT = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOENT, errno.ENOMEM, errno.ESTALE)
_ELSEWHERE = "Copy it again, or use another checkpoint."


class DamagedCheckpoint(UserError):
    """The file is empty, truncated, corrupt or unfinished, so an earlier one may serve in its place."""


def load(path: str | os.PathLike[str]) -> Any:
    """Read an HDF5 or `torch.save` checkpoint, whatever its suffix, into ordinary tensors on the CPU."""
    return _load(path, lazily=False)


def load_lazily(path: str | os.PathLike[str]) -> Any:
    """The same state, whose tensors are `LazyTensor`s or views of the mapped file.

    The file stays open as long as one of them lives. Reading a damaged one raises DamagedCheckpoint.
    """
    return _load(path, lazily=True)


def _load(path: str | os.PathLike[str], lazily: bool) -> Any:
    try:
        with regular(path).open("rb") as file:
            start, size = file.read(64), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None
    with _explained(path), ExitStack() as opened:
        if start.startswith(ZIP_START) or OLD_MARK in start:
            return read_torch(path, start.startswith(ZIP_START), lazily)
        if not start.startswith(_HDF5_START):
            raise _what_else(start)
        if not start.startswith(_GUARDED_HDF5_STARTS):
            try_out(lambda: _read_any_hdf5(_open(path, size, opened)), size)
        with interrupts.deferred():  # inside HDF5, one would pass for damage
            datasets = _open(path, size, opened)
            state, left_out = _read_any_hdf5(datasets)
        if left_out is not None:
            log.warning(
                "%s is in an older HDF5 format, so only its weights and its step are read. Left out: %s.",
                path,
                some(left_out, limit=12) or "nothing",
            )
        if not lazily:
            return read_all(state)
        weakref.finalize(datasets, opened.pop_all().close)
        return state


def _open(path: str | os.PathLike[str], size: int, opened: ExitStack) -> Datasets:
    file = opened.enter_context(WaryFile(io.FileIO(path)))
    datasets = Datasets(file, guard=partial(_reading, path, file, size))
    opened.enter_context(datasets.file)
    return datasets


@contextmanager
def _explained(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Damage as error:
        raise DamagedCheckpoint(f"Cannot load {path}: {printable(error)}") from None
    except (FormatError, UnsafeFile) as error:
        raise UserError(f"Cannot load {path}: {printable(error)}") from None
    except MemoryError:
        raise UserError(f"Cannot load {path}: it needs more memory than this job has.") from None
    except Exception as error:  # h5py and torch raise a dozen kinds for damaged bytes
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            raise UserError(f"Cannot load {path}: {os.strerror(error.errno)}. Try again.") from None
        raise DamagedCheckpoint(
            f"Cannot load {path}: it is truncated or damaged ({cause_of(error)}). {_ELSEWHERE}"
        ) from None


@contextmanager
def _reading(path: str | os.PathLike[str], file: BinaryIO, size: int) -> Iterator[None]:
    """HDF5 looks at a file's size only on opening it, and later takes missing bytes for zeros."""
    with interrupts.deferred(), _explained(path):
        try:
            yield
        finally:
            if os.fstat(file.fileno()).st_size != size:
                raise Damage("it was truncated or rewritten while it was being read. Try again.")


def _read_any_hdf5(datasets: Datasets) -> tuple[Any, list[str] | None]:
    """The state and, if it is in an older format, the entries that are left out."""
    attributes = read_attributes(datasets.file)
    return read_old_hdf5(datasets) if is_older(attributes) else (read_hdf5(datasets, attributes), None)


def _what_else(start: bytes) -> FormatError:
    if not start:
        return Damage(f"it is empty. {_ELSEWHERE}")
    if any(mark.startswith(start) for mark in (_HDF5_START, ZIP_START)):
        return Damage(f"it is truncated. {_ELSEWHERE}")
    if start.startswith(b"version https://git-lfs"):
        return FormatError("it is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    if start[8:10] == b'{"':
        return FormatError(
            "it is a safetensors file. Convert it with convert_checkpoint.py and --src-fmt hf."
        )
    return Damage(
        f"it is damaged or not a checkpoint: it starts with {start[:16]!r}, which is neither HDF5 nor a "
        f"torch.save file. {_ELSEWHERE}"
    )
