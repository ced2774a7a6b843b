"""Reads one HDF5 file of a GPT data set, and reports any damage as a UserError that names the file."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.system import interrupts
from csrun.user_input.files import regular
from csrun.user_input.hdf5_file import MAX_COMPRESSION, Chunks, UnsafeFile, open_item

from .chunk_index import ChunkIndex

MAX_CHUNK_BYTES = 256 << 20
CHUNK_CACHE_BYTES = 1 << 20
INDEX_CACHE_BYTES = 1 << 16
_MAX_REMEMBERED_CHECKS = 4096
REMEDY = "Copy it or make it again."


class TokenArray:
    """A dataset of token ids. Each chunk is checked before it is first read."""

    def __init__(self, file: h5py.File, name: str, path: Path) -> None:
        table = open_item(file, name) if file.id.links.exists(name.encode()) else None
        if not isinstance(table, h5py.Dataset) or table.shape is None:
            raise UserError(f"{path} has no dataset named '{name}', so it is not in the GPT HDF5 layout.")
        if table.dtype.kind not in "iu":
            raise UserError(f"{path} holds values of type {table.dtype}, but token ids should be integers.")
        chunks = Chunks(table)
        self.table, self.shape = table, table.shape
        self._rows_per_chunk = table.chunks[0] if table.chunks else None
        self._check_once = lru_cache(_MAX_REMEMBERED_CHECKS)(chunks.check)
        if table.chunks:
            fits_in_file = table.nbytes <= file.id.get_filesize() * MAX_COMPRESSION
        else:
            fits_in_file = table.nbytes == table.id.get_storage_size() <= file.id.get_filesize()
        if not fits_in_file:
            raise ValueError(f"'{name}' does not hold the {list(table.shape)} values that it claims")
        if chunks.nbytes > MAX_CHUNK_BYTES:
            raise UnsafeFile(
                f"a chunk of '{name}' is larger than the limit of {MAX_CHUNK_BYTES >> 20} MiB. "
                "Store it in smaller ones."
            )

    def rows(self, first: int, stop: int) -> np.ndarray:
        if step := self._rows_per_chunk:
            for chunk_start in range(first - first % step, stop, step):
                self._check_once(chunk_start)
        return self.table[first:stop]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure inside the block into a UserError that names the file."""
    try:
        yield
    except UserError:
        raise
    except UnsafeFile as error:
        raise UserError(f"{path}: {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {os.strerror(error.errno or 0)}.{mount_hint(path)}") from None
    except Exception as error:  # h5py raises many types of exception for damaged bytes
        raise UserError(f"{path} is truncated, damaged or not HDF5 ({error}). {REMEDY}") from None


class Header(NamedTuple):
    shapes: list[tuple[int, ...]]  # of the datasets
    declared: list[float]  # the file's `n_examples`, if it has that
    indices: list[ChunkIndex]  # for each dataset, or empty


def read_header(path: Path, names: Iterable[str], most_chunks: int) -> Header:
    """Index the chunks if there are no more than `most_chunks`."""
    try:
        if not regular(path).stat().st_size:
            raise UserError(f"{path} is empty. {REMEDY}")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.{mount_hint(path)}") from None
    with interrupts.deferred(), reading(path), path.open("rb") as raw, h5py.File(raw, "r") as file:
        tables = [TokenArray(file, name, path).table for name in names]
        found = [
            ChunkIndex.of(table, path, most_chunks) if most_chunks > 0 and table.ndim and table.size else None
            for table in tables
        ]
        shapes, indices = [table.shape for table in tables], list(filter(None, found)) if all(found) else []
        if "n_examples" not in file.attrs:
            return Header(shapes, [], indices)
        if file.attrs.get_id("n_examples").dtype.kind not in "iuf":
            raise ValueError("n_examples is not a number")
        return Header(shapes, np.ravel(file.attrs["n_examples"]).tolist(), indices)


def open_file(path: Path) -> h5py.File:
    file = h5py.File(path, "r", locking=False, rdcc_nbytes=CHUNK_CACHE_BYTES)
    # By default, HDF5 caches hundreds of megabytes of each large file's chunk index.
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = INDEX_CACHE_BYTES
    file.id.set_mdc_config(cache)
    return file
