"""Tensors in HDF5 datasets. What a header claims is checked before any memory is set aside for it."""

import io
import math
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import h5py
import hdf5plugin  # also registers LZ4, with which the vendor compresses
import numpy as np
import torch

from csrun.state.checkpoint_lazy import LazyTensor, require_memory
from csrun.state.checkpoint_tree import FormatError

_NUMPY_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
# NumPy has no bfloat16 or float8, so their bits are stored as integers.
STORED_AS: dict[torch.dtype, torch.dtype] = {
    **{getattr(torch, name): getattr(torch, name) for name in _NUMPY_DTYPES.split()},
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}
DTYPE_NAMED = {str(dtype): dtype for dtype in STORED_AS}
_HEAP_START = b"GCOL\x01"
_BEST_COMPRESSION = 1100  # gzip reaches 1032 to 1, and LZ4 255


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


class Datasets:
    """Those of one open file. Values are read inside `guard()`."""

    def __init__(self, source: BinaryIO, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self.file = h5py.File(source, "r", rdcc_nbytes=0)
        self._guard = guard

    def own(self, key: str) -> h5py.Dataset:
        """The dataset, if no step to its bytes leaves this file. A soft link could lead to one that does."""
        outside = FormatError(
            f"'{key}' is a link, which could lead to another file. Store the values themselves."
        )
        item = self.file
        for part in filter(None, key.split("/")):
            if item.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
                raise outside
            item = item[part]
        if not isinstance(item, h5py.Dataset):
            raise ValueError(f"'{key}' is not a dataset")
        if item.external or item.is_virtual:
            raise outside
        return item

    def tensor(self, key: str, dtype: torch.dtype | None = None) -> LazyTensor:
        dataset = self.own(key)
        stored = dtype_of(dataset)
        dtype = dtype or stored
        holds_bits = STORED_AS[dtype] != dtype and stored.itemsize == dtype.itemsize
        if stored != dtype and not holds_bits:
            raise ValueError(f"'{key}' holds {stored}, not {dtype}")
        if dataset.size and not self._is_all_there(dataset):
            raise ValueError(f"'{key}' does not hold the {list(dataset.shape)} values that it claims")

        def read() -> torch.Tensor:
            with self._guard():
                return _read(self.own(key)).view(dtype)

        return LazyTensor(dataset.shape, dtype, read)

    def constant(self, shape: Sequence[Any], dtype: torch.dtype, value: Any) -> LazyTensor:
        """A tensor of one value. None stands for memory that was never written."""
        sizes = tuple(map(int, shape))
        one = torch.full((), 0 if value is None else value, dtype=dtype).expand(sizes)
        if one.shape != sizes:
            raise ValueError(f"{list(sizes)} is not a shape")

        def fill() -> torch.Tensor:
            with self._guard():
                require_memory(one.nbytes)
                return one.clone(memory_format=torch.contiguous_format)

        return LazyTensor(sizes, dtype, fill)

    def _is_all_there(self, dataset: h5py.Dataset) -> bool:
        stored = dataset.id.get_storage_size()
        if stored > self.file.id.get_filesize():
            return False
        if not dataset.chunks:
            return stored == dataset.nbytes
        count = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
        unpacked = count * math.prod(dataset.chunks) * dataset.dtype.itemsize
        return unpacked <= stored * _BEST_COMPRESSION and dataset.id.get_num_chunks() == count


def dtype_of(dataset: h5py.Dataset) -> torch.dtype:
    return DTYPE_NAMED[f"torch.{dataset.dtype.name}"]


def _read(dataset: h5py.Dataset) -> torch.Tensor:
    filters = dataset.id.get_create_plist()
    if (last := filters.get_nfilters() - 1) >= 0 and filters.get_filter(last)[0] == hdf5plugin.LZ4_ID:
        _check_lz4(dataset, skipped_bit=1 << last)
    values = np.empty(dataset.shape, dataset.dtype.newbyteorder("="))
    if values.size:
        dataset.read_direct(values)
    return torch.from_numpy(values)


def _check_lz4(dataset: h5py.Dataset, skipped_bit: int) -> None:
    """The filter believes the sizes inside a chunk, and a false one can crash the process."""
    places: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: places.append(chunk.chunk_offset))
    size = math.prod(dataset.chunks) * dataset.dtype.itemsize
    for place in places:
        skipped, chunk = dataset.id.read_direct_chunk(place)
        if not (len(chunk) == size if skipped & skipped_bit else _adds_up(chunk, size)):
            raise ValueError(f"a compressed part of '{dataset.name[1:]}' has the wrong size")


def _adds_up(chunk: bytes, size: int) -> bool:
    """A chunk is its unpacked size, that of a block, and then each block after its length."""
    claimed, block = struct.unpack_from(">QI", chunk)
    if claimed != size or not block:
        return False
    end = 12
    for _ in range(0, size, block):
        end += 4 + struct.unpack_from(">I", chunk, end)[0]
    return end <= len(chunk)
