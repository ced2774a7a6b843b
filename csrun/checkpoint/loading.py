"""Reads a checkpoint in any supported format, without running code from the file."""

import logging
import os
from contextlib import ExitStack
from typing import Any

from csrun.checkpoint.errors import REMEDY, DamageError, FormatError, as_user_errors
from csrun.checkpoint.hdf5_format import is_legacy, read_attributes, read_hdf5
from csrun.checkpoint.hdf5_legacy_format import read_legacy_hdf5
from csrun.checkpoint.hdf5_tensors import TensorReader
from csrun.checkpoint.lazy import read_all
from csrun.checkpoint.names import some
from csrun.checkpoint.torch_format import LEGACY_MAGIC, ZIP_MAGIC, read_torch
from csrun.checkpoint.trial_read import trial_read
from csrun.errors import UserError
from csrun.system import interrupts
from csrun.user_input.files import regular

log = logging.getLogger(__name__)

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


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
    with as_user_errors(path):
        if start.startswith(ZIP_MAGIC) or LEGACY_MAGIC in start:
            return read_torch(path, size, start.startswith(ZIP_MAGIC), lazily)
        if start.startswith(_HDF5_MAGIC):
            return _load_hdf5(path, size, lazily)
        raise _unknown_format_error(start)


def _load_hdf5(path: str | os.PathLike[str], size: int, lazily: bool) -> Any:
    # csrun's own files need a trial too: HDF5 has no checksum for strings, and can hang on damaged ones.
    trial_read(lambda: _read_state(TensorReader(path)), size)
    with ExitStack() as stack:
        with interrupts.deferred():  # an interrupt inside HDF5 would be mistaken for damage
            reader = TensorReader(path)
            stack.callback(reader.close)
            state, left_out = _read_state(reader)
        if chunked := reader.chunked:
            # HDF5's buffers and the result can each hold a copy of the piece that is being decompressed.
            trial_read(lambda: TensorReader(path).check_chunks(chunked), size, 4 * max(chunked.values()))
        if left_out is not None:
            log.warning(
                "%s is in an older HDF5 format, so only its weights and its step are read. Left out: %s.",
                path,
                some(left_out, limit=12) or "nothing",
            )
        if not lazily:
            return read_all(state)
        stack.pop_all()  # the lazy tensors need the file
        return state


def _read_state(reader: TensorReader) -> tuple[Any, list[str] | None]:
    """Return the state and, for a legacy format, the names of the entries that are left out."""
    attributes = read_attributes(reader.file)
    if is_legacy(attributes):
        return read_legacy_hdf5(reader)
    return read_hdf5(reader, attributes), None


def _unknown_format_error(start: bytes) -> FormatError:
    """Explain a file that is in no supported format, judging by its first bytes."""
    if not start:
        return DamageError(f"it is empty. {REMEDY}")
    if any(magic.startswith(start) for magic in (_HDF5_MAGIC, ZIP_MAGIC)):
        return DamageError(f"it is truncated. {REMEDY}")
    if start.startswith(b"version https://git-lfs"):
        return FormatError("it is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    if start[8:10] == b'{"':
        return FormatError(
            "it is a safetensors file. Convert it with convert_checkpoint.py and --src-fmt hf."
        )
    return DamageError(
        f"it is damaged or not a checkpoint: it starts with {start[:16]!r}, which is neither HDF5 nor a "
        f"torch.save file. {REMEDY}"
    )
