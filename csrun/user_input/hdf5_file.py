"""Checks for an HDF5 file from elsewhere. The library follows any link in one, and believes any size.

Damage raises ValueError. What is sound but will not be read raises `UnsafeFile`.
"""

import io
import math
import os
import struct
import zlib
from collections.abc import Callable
from itertools import product
from typing import Any

import h5py
import hdf5plugin  # also registers LZ4 and Zstandard

MAX_COMPRESSION = 1100  # gzip reaches 1032 to 1, and LZ4 255

_HEAP_START = b"GCOL\x01"
_ZSTANDARD_START = b"\x28\xb5\x2f\xfd"


class UnsafeFile(Exception):
    """The text follows the file's name."""


class WaryFile(io.BufferedReader):
    """Looks over each heap of strings before HDF5 does, which loops for ever on an entry of no size."""

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer)
        if bytes(memoryview(buffer)[: len(_HEAP_START)]) == _HEAP_START:
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        def header(place: int) -> tuple[int, int]:
            return struct.unpack("<H6xQ", os.pread(self.fileno(), 16, place))

        place, end = start + 16, start + header(start)[1]
        while place + 16 <= end:
            number, size = header(place)
            step = 16 + -(-size // 8) * 8 if number else size  # entry 0 is the free space
            if not 0 < step <= end - place:
                raise ValueError("its table of strings is broken")
            place += step


def own_item(file: h5py.File, key: str) -> Any:
    """The group or dataset, if no step to its bytes leaves this file, as one after a soft link could."""
    outside = UnsafeFile(f"'{key}' is behind a link or in another file. Store the values in the file itself.")
    item = file
    for part in filter(None, key.split("/")):
        if item.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
            raise outside
        item = item[part]
    if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual):
        raise outside
    return item


class Chunks:
    """The parts of a dataset. A false size inside one can crash a filter or fill the memory."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._name = dataset, dataset.name[1:]
        self._steps = dataset.chunks or ()
        self._starts = [range(0, *pair) for pair in zip(dataset.shape, self._steps, strict=False)]
        self.count = math.prod(map(len, self._starts))
        self.nbytes = math.prod(self._steps) * dataset.dtype.itemsize  # of each, unpacked
        settings = dataset.id.get_create_plist()
        self._filters = [settings.get_filter(place)[0] for place in range(settings.get_nfilters())]
        # For a filter that it does not know, HDF5 would load every library on its plugin path.
        if not _BUILT_IN.issuperset(self._filters):
            raise UnsafeFile(
                f"'{self._name}' is stored through the HDF5 filters {self._filters}. Store it uncompressed, "
                "or with a filter of h5py or hdf5plugin, such as gzip."
            )

    def check(self, first: int = 0, stop: int | None = None) -> None:
        """Those that hold these rows must be there, and unpack to their own size."""
        if not self._steps:
            return
        rows = self._starts[0][first // self._steps[0] : stop and -(-stop // self._steps[0])]
        for place in product(rows, *self._starts[1:]):
            try:
                skipped, chunk = self._dataset.id.read_direct_chunk(place)
                is_sound = self._is_sound(chunk, skipped)
            except (RuntimeError, OSError, MemoryError, IndexError, struct.error, zlib.error):
                is_sound = False
            if not is_sound:
                raise ValueError(f"the part of '{self._name}' at {list(place)} is missing or broken")

    def _is_sound(self, chunk: bytes, skipped: int) -> bool:
        if self._filters not in _PIPELINES:
            return True
        applied = [number for place, number in enumerate(self._filters) if not skipped >> place & 1]
        if h5py.h5z.FILTER_FLETCHER32 in applied:
            chunk = chunk[:-4]
        for number in applied:
            if number in _UNPACKS_TO:
                return _UNPACKS_TO[number](chunk, self.nbytes)
        return len(chunk) == self.nbytes


def _gzip_gives(chunk: bytes, size: int) -> bool:
    stream = zlib.decompressobj()
    while size >= 0 and not stream.eof and (piece := stream.decompress(chunk, 1 << 22)):
        size, chunk = size - len(piece), stream.unconsumed_tail
    return stream.eof and not size


def _lz4_gives(chunk: bytes, size: int) -> bool:
    """A chunk is its unpacked size, that of a block, and then each block after its length."""
    claimed, block = struct.unpack_from(">QI", chunk)
    if claimed != size or not block:
        return False
    end = 12
    for _ in range(0, size, block):
        end += 4 + struct.unpack_from(">I", chunk, end)[0]
    return end <= len(chunk)


def _lzf_gives(chunk: bytes, size: int) -> bool:
    """A code starts a run of plain bytes, or gives the length of a copy of earlier ones."""
    place = 0
    while place < len(chunk):
        code = chunk[place]
        if code < 32:
            size, place = size - code - 1, place + code + 2
        elif code < 224:
            size, place = size - (code >> 5) - 2, place + 2
        else:
            size, place = size - chunk[place + 1] - 9, place + 3
    return not size and place == len(chunk)


def _zstandard_gives(chunk: bytes, size: int) -> bool:
    """The frame's header has the size, in a place and a width that its flags give."""
    flags = chunk[4]
    has_window = not flags & 0x20
    start, width = 5 + has_window + (0, 1, 2, 4)[flags & 3], (1 - has_window, 2, 4, 8)[flags >> 6]
    claimed = int.from_bytes(chunk[start : start + width], "little") + 256 * (width == 2)
    return chunk.startswith(_ZSTANDARD_START) and claimed == size


_UNPACKS_TO: dict[int, Callable[[bytes, int], bool]] = {
    h5py.h5z.FILTER_DEFLATE: _gzip_gives,
    h5py.h5z.FILTER_LZF: _lzf_gives,
    hdf5plugin.LZ4_ID: _lz4_gives,
    hdf5plugin.ZSTD_ID: _zstandard_gives,
}
_BUILT_IN = {*range(1, h5py.h5z.FILTER_SCALEOFFSET + 1), h5py.h5z.FILTER_LZF, *hdf5plugin.FILTERS.values()}
# Those whose chunks can be checked before HDF5 unpacks them.
_PIPELINES = [
    [number for number in steps if number]
    for steps in product((0, h5py.h5z.FILTER_SHUFFLE), (0, *_UNPACKS_TO), (0, h5py.h5z.FILTER_FLETCHER32))
]
