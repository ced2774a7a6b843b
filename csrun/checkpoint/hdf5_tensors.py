"""Reads HDF5 datasets as lazy tensors. A dataset's stated size is checked before any memory is allocated."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import h5py
import numpy as np
import torch

from csrun.checkpoint.lazy import LazyTensor, require_memory
from csrun.checkpoint.tree import DamageError
from csrun.user_input.hdf5_file import MAX_COMPRESSION, Chunks, open_item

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
DTYPE_BY_NAME = {str(dtype): dtype for dtype in STORED_AS}
CHECKSUMS = "__csrun_crc32__"  # the root attribute that holds the checksums


def checksum_error(what: str) -> DamageError:
    return DamageError(
        f"it is damaged or was edited: the checksum of {what} does not match. Copy it again, or use another "
        "checkpoint. To keep an edit that you made with h5py, remove the checksums: "
        f"del file.attrs['{CHECKSUMS}']"
    )


class TensorReader:
    """Makes lazy tensors from the datasets of one open file.

    A tensor is read later, inside `guard()`, which turns any failure into a message that names the file.
    """

    def __init__(self, source: BinaryIO, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self.file = h5py.File(source, "r", rdcc_nbytes=0)
        self.chunked: dict[str, int] = {}  # for each chunked tensor so far, the bytes in one row of chunks
        self._guard = guard

    def dataset(self, key: str) -> h5py.Dataset:
        item = open_item(self.file, key)
        if not isinstance(item, h5py.Dataset):
            raise ValueError(f"'{key}' is not a dataset")
        return item

    def tensor(self, key: str, dtype: torch.dtype | None = None, checksum: int | None = None) -> LazyTensor:
        dataset = self.dataset(key)
        stored = dtype_of(dataset)
        dtype = dtype or stored
        holds_bits = STORED_AS[dtype] != dtype and stored.itemsize == dtype.itemsize
        if stored != dtype and not holds_bits:
            raise ValueError(f"'{key}' holds {stored}, not {dtype}")
        if dataset.size and not self._is_complete(dataset):
            raise ValueError(f"'{key}' does not hold the {list(dataset.shape)} values that it claims")
        if dataset.size and dataset.chunks:
            row_bytes = dataset.nbytes // len(dataset)
            self.chunked[key] = max(Chunks(dataset).nbytes, dataset.chunks[0] * row_bytes)

        def read() -> torch.Tensor:
            with self._guard():
                values = _read_array(self.dataset(key))
                if checksum is not None and checksum != zlib.crc32(values.data):
                    raise checksum_error(f"'{key}'")
                return torch.from_numpy(values).view(dtype)

        return LazyTensor(dataset.shape, dtype, read)

    def constant(self, shape: Sequence[Any], dtype: torch.dtype, value: Any) -> LazyTensor:
        """A tensor that is filled with `value`. None means uninitialised memory, and gives zeros."""
        sizes = tuple(map(int, shape))
        expanded = torch.full((), 0 if value is None else value, dtype=dtype).expand(sizes)
        if expanded.shape != sizes:
            raise ValueError(f"{list(sizes)} is not a shape")

        def fill() -> torch.Tensor:
            with self._guard():
                require_memory(expanded.nbytes)
                return expanded.clone(memory_format=torch.contiguous_format)

        return LazyTensor(sizes, dtype, fill)

    def check_chunks(self, keys: Sequence[str]) -> None:
        """Decompress these datasets piece by piece. Damage can crash a filter, so use a trial read."""
        for key in keys:
            dataset = self.dataset(key)
            chunks, step = Chunks(dataset), dataset.chunks[0]
            for row in range(0, len(dataset), step):
                chunks.check(row)
                try:
                    dataset[row : row + step]
                except OSError as error:
                    raise ValueError(f"'{key}' cannot be decompressed") from error

    def _is_complete(self, dataset: h5py.Dataset) -> bool:
        stored_bytes = dataset.id.get_storage_size()
        if stored_bytes > self.file.id.get_filesize():
            return False
        if not dataset.chunks:
            return stored_bytes == dataset.nbytes
        chunks = Chunks(dataset)
        is_plausible = chunks.count * chunks.nbytes <= stored_bytes * MAX_COMPRESSION
        return is_plausible and dataset.id.get_num_chunks() == chunks.count


def dtype_of(dataset: h5py.Dataset) -> torch.dtype:
    name = f"torch.{dataset.dtype.name}"
    if name not in DTYPE_BY_NAME:
        raise ValueError(f"'{dataset.name[1:]}' holds no numbers")
    return DTYPE_BY_NAME[name]


def _read_array(dataset: h5py.Dataset) -> np.ndarray:
    require_memory(dataset.nbytes)
    values = np.empty(dataset.shape, dataset.dtype.newbyteorder("="))
    if values.size:
        dataset.read_direct(values)
    return values
