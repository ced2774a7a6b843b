"""What every data processor shares: the keys that turn examples into batches, and the DataLoader."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.user_input.files import expanded
from modelzoo.common.config import InputSection

Folders = str | Annotated[list[str], Field(min_length=1)]


class LoaderConfig(InputSection):
    no_effect = frozenset({"shuffle_buffer", "repeat"})  # all the data is shuffled, and training repeats it

    shuffle: bool = Field(default=True, description="A new order in each epoch")
    shuffle_seed: int | None = Field(
        default=None, description="Seeds the order, and any masks. Unset, the run's seed"
    )
    drop_last: bool | None = Field(
        default=None, description="Leave out a short last batch. Unset, training does and evaluation does not"
    )
    num_workers: NonNegativeInt = Field(default=0, description="Processes that load batches")
    prefetch_factor: PositiveInt | None = Field(default=10, description="Batches that a worker loads ahead")
    persistent_workers: bool = Field(default=True, description="Keep the workers from one epoch to the next")

    @property
    def order_seed(self) -> int:
        return torch.initial_seed() if self.shuffle_seed is None else self.shuffle_seed

    def drops_last(self, section: str) -> bool:
        return section == "train_input" if self.drop_last is None else self.drop_last


def make_loader(
    config: LoaderConfig, section: str, dataset: Any, sampler: Any, collate: Callable[[Any], Any]
) -> DataLoader[Any]:
    drop_last = config.drops_last(section)
    if drop_last and len(sampler) < config.batch_size:
        raise UserError(
            f"{section}.batch_size is {config.batch_size}, but there are only {len(sampler)} "
            "examples. Lower it, or set drop_last: false."
        )
    return DataLoader(
        dataset,
        batch_size=config.batch_size,
        sampler=sampler,
        drop_last=drop_last,
        collate_fn=collate,
        num_workers=config.num_workers,
        prefetch_factor=config.prefetch_factor if config.num_workers else None,
        persistent_workers=config.persistent_workers and config.num_workers > 0,
    )


def paths(folders: Folders | None) -> list[Path]:
    return [expanded(name) for name in ([folders] if isinstance(folders, str) else folders or [])]


def section_of(params: Mapping[str, Any]) -> str:
    """The input that the run's mode reads."""
    mode = params.get("runconfig", {}).get("mode") or "train"
    return "eval_input" if mode.startswith("eval") else "train_input"
