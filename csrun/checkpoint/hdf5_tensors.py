"""Reads HDF5 datasets as lazy tensors. A dataset's stated size is checked before any memory is allocated."""

import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from csrun.checkpoint.errors import DamageError, as_user_errors
from csrun.checkpoint.lazy import LazyTensor, require_memory
from csrun.system import interrupts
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
    """Makes lazy tensors from the datasets of a file, which stays open while any of them is alive."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with ExitStack() as stack:
            self._raw = stack.enter_context(Path(path).open("rb"))
            self.file = stack.enter_context(h5py.File(self._raw, "r", rdcc_nbytes=0))
            self._path, self._size = path, os.fstat(self._raw.fileno()).st_size
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.chunked: dict[str, int] = {}  # for each chunked tensor so far, the bytes in one row of chunks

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
            with self._reading():
                source = self.dataset(key)  # opened again, since each open dataset takes memory
                require_memory(source.nbytes)
                values = np.empty(source.shape, source.dtype.newbyteorder("="))
                if values.size:
                    source.read_direct(values)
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
            with self._reading():
                require_memory(expanded.nbytes)
                return expanded.clone(memory_format=torch.contiguous_format)

        return LazyTensor(sizes, dtype, fill)

    def check_chunks(self, keys: Iterable[str]) -> None:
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

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Guard the read of a lazy tensor, which may come long after the file was opened."""
        with interrupts.deferred(), as_user_errors(self._path):
            try:
                yield
            finally:
                # HDF5 checks a file's size only when opening it, and later reads missing bytes as zeros.
                if os.fstat(self._raw.fileno()).st_size != self._size:
                    raise DamageError("it was truncated or rewritten while it was being read. Try again.")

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
