"""Store a PyTorch dataset in the GPT HDF5 layout."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from csrun.data.batch_source import seed_generators
from csrun.errors import UserError
from csrun.user_input.files import expanded
from modelzoo.transformers.data_processing.hdf5_layout import FEATURES
from modelzoo.transformers.data_processing.preparing.hdf5_writer import (
    SAMPLES_PER_FILE,
    Compressed,
    compress,
    write_data_set,
)
from modelzoo.transformers.data_processing.preparing.progress import progress_bar
from modelzoo.transformers.data_processing.preparing.workers import Workers

_BLOCK = 64


def convert_dataset_to_HDF5(
    dataset: Any,
    output_dir: str | os.PathLike[str],
    *,
    samples_per_file: int = SAMPLES_PER_FILE,
    num_workers: int | None = None,
    force: bool = False,
) -> int:
    """Write a map-style or iterable dataset to `output_dir`, and return the number of examples.

    An item is a dict of `input_ids`, `labels` (each position's next token) and, if not every position counts,
    `attention_mask`; or those three as the rows of an array, with the mask in the middle.
    """
    if samples_per_file < 1 or (num_workers or 0) < 0:
        raise UserError("samples_per_file should be at least 1, and num_workers at least 0.")
    size = len(dataset) if isinstance(dataset, Sized) else None
    seed = torch.initial_seed()

    def load(indices: range) -> list[Compressed]:
        torch.set_num_threads(1)
        seed_generators(seed, indices.start)  # or every worker would draw the same random numbers
        return _compressed([_rows(dataset[index], index) for index in indices])

    processes = len(os.sched_getaffinity(0)) if num_workers is None else max(num_workers, 1)
    with Workers(processes, load, _compressed) as workers, progress_bar(size) as advance:
        if size is None or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            rows = (_rows(item, index) for index, item in enumerate(dataset))
            blocks = workers.map(_compressed, iter(lambda: list(itertools.islice(rows, _BLOCK)), []))
        else:
            blocks = workers.map(load, (range(size)[at : at + _BLOCK] for at in range(0, size, _BLOCK)))

        def counted() -> Iterator[list[Compressed]]:
            for block in _of_one_length(blocks):
                yield block
                advance(len(block))

        folder = expanded(output_dir)
        return write_data_set(counted(), folder, {}, samples_per_file=samples_per_file, force=force)[folder]


def _rows(item: Any, index: int) -> np.ndarray:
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


def _compressed(examples: list[np.ndarray]) -> list[Compressed]:
    return [compress(rows[None])[0] for rows in examples]


def _of_one_length(blocks: Iterable[list[Compressed]]) -> Iterator[list[Compressed]]:
    index = length = 0
    for block in blocks:
        for example in block:
            if example.length != (length := length or example.length):
                raise UserError(
                    f"Item {index} of the dataset has {example.length} tokens, but item 0 has {length}. "
                    "Pad them to one length, with an attention_mask of 0."
                )
            index += 1
        yield block
