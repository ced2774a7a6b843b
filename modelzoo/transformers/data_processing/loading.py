"""The base class of all data processors, and the keys that configure their DataLoader."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.validation import validate
from modelzoo.common.config import InputSection

Folders = str | Annotated[list[str], Field(min_length=1)]


class LoaderConfig(InputSection):
    no_effect = frozenset({"shuffle_buffer", "repeat"})  # all the data is shuffled, and training repeats it

    shuffle: bool = Field(default=True, description="Shuffle anew in each epoch")
    shuffle_seed: int | None = Field(
        default=None, description="Seeds the order, and any masks. If unset, the run's seed"
    )
    drop_last: bool | None = Field(
        default=None,
        description="Drop a short last batch. If unset, training drops it and evaluation keeps it",
    )
    num_workers: NonNegativeInt = Field(default=0, description="Processes that load batches")
    prefetch_factor: PositiveInt | None = Field(default=10, description="Batches that a worker loads ahead")
    persistent_workers: bool = Field(default=True, description="Keep the workers from one epoch to the next")

    @property
    def effective_seed(self) -> int:
        return torch.initial_seed() if self.shuffle_seed is None else self.shuffle_seed

    def drops_last(self, section: str) -> bool:
        return section == "train_input" if self.drop_last is None else self.drop_last


class Processor(ABC):
    """The base of the zoo's data processors. No file is read until `create_dataloader`.

    A subclass's keyword arguments after `section` are settings of the model, such as `vocab_size`. The
    model's data.py passes them through `create_processor`.
    """

    config_class: ClassVar[type[LoaderConfig]]

    def __init__(self, params: Mapping[str, Any], section: str) -> None:
        self.config: Any = validate(self.config_class, params, section)
        self.section = section

    @abstractmethod
    def dataset_and_sampler(self) -> tuple[Any, Any]:
        """Return a dataset and its sampler, which is None for an iterable one."""

    @abstractmethod
    def collate(self, examples: Any) -> dict[str, Tensor]: ...

    @abstractmethod
    def blank_batch(self) -> dict[str, Tensor]:
        """Return a batch of the right shapes to compile for, even if the data does not exist yet."""

    def create_dataloader(self) -> DataLoader[Any]:
        config, (dataset, sampler) = self.config, self.dataset_and_sampler()
        drop_last = config.drops_last(self.section)
        if drop_last and sampler is not None and len(sampler) < config.batch_size:
            raise UserError(
                f"{self.section}.batch_size is {config.batch_size}, but there are only {len(sampler)} "
                "examples. Lower it, or set drop_last: false."
            )
        return DataLoader(
            dataset,
            batch_size=config.batch_size,
            sampler=sampler,
            drop_last=drop_last,
            collate_fn=self.collate,
            num_workers=config.num_workers,
            prefetch_factor=config.prefetch_factor if config.num_workers else None,
            persistent_workers=config.persistent_workers and config.num_workers > 0,
        )


def paths(folders: Folders | None) -> list[Path]:
    return [expanded(name) for name in ([folders] if isinstance(folders, str) else folders or [])]


def section_of(params: Mapping[str, Any]) -> str:
    """Return the name of the input section that the run's mode reads."""
    mode = params.get("runconfig", {}).get("mode") or "train"
    return "eval_input" if mode.startswith("eval") else "train_input"
