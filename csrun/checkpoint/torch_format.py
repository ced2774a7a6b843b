"""Reads the files that `torch.save` writes. It checks their sizes and checksums, which torch does not."""

import os
import pickle
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from csrun.checkpoint.errors import FormatError
from csrun.checkpoint.lazy import require_memory
from csrun.checkpoint.tree import MAX_DEPTH
from csrun.checkpoint.trial_read import trial_read

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # pickled, near the start of a file that is not a zip

MAX_VALUES = 10_000_000  # outside tensors; a list or dict counts each time that it is referenced
MAX_COMPRESSION = 100  # applies to an archive that unpacks to more than _SMALL_ARCHIVE
_SMALL_ARCHIVE = 64 << 20


def read_torch(path: str | os.PathLike[str], size: int, is_zip: bool, lazily: bool) -> Any:
    unpacked, can_map = _check_archive(path, size) if is_zip else (size, False)
    trial_read(partial(_unpickle, path, can_map), size, tensor_bytes=2 * unpacked)
    state = _unpickle(path, lazily and can_map)
    if _measure(state, 0, {})[0] > MAX_VALUES:
        raise FormatError(f"its lists and dicts expand to more than the limit of {MAX_VALUES:,} values.")
    return state


def _check_archive(path: str | os.PathLike[str], size: int) -> tuple[int, bool]:
    """Return the unpacked size, and whether the file can be memory-mapped.

    torch.save never compresses, but a user may have zipped the file again, and then it cannot be mapped.
    """
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        kinds = {member.compress_type for member in members}
        unpacked = sum(member.file_size for member in members)
        is_uncompressed = kinds <= {zipfile.ZIP_STORED}
        if not kinds <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("its directory names an unknown compression")
        if sum(member.compress_size for member in members) > size or (is_uncompressed and unpacked > size):
            raise ValueError("its directory gives sizes that it cannot hold")
        if unpacked > max(_SMALL_ARCHIVE, size * MAX_COMPRESSION):
            raise FormatError(
                f"it unpacks to {unpacked:,} bytes, past the limit of {MAX_COMPRESSION} times its size. "
                "Use the file as torch.save wrote it."
            )
        if any(member.CRC for member in members):  # torch has an option to write no checksums
            for member in members:
                with archive.open(member) as content:  # zipfile verifies the CRC at the end of the member
                    while content.read(1 << 20):
                        pass
    return unpacked, is_uncompressed


def _unpickle(path: str | os.PathLike[str], mapped: bool) -> Any:
    try:
        with Path(path).open("rb") as file:
            return torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if not (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise ValueError("its pickle is broken, or holds more than tensors and plain values") from None
        raise FormatError(
            f"it holds a pickled Python object ({found[1]}), which could run code. If you trust it, load it "
            "with torch.load and save only its tensors and plain values."
        ) from None


def _measure(value: Any, depth: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return the number of values in `value` and its levels of nesting. `known` caches both by id.

    A small pickle can describe a huge state, by referring to one list many times or by expanding a tensor.
    """
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        require_memory(value.numel() * value.element_size())
    if not isinstance(value, dict | list | tuple):
        return 1, 0
    if id(value) not in known and depth <= MAX_DEPTH:
        values, levels = 1, 1
        for child in value.values() if isinstance(value, dict) else value:
            child_values, child_levels = _measure(child, depth + 1, known)
            values += child_values
            levels = max(levels, 1 + child_levels)
        known[id(value)] = values, levels
    if depth > MAX_DEPTH or depth + known[id(value)][1] > MAX_DEPTH:
        raise FormatError(f"it contains itself or is nested more than {MAX_DEPTH} levels deep.")
    return known[id(value)]
