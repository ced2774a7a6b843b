"""The base of the processors that make each example from one row of a text file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from csrun.errors import UserError
from csrun.state.batches import derive_seed
from csrun.user_input.files import expanded
from csrun.user_input.validation import validate
from modelzoo.transformers.data_processing.loading import Folders, LoaderConfig, make_loader, paths
from modelzoo.transformers.data_processing.reading.sampling import EpochSampler
from modelzoo.transformers.data_processing.reading.tables import Row, Table
from modelzoo.transformers.data_processing.reading.vocabulary import Vocabulary, read_vocabulary

Example = dict[str, np.ndarray]
MakeExample = Callable[[Row, np.random.Generator], Example]
Length = Annotated[int, Field(ge=3, le=1 << 20)]


class ExampleInputConfig(LoaderConfig):
    # The model has the vocabulary's size, and nothing attends to padding.
    no_effect = frozenset({"vocab_size", "labels_pad_id", "segment_pad_id"})

    data_dir: Folders = Field(description="A folder or a list of them, relative to the working directory")

    @property
    def folders(self) -> list[Path]:
        return paths(self.data_dir)


@dataclass(frozen=True)
class Examples(Dataset[Example]):
    """An example follows from the seed, the epoch and its index."""

    table: Table
    make: MakeExample
    seed: int

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, key: int | tuple[int, int]) -> Example:
        epoch, index = key if isinstance(key, tuple) else (0, key)
        return self.make(self.table[index], np.random.default_rng([derive_seed(self.seed), epoch, index]))


class ExampleProcessor(ABC):
    """No file is read until `create_dataloader`. The keyword arguments are the model's settings."""

    config_class: ClassVar[type[ExampleInputConfig]]

    def __init__(
        self,
        params: Mapping[str, Any],
        section: str,
        vocab_size: int | None,
        positions: int | None,
        pad_token_id: int,
    ) -> None:
        self.config: Any = validate(self.config_class, params, section)
        self.section, self.vocab_size, self.positions = section, vocab_size, positions
        self.pad_id = pad_token_id

    @abstractmethod
    def open(self) -> tuple[Table, MakeExample]:
        """Read and check what every example needs."""

    @abstractmethod
    def blank_example(self) -> Example:
        """An example of the right shapes, made without the data if there is none."""

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {name: torch.tensor(np.stack([one[name] for one in examples])) for name in examples[0]}

    def create_dataloader(self) -> DataLoader[Any]:
        dataset = Examples(*self.open(), self.config.order_seed)
        sampler = EpochSampler(len(dataset), self.config.shuffle, dataset.seed)
        return make_loader(self.config, self.section, dataset, sampler, self.collate)

    def read_vocabulary(self) -> Vocabulary:
        vocabulary = read_vocabulary(expanded(self.config.vocab_file))
        if self.vocab_size and len(vocabulary) > self.vocab_size:
            raise UserError(
                f"{vocabulary.source} has {len(vocabulary)} tokens, but model.vocab_size is "
                f"{self.vocab_size}. Raise it, or name the vocabulary that the model was made for."
            )
        return vocabulary


def padded(values: Sequence[int] | np.ndarray, length: int, filler: int = 0) -> np.ndarray:
    row = np.full(length, filler, np.int32)
    row[: len(values)] = values
    return row


def batch_like(processor: Any) -> Any:
    """A batch with the shapes of the processor's. One that is not the zoo's needs its data for that."""
    if isinstance(processor, ExampleProcessor):
        return processor.collate([processor.blank_example()] * processor.config.batch_size)
    return next(iter(processor.create_dataloader()))
