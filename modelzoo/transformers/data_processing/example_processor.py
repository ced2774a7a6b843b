"""The base class of the processors that build each example from a row of text: BERT's, GLUE's and T5's."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset

from csrun.data.batch_source import derive_seed

from .loading import Folders, LoaderConfig, Processor, paths
from .reading.sampling import EpochSampler

Example = dict[str, np.ndarray]
MakeExample = Callable[[Any, np.random.Generator], Example]  # takes a row and an RNG
Length = Annotated[int, Field(ge=3, le=1 << 20)]


class ExampleInputConfig(LoaderConfig):
    # vocab_size comes from the model section. The padding ids do not matter, because padding is masked.
    no_effect = frozenset({"vocab_size", "labels_pad_id", "segment_pad_id"})

    data_dir: Folders = Field(description="A folder or a list of them, relative to the working directory")

    @property
    def folders(self) -> list[Path]:
        return paths(self.data_dir)


@dataclass(frozen=True)
class ExampleDataset(Dataset[Example]):
    """Builds examples from rows. Random masking depends only on the seed, the epoch and the index."""

    rows: Any
    make: MakeExample
    seed: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: int | tuple[int, int]) -> Example:
        epoch, index = key if isinstance(key, tuple) else (0, key)
        index = range(len(self))[index]  # checks the bounds, and resolves a negative index
        return self.make(self.rows[index], np.random.default_rng([derive_seed(self.seed), epoch, index]))


class ExampleProcessor(Processor):
    @abstractmethod
    def open(self) -> tuple[Any, MakeExample]:
        """Read the data. Return a sequence of rows, and the function that turns a row into an example."""

    @abstractmethod
    def blank_example(self) -> Example:
        """Return an example of the right shapes, for compiling without the data."""

    @property
    def seed(self) -> int:
        return self.config.effective_seed

    def dataset_and_sampler(self) -> tuple[ExampleDataset, EpochSampler]:
        dataset = ExampleDataset(*self.open(), self.seed)
        return dataset, EpochSampler(len(dataset), self.config.shuffle, dataset.seed)

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {name: torch.tensor(np.stack([one[name] for one in examples])) for name in examples[0]}

    def blank_batch(self) -> dict[str, Tensor]:
        return self.collate([self.blank_example()] * self.config.batch_size)


def padded(values: Sequence[int] | np.ndarray, length: int, filler: int = 0) -> np.ndarray:
    row = np.full(length, filler, np.int32)
    row[: len(values)] = values
    return row


def batch_like(processor: Any) -> Any:
    """Return a batch with the shapes that `processor` yields. For a user's own loader, this reads data."""
    if getattr(type(processor), "create_dataloader", None) is Processor.create_dataloader:
        return processor.blank_batch()
    return next(iter(processor.create_dataloader()))
