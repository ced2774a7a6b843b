"""The workloads' data loaders. Each function takes the batch size, and gives the same samples every time."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks import text
from modelzoo.fc_mnist.pytorch.data import get_train_dataloader
from modelzoo.transformers.data_processing.reading.span_corruption import corrupt

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
BATCHES = 12  # in an epoch
LENGTH, TARGET_LENGTH = 128, 32  # T5's targets are at most a quarter as long as its sources
DYNAMIC_BATCHES, DYNAMIC_LENGTH = 200, 256
MASKED_SHARE = 0.15
SENTINELS = 100
IGNORED = -100  # a label that does not count in the loss

Sample = dict[str, Tensor]
Loader = DataLoader[Any]


def classification(batch_size: int) -> Loader:
    return _loader(_labelled_texts(BATCHES * batch_size, LENGTH), batch_size, LENGTH)


def dynamic_classification(batch_size: int) -> Loader:
    """Each batch is padded to its own longest row."""
    return _loader(_labelled_texts(DYNAMIC_BATCHES * batch_size, DYNAMIC_LENGTH), batch_size)


def masked_tokens(batch_size: int) -> Loader:
    generator = torch.Generator().manual_seed(0)
    samples = _labelled_texts(BATCHES * batch_size, LENGTH)
    for sample in samples:
        ids = sample["input_ids"]
        masked = torch.rand(len(ids), generator=generator) < MASKED_SHARE
        sample["input_ids"] = ids.masked_fill(masked, text.MASK)
        sample["labels"] = ids.masked_fill(~masked, IGNORED)
    return _loader(samples, batch_size, LENGTH)


def prompts_and_answers(batch_size: int) -> Loader:
    """Only the second half of each text has labels."""
    samples = _labelled_texts(BATCHES * batch_size, LENGTH)
    for sample in samples:
        sample["labels"] = labels = sample["input_ids"].clone()
        labels[: len(labels) // 2] = IGNORED
    return _loader(samples, batch_size, LENGTH)


def corrupted_spans(batch_size: int) -> Loader:
    """T5's objective, with one text in a row."""
    generator = np.random.default_rng(0)
    samples = []
    for tokens, _ in text.sample(BATCHES * batch_size):
        source, target = corrupt(tokens[: LENGTH - 1], text.VOCAB_SIZE + SENTINELS - 1, generator)
        rows = {
            "input_ids": (LENGTH, [*source, text.SEP]),
            "attention_mask": (LENGTH, [1] * (len(source) + 1)),
            "decoder_input_ids": (TARGET_LENGTH, [0, *target]),
            "decoder_attention_mask": (TARGET_LENGTH, [1] * (len(target) + 1)),
            "labels": (TARGET_LENGTH, [*target, text.SEP]),
        }
        samples.append(
            {key: torch.tensor(row + [0] * (size - len(row))) for key, (size, row) in rows.items()}
        )
    return _loader(samples, batch_size)


def random_tokens(vocab_size: int, length: int, batch_size: int) -> Loader:
    """For the zoo's GPT, whose labels are shifted already and whose mask weights the loss."""
    rows = _random_rows(vocab_size, length + 1, BATCHES * batch_size)
    mask = torch.ones(length, dtype=torch.int64)
    return _loader(
        [{"input_ids": row[:-1], "attention_mask": mask, "labels": row[1:]} for row in rows], batch_size
    )


def random_unshifted_tokens(vocab_size: int, length: int, batch_size: int) -> Loader:
    """For Hugging Face's decoders, which shift the labels themselves."""
    rows = _random_rows(vocab_size, length, BATCHES * batch_size)
    return _loader([{"input_ids": row, "labels": row} for row in rows], batch_size)


def random_images(classes: int, batch_size: int) -> Loader:
    images = torch.randn(BATCHES * batch_size, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(len(images)) % classes
    return _loader(
        [{"pixel_values": x, "labels": y} for x, y in zip(images, labels, strict=True)], batch_size
    )


def fashion_mnist(batch_size: int) -> Loader:
    section = {"data_dir": str(FASHION_MNIST), "batch_size": batch_size, "shuffle": True}
    return get_train_dataloader({"train_input": section})


def _random_rows(vocab_size: int, length: int, count: int) -> Tensor:
    return torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0))


def _labelled_texts(count: int, max_length: int) -> list[Sample]:
    samples = []
    for tokens, topic in text.sample(count):
        ids = torch.tensor([text.CLS, *tokens[: max_length - 2], text.SEP])
        samples.append(
            {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.tensor(topic)}
        )
    return samples


def _loader(samples: Any, batch_size: int, length: int = 0) -> Loader:
    return DataLoader(samples, batch_size, collate_fn=partial(_collate, length=length))


def _collate(samples: Sequence[Mapping[str, Tensor]], length: int) -> Sample:
    """Pad rows of tokens to `length` or to the longest of them, whichever is more."""
    batch = {}
    for key in samples[0]:
        rows = [sample[key] for sample in samples]
        if rows[0].ndim == 1:
            fill = IGNORED if key == "labels" else 0
            padded = pad_sequence(rows, batch_first=True, padding_value=fill)
            batch[key] = torch.nn.functional.pad(padded, (0, max(length - padded.shape[1], 0)), value=fill)
        else:
            batch[key] = torch.stack(rows)
    return batch
