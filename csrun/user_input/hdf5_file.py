"""Checks for an HDF5 file that a user supplies, whether it is a checkpoint or a data set.

By default the HDF5 library follows links to other files, loads filter plugins and returns zeros for data that
is missing. These checks raise `UnsafeFile` for the first two, and ValueError for a damaged file.
"""

import math
import zlib
from itertools import product
from typing import Any

import h5py
import hdf5plugin  # importing it registers its filters, such as LZ4 and Zstandard
from h5py.h5z import FILTER_DEFLATE, FILTER_FLETCHER32, FILTER_LZF, FILTER_SCALEOFFSET, FILTER_SHUFFLE

MAX_COMPRESSION = 1100  # gzip reaches 1032 to 1, and LZ4 255 to 1

_KNOWN_FILTERS = {*range(1, FILTER_SCALEOFFSET + 1), FILTER_LZF, *hdf5plugin.FILTERS.values()}


class UnsafeFile(Exception):
    """A valid file that csrun refuses to read. The caller puts the file's name before the message."""


def open_item(file: h5py.File, key: str) -> Any:
    """Return the group or dataset at `key`, provided that all of it is stored in this file."""
    outside = UnsafeFile(f"'{key}' is behind a link or in another file. Store the values in the file itself.")
    item = file
    for name in filter(None, key.split("/")):
        # A soft link is refused too, because it can point to an external link.
        if item.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise outside
        item = item[name]
    if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual):
        raise outside
    return item


class Chunks:
    """The chunks of a dataset, which are the blocks that HDF5 stores and compresses separately."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._name = dataset, dataset.name[1:]
        shape = dataset.chunks or ()
        self._starts = [range(0, size, step) for size, step in zip(dataset.shape, shape, strict=False)]
        self.count = math.prod(map(len, self._starts))
        self.nbytes = math.prod(shape) * dataset.dtype.itemsize  # of one chunk, uncompressed
        settings = dataset.id.get_create_plist()
        self._filters = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
        # To find an unknown filter, HDF5 would load every library on its plugin path.
        if not _KNOWN_FILTERS.issuperset(self._filters):
            raise UnsafeFile(
                f"'{self._name}' is stored through the HDF5 filters {self._filters}. Store it uncompressed, "
                "or with a filter of h5py or hdf5plugin, such as gzip."
            )

    def check(self, first_row: int) -> None:
        """Raise ValueError if a chunk that starts at this row is missing or has the wrong size."""
        for start in product([first_row], *self._starts[1:]):
            try:
                is_intact = self._has_right_size(*self._dataset.id.read_direct_chunk(start))
            except (RuntimeError, OSError, MemoryError, zlib.error):
                is_intact = False
            if not is_intact:
                raise ValueError(f"the part of '{self._name}' at {list(start)} is missing or broken")

    def _has_right_size(self, skipped_mask: int, chunk: bytes) -> bool:
        """HDF5 does not check this. The size is known for uncompressed, gzip and LZ4 chunks; others pass."""
        filters = [number for index, number in enumerate(self._filters) if not skipped_mask & (1 << index)]
        if filters[-1:] == [FILTER_FLETCHER32]:
            filters, chunk = filters[:-1], chunk[:-4]
        if filters[:1] == [FILTER_SHUFFLE]:
            filters = filters[1:]
        if filters == [FILTER_DEFLATE]:
            return len(zlib.decompressobj().decompress(chunk, self.nbytes + 1)) == self.nbytes
        if filters == [hdf5plugin.LZ4_ID]:
            return int.from_bytes(chunk[:8]) == self.nbytes  # the filter checks the rest against this
        return bool(filters) or len(chunk) == self.nbytes
