"""Store a PyTorch dataset in the GPT HDF5 layout."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from csrun.data.batch_source import seed_generators
from csrun.errors import UserError
from csrun.user_input.files import expanded

from .hdf5_layout import FEATURES
from .preparing.command_line import progress_bar
from .preparing.hdf5_writer import SAMPLES_PER_FILE, CompressedExample, compress, write_data_set
from .preparing.workers import ForkedPool

_EXAMPLES_PER_TASK = 64

Block = list[CompressedExample]


def convert_dataset_to_HDF5(
    dataset: Any,
    output_dir: str | os.PathLike[str],
    *,
    samples_per_file: int = SAMPLES_PER_FILE,
    num_workers: int | None = None,
    force: bool = False,
) -> int:
    """Write a map-style or iterable dataset to `output_dir`, and return the number of examples.

    An item is a dict of `input_ids`, `labels` (each position's next token) and optionally `attention_mask`,
    which is 0 where a position is left out of the loss. It may also be an array with the three rows
    `input_ids`, `attention_mask` and `labels`.
    """
    if samples_per_file < 1 or (num_workers or 0) < 0:
        raise UserError("samples_per_file should be at least 1, and num_workers at least 0.")
    size = len(dataset) if isinstance(dataset, Sized) else None
    seed = torch.initial_seed()

    def load(indices: range) -> Block:
        torch.set_num_threads(1)
        seed_generators(seed, indices.start)  # otherwise all workers would draw the same numbers
        return _compressed([_checked_rows(dataset[index], index) for index in indices])

    processes = len(os.sched_getaffinity(0)) if num_workers is None else max(num_workers, 1)
    with ForkedPool(processes, load, _compressed) as workers, progress_bar(size) as advance:
        if size is None or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            rows = (_checked_rows(item, index) for index, item in enumerate(dataset))
            tasks = iter(lambda: list(itertools.islice(rows, _EXAMPLES_PER_TASK)), [])  # until one is empty
            blocks = workers.map(_compressed, tasks)
        else:
            starts = range(0, size, _EXAMPLES_PER_TASK)
            blocks = workers.map(load, (range(at, min(at + _EXAMPLES_PER_TASK, size)) for at in starts))
        blocks, folder = _check_lengths(blocks, advance), expanded(output_dir)
        return write_data_set(blocks, folder, {}, samples_per_file=samples_per_file, force=force)[folder]


def _checked_rows(item: Any, index: int) -> np.ndarray:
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
    ids, mask, labels = rows
    for name, row in (("input_ids", ids), ("labels", labels)):
        if row.dtype.kind not in "iu" or row.min() < 0 or row.max() >= 2**31:
            raise UserError(
                f"{where} has {name} that are not whole numbers from 0 to 2**31 - 1. To leave a position "
                "out of the loss, set its attention_mask to 0."
            )
    if not np.isin(mask, (0, 1)).all():
        raise UserError(f"{where} has an attention_mask that is not all 0 or 1.")
    if np.array_equal(ids, labels) and (ids[1:] != ids[:-1])[mask[1:] != 0].any():
        raise UserError(f"{where} has labels equal to its input_ids. Each should be the token that follows.")
    return np.stack(rows).astype(np.int32)


def _compressed(examples: list[np.ndarray]) -> Block:
    return [compress(rows[None])[0] for rows in examples]


def _check_lengths(blocks: Iterable[Block], advance: Callable[[int], None]) -> Iterator[Block]:
    """Pass the blocks on if all their examples have one length, and advance the progress bar."""
    index = length = 0
    for block in blocks:
        for example in block:
            length = length or example.length
            if example.length != length:
                raise UserError(
                    f"Item {index} of the dataset has {example.length} tokens, but item 0 has {length}. "
                    "Pad them to one length, with an attention_mask of 0."
                )
            index += 1
        yield block
        advance(len(block))
