"""Reads a checkpoint in any supported format, without running code from the file."""

import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from csrun.checkpoint.hdf5_format import is_legacy, read_attributes, read_hdf5
from csrun.checkpoint.hdf5_legacy_format import read_legacy_hdf5
from csrun.checkpoint.hdf5_tensors import TensorReader
from csrun.checkpoint.lazy import read_all
from csrun.checkpoint.names import some
from csrun.checkpoint.torch_format import LEGACY_MAGIC, ZIP_MAGIC, read_torch
from csrun.checkpoint.tree import DamageError, FormatError, cause_of, printable
from csrun.checkpoint.trial_read import is_system_error, trial_read
from csrun.errors import UserError
from csrun.system import interrupts
from csrun.user_input.files import regular
from csrun.user_input.hdf5_file import UnsafeFile

log = logging.getLogger(__name__)

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_REMEDY = "Copy it again, or use another checkpoint."


class DamagedCheckpoint(UserError):
    """The file is empty, truncated, corrupt or unfinished. The caller may fall back to an earlier one."""


def load(path: str | os.PathLike[str]) -> Any:
    """Read an HDF5 or `torch.save` checkpoint, whatever its suffix, into ordinary tensors on the CPU."""
    return _load(path, lazily=False)


def load_lazily(path: str | os.PathLike[str]) -> Any:
    """Like `load`, but the tensors are `LazyTensor`s or views of the memory-mapped file.

    The file stays open while any of them is alive. Reading a damaged tensor raises DamagedCheckpoint.
    """
    return _load(path, lazily=True)


def _load(path: str | os.PathLike[str], lazily: bool) -> Any:
    try:
        with regular(path).open("rb") as file:
            start, size = file.read(64), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None
    with _as_user_errors(path):
        if start.startswith(ZIP_MAGIC) or LEGACY_MAGIC in start:
            return read_torch(path, start.startswith(ZIP_MAGIC), lazily)
        if start.startswith(_HDF5_MAGIC):
            return _load_hdf5(path, size, lazily)
        raise _unknown_format_error(start)


def _load_hdf5(path: str | os.PathLike[str], size: int, lazily: bool) -> Any:
    with ExitStack() as stack:

        def open_reader() -> TensorReader:
            file = stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
            reader = TensorReader(file, guard=partial(_reading_tensor, path, file, size))
            stack.enter_context(reader.file)
            return reader

        # csrun's own files need this too: HDF5 has no checksum for strings, and can hang on damaged ones.
        trial_read(lambda: _read_state(open_reader()), size)
        with interrupts.deferred():  # an interrupt inside HDF5 would be mistaken for damage
            reader = open_reader()
            state, left_out = _read_state(reader)
        if chunked := reader.chunked:
            # HDF5's buffers and the result can each hold a copy of the piece that is being decompressed.
            trial_read(lambda: open_reader().check_chunks(list(chunked)), size, 4 * max(chunked.values()))
        if left_out is not None:
            log.warning(
                "%s is in an older HDF5 format, so only its weights and its step are read. Left out: %s.",
                path,
                some(left_out, limit=12) or "nothing",
            )
        if not lazily:
            return read_all(state)
        weakref.finalize(reader, stack.pop_all().close)
        return state


def _read_state(reader: TensorReader) -> tuple[Any, list[str] | None]:
    """Return the state and, for a legacy format, the names of the entries that are left out."""
    attributes = read_attributes(reader.file)
    if is_legacy(attributes):
        return read_legacy_hdf5(reader)
    return read_hdf5(reader, attributes), None


@contextmanager
def _as_user_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn any failure into a UserError that names the file, or a DamagedCheckpoint if it is damaged."""
    try:
        yield
    except UserError:
        raise
    except DamageError as error:
        raise DamagedCheckpoint(f"Cannot load {path}: {printable(error)}") from None
    except (FormatError, UnsafeFile) as error:
        raise UserError(f"Cannot load {path}: {printable(error)}") from None
    except MemoryError:
        raise UserError(f"Cannot load {path}: it needs more memory than this job has.") from None
    except Exception as error:  # h5py and torch raise many types of exception for damaged bytes
        if isinstance(error, OSError) and is_system_error(error):
            raise UserError(f"Cannot load {path}: {os.strerror(error.errno or 0)}. Try again.") from None
        raise DamagedCheckpoint(
            f"Cannot load {path}: it is truncated or damaged ({cause_of(error)}). {_REMEDY}"
        ) from None


@contextmanager
def _reading_tensor(path: str | os.PathLike[str], file: BinaryIO, size: int) -> Iterator[None]:
    """Guard the read of a lazy tensor, which may come long after the file was opened."""
    with interrupts.deferred(), _as_user_errors(path):
        try:
            yield
        finally:
            # HDF5 checks a file's size only when opening it, and afterwards reads missing bytes as zeros.
            if os.fstat(file.fileno()).st_size != size:
                raise DamageError("it was truncated or rewritten while it was being read. Try again.")


def _unknown_format_error(start: bytes) -> FormatError:
    """Explain a file that is in no supported format, judging by its first bytes."""
    if not start:
        return DamageError(f"it is empty. {_REMEDY}")
    if any(magic.startswith(start) for magic in (_HDF5_MAGIC, ZIP_MAGIC)):
        return DamageError(f"it is truncated. {_REMEDY}")
    if start.startswith(b"version https://git-lfs"):
        return FormatError("it is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    if start[8:10] == b'{"':
        return FormatError(
            "it is a safetensors file. Convert it with convert_checkpoint.py and --src-fmt hf."
        )
    return DamageError(
        f"it is damaged or not a checkpoint: it starts with {start[:16]!r}, which is neither HDF5 nor a "
        f"torch.save file. {_REMEDY}"
    )
