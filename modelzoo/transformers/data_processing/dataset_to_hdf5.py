"""Store a PyTorch dataset in the GPT HDF5 layout."""

import copy
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from csrun.data.batch_source import seed_generators
from csrun.errors import UserError
from csrun.user_input.files import expanded

from .hdf5_layout import FEATURES
from .preparing.command_line import progress_bar
from .preparing.hdf5_writer import SAMPLES_PER_FILE, CompressedExample, Storage, compress, write_data_set
from .preparing.workers import ForkedPool

Block = list[CompressedExample]


def convert_dataset_to_HDF5(
    dataset: Any,
    output_dir: str | os.PathLike[str] = "./hdf5_dataset/",
    name: str = "examples",
    samples_per_file: int = SAMPLES_PER_FILE,
    num_workers: int | None = None,
    batch_size: int = 64,
    data_collator: Callable[[list[Any]], Mapping[str, Any]] | None = None,
    dtype: str = "i4",
    compression: str | None = "gzip",
    *,
    force: bool = False,
) -> int:
    """Write a map-style or iterable dataset to `output_dir`, and return the number of examples.

    An item is a dict of `input_ids`, `labels` (each position's next token) and optionally `attention_mask`,
    which is 0 where a position is left out of the loss. It may also be an array with the three rows
    `input_ids`, `attention_mask` and `labels`. A `data_collator` turns `batch_size` items into a batch of
    such items.
    """
    if min(samples_per_file, batch_size) < 1 or (num_workers or 0) < 0:
        raise UserError("samples_per_file and batch_size should be at least 1, and num_workers at least 0.")
    storage = _checked_storage(name, dtype, compression)
    size = len(dataset) if isinstance(dataset, Sized) else None
    seed = torch.initial_seed()

    def checked(items: Iterable[Any], start: int) -> list[np.ndarray]:
        if data_collator:
            batch = data_collator(list(items))
            items = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        return [_checked_rows(item, index, storage.dtype) for index, item in enumerate(items, start)]

    def compressed(examples: list[np.ndarray]) -> Block:
        return [compress(rows[None], storage)[0] for rows in examples]

    def load(indices: range) -> Block:
        torch.set_num_threads(1)
        seed_generators(seed, indices.start)  # otherwise all workers would draw the same numbers
        return compressed(checked((dataset[index] for index in indices), indices.start))

    processes = len(os.sched_getaffinity(0)) if num_workers is None else max(num_workers, 1)
    with ForkedPool(processes, load, compressed) as workers, progress_bar(size) as advance:
        if size is None or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            blocks = workers.map(compressed, itertools.starmap(checked, _in_batches(dataset, batch_size)))
        else:
            starts = range(0, size, batch_size)
            blocks = workers.map(load, (range(at, min(at + batch_size, size)) for at in starts))
        blocks, folder = _check_lengths(blocks, advance), expanded(output_dir)
        return write_data_set(
            blocks, folder, {}, samples_per_file=samples_per_file, force=force, storage=storage
        )[folder]


def _checked_storage(name: str, dtype: Any, compression: str | None) -> Storage:
    if not re.fullmatch(r"[^./][^/]*", name):
        raise UserError(f"name is {name!r}, but it should be the start of a file's name.")
    if compression not in ("gzip", None):
        raise UserError(f"compression is {compression!r}, but csrun writes only 'gzip' or None.")
    with suppress(TypeError):
        if np.dtype(dtype).kind in "iu":
            return Storage(name, np.dtype(dtype).str, compression)
    raise UserError(f"dtype is {dtype!r}, but it should be a type of integer, such as 'i4'.")


def _in_batches(items: Iterable[Any], size: int) -> Iterator[tuple[list[Any], int]]:
    """Yield each batch with its first index. Items are copied, since a dataset may reuse their memory."""
    copies = map(copy.deepcopy, items)
    for start in itertools.count(0, size):
        if not (batch := list(itertools.islice(copies, size))):
            return
        yield batch, start


def _checked_rows(item: Any, index: int, dtype: str) -> np.ndarray:
    """Validate one item of the dataset, and return it as an int32 array [3, length]."""
    where = f"Item {index} of the dataset"
    if isinstance(item, Mapping):
        if {*item, "attention_mask"} != {*FEATURES}:
            raise UserError(f"{where} has the keys {list(item)}, but it should have {', '.join(FEATURES)}.")
        item = [item.get(name, np.ones(np.shape(item["labels"]), np.int32)) for name in FEATURES]
    rows = [np.asarray(row) for row in item] if isinstance(item, Iterable) else []
    shapes = [list(row.shape) for row in rows]
    if len(rows) != len(FEATURES) or shapes != [[rows[0].size]] * len(FEATURES) or not rows[0].size:
        raise UserError(f"{where} has the shapes {shapes[:4]}, but it should be three rows of one length.")
    (ids, mask, labels), highest = rows, min(np.iinfo(dtype).max, 2**31 - 1)
    for name, row in (("input_ids", ids), ("labels", labels)):
        if row.dtype.kind not in "iu" or row.min() < 0 or row.max() > highest:
            raise UserError(
                f"{where} has {name} that are not whole numbers from 0 to {highest}. To leave a position "
                "out of the loss, set its attention_mask to 0."
            )
    if not np.isin(mask, (0, 1)).all():
        raise UserError(f"{where} has an attention_mask that is not all 0 or 1.")
    if np.array_equal(ids, labels) and (ids[1:] != ids[:-1])[mask[1:] != 0].any():
        raise UserError(f"{where} has labels equal to its input_ids. Each should be the token that follows.")
    return np.stack(rows).astype(np.int32)


def _check_lengths(blocks: Iterable[Block], advance: Callable[[int], None]) -> Iterator[Block]:
    """Pass the blocks on if all their examples have one length, and advance the progress bar."""
    index = length = 0
    for block in blocks:
        for example in block:
            length = length or example.shape[1]
            if example.shape[1] != length:
                raise UserError(
                    f"Item {index} of the dataset has {example.shape[1]} tokens, but item 0 has {length}. "
                    "Pad them to one length, with an attention_mask of 0."
                )
            index += 1
        yield block
        advance(len(block))
