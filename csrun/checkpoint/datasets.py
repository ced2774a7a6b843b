"""Tensors in HDF5 datasets. What a header claims is checked before any memory is set aside for it."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import h5py
import numpy as np
import torch

from csrun.checkpoint.lazy import LazyTensor, require_memory
from csrun.checkpoint.tree import Damage
from csrun.user_input.hdf5_file import MAX_COMPRESSION, Chunks, own_item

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
CHECKSUMS = "__csrun_crc32__"  # a root attribute


def changed(what: str) -> Damage:
    return Damage(
        f"it is damaged or was edited: the checksum of {what} does not match. Copy it again, or use another "
        "checkpoint. To keep an edit that you made with h5py, remove the checksums: "
        f"del file.attrs['{CHECKSUMS}']"
    )


class Datasets:
    """Those of one open file. Values are read inside `guard()`."""

    def __init__(self, source: BinaryIO, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self.file = h5py.File(source, "r", rdcc_nbytes=0)
        self._guard = guard

    def own(self, key: str) -> h5py.Dataset:
        if not isinstance(item := own_item(self.file, key), h5py.Dataset):
            raise ValueError(f"'{key}' is not a dataset")
        return item

    def tensor(self, key: str, dtype: torch.dtype | None = None, checksum: int | None = None) -> LazyTensor:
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
                values = _read(self.own(key))
                if checksum is not None and checksum != zlib.crc32(values.data):
                    raise changed(f"'{key}'")
                return torch.from_numpy(values).view(dtype)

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
        chunks = Chunks(dataset)
        is_possible = chunks.count * chunks.nbytes <= stored * MAX_COMPRESSION
        return is_possible and dataset.id.get_num_chunks() == chunks.count


def dtype_of(dataset: h5py.Dataset) -> torch.dtype:
    if (name := f"torch.{dataset.dtype.name}") not in DTYPE_NAMED:
        raise ValueError(f"'{dataset.name[1:]}' holds no numbers")
    return DTYPE_NAMED[name]


def _read(dataset: h5py.Dataset) -> np.ndarray:
    require_memory(dataset.nbytes)
    values = np.empty(dataset.shape, dataset.dtype.newbyteorder("="))
    if values.size:
        Chunks(dataset).check()
        dataset.read_direct(values)
    return values
