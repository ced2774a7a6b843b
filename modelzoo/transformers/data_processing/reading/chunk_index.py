"""Reads a file's examples without HDF5, which takes far longer to open a file than to read one example."""

import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Self

import h5py
import numpy as np

MAX_CHUNK_BYTES = 1 << 18  # HDF5's cache serves larger chunks better


class ChunkIndex:
    """Where the rows of a dataset lie in its file. HDF5 has already checked the dataset."""

    def __init__(self, table: h5py.Dataset, path: Path, places: np.ndarray) -> None:
        self._path, self._version, self._places = path, _version_of(path.stat()), places
        self._dtype, self._row_shape = table.dtype, table.shape[1:]
        self._row_bytes = table.nbytes // len(table)
        self._rows_per_chunk, self._is_gzip = (table.chunks or table.shape)[0], bool(table.compression)

    @classmethod
    def of(cls, table: h5py.Dataset, path: Path, most_chunks: int) -> Self | None:
        """Return None unless the dataset is in whole rows, plain or gzipped, and in few enough chunks."""
        settings = table.id.get_create_plist()
        filters = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
        if not table.chunks:
            offset = table.id.get_offset()
            return None if offset is None else cls(table, path, np.array([[offset, table.nbytes]]))
        count = -(-len(table) // table.chunks[0])
        is_small = np.prod(table.chunks) * table.dtype.itemsize <= MAX_CHUNK_BYTES and count <= most_chunks
        if (
            not is_small
            or table.chunks[1:] != table.shape[1:]
            or filters not in ([], [h5py.h5z.FILTER_DEFLATE])
        ):
            return None
        places, step = np.zeros((count, 2), np.int64), table.chunks[0]

        def note(chunk: h5py.h5d.StoreInfo) -> None:
            if not chunk.filter_mask and chunk.chunk_offset[0] < len(table):
                places[chunk.chunk_offset[0] // step] = chunk.byte_offset, chunk.size

        table.id.chunk_iter(note)
        return None if table.file.userblock_size else cls(table, path, places)

    def __len__(self) -> int:
        return len(self._places)

    def rows(self, first: int, stop: int) -> np.ndarray | None:
        """Return None if anything is amiss. HDF5 then reads the rows, or says what is wrong."""
        step = self._rows_per_chunk
        with suppress(OSError, ValueError, zlib.error), self._path.open("rb", buffering=0) as file:
            if _version_of(os.fstat(file.fileno())) == self._version:
                chunks = range(first // step, (stop - 1) // step + 1)
                parts = (
                    self._read(file.fileno(), n, max(first - n * step, 0), min(stop - n * step, step))
                    for n in chunks
                )
                return np.frombuffer(b"".join(parts), self._dtype).reshape(stop - first, *self._row_shape)
        return None

    def _read(self, descriptor: int, chunk: int, first: int, stop: int) -> bytes:
        (offset, size), whole = self._places[chunk].tolist(), self._rows_per_chunk * self._row_bytes
        start, end = first * self._row_bytes, stop * self._row_bytes
        if not self._is_gzip:
            return os.pread(descriptor, end - start, offset + start) if size == whole else b""
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(os.pread(descriptor, min(size, 2 * whole + 64), offset), whole + 1)
        return content[start:end] if unpacker.eof and len(content) == whole else b""


def _version_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
