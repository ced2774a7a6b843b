"""The base of the processors that make each example from one row of a text file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from csrun.errors import UserError
from csrun.state.batches import derive_seed
from csrun.user_input.validation import validate
from modelzoo.common.config import InputSection
from modelzoo.transformers.data_processing.sampling import MixtureSampler, Pool
from modelzoo.transformers.data_processing.tables import Row, Table
from modelzoo.transformers.data_processing.vocabulary import Vocabulary, read_vocabulary

Example = dict[str, np.ndarray]
MakeExample = Callable[[Row, np.random.Generator], Example]
Length = Annotated[int, Field(ge=3, le=1 << 20)]


class ExampleInputConfig(InputSection):
    # The whole data set is shuffled, training repeats it, the model has the vocabulary's size, and nothing
    # attends to padding.
    no_effect = frozenset({"shuffle_buffer", "repeat", "vocab_size", "labels_pad_id", "segment_pad_id"})

    data_dir: str | Annotated[list[str], Field(min_length=1)] = Field(
        description="A folder or a list of them, relative to the working directory"
    )
    shuffle: bool = Field(True, description="A new order in each epoch")
    shuffle_seed: int | None = Field(None, description="For the order and the masks. The run's seed if unset")
    drop_last: bool | None = Field(
        None, description="Leave out a short last batch. If unset, only training does"
    )
    num_workers: NonNegativeInt = Field(0, description="Loader processes")
    prefetch_factor: PositiveInt | None = Field(
        10, description="Batches that each loader process holds ready"
    )
    persistent_workers: bool = Field(True, description="Keep the loader processes between epochs")

    @property
    def folders(self) -> list[Path]:
        names = [self.data_dir] if isinstance(self.data_dir, str) else self.data_dir
        return [Path(name).expanduser() for name in names]


class EpochSampler(Sampler[tuple[int, int]]):
    """Gives the epoch with each index, because a loader's workers would not hear of `set_epoch`."""

    def __init__(self, size: int, shuffle: bool, seed: int) -> None:
        self._order = MixtureSampler([Pool([range(size)])], None, shuffle, seed)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._order.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self._epoch
        return ((epoch, index) for index in self._order)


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
        config = self.config
        seed = torch.initial_seed() if config.shuffle_seed is None else config.shuffle_seed
        dataset = Examples(*self.open(), seed)
        drop_last = self.section == "train_input" if config.drop_last is None else config.drop_last
        if drop_last and len(dataset) < config.batch_size:
            raise UserError(
                f"{self.section}.batch_size is {config.batch_size}, but there are only {len(dataset)} "
                "examples. Lower it, or set drop_last: false."
            )
        return DataLoader(
            dataset,
            batch_size=config.batch_size,
            sampler=EpochSampler(len(dataset), config.shuffle, seed),
            drop_last=drop_last,
            collate_fn=self.collate,
            num_workers=config.num_workers,
            prefetch_factor=config.prefetch_factor if config.num_workers else None,
            persistent_workers=config.persistent_workers and config.num_workers > 0,
        )

    def read_vocabulary(self) -> Vocabulary:
        vocabulary = read_vocabulary(Path(self.config.vocab_file).expanduser())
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


def section_of(params: Mapping[str, Any]) -> str:
    """The input that the run's mode reads."""
    mode = params.get("runconfig", {}).get("mode") or "train"
    return "eval_input" if mode.startswith("eval") else "train_input"


def batch_like(processor: Any) -> Any:
    """A batch with the shapes of the processor's. One that is not the zoo's needs its data for that."""
    if isinstance(processor, ExampleProcessor):
        return processor.collate([processor.blank_example()] * processor.config.batch_size)
    return next(iter(processor.create_dataloader()))
