"""Data processors: `Processor(params["train_input"]).create_dataloader()`."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.transformers.data_processing.hdf5_dataset import HDF5Dataset
from modelzoo.transformers.data_processing.input_config import GptInputConfig, Source, parse_subset
from modelzoo.transformers.data_processing.sampling import MixtureSampler, Pool

log = logging.getLogger(__name__)


class GptHDF5MapDataProcessor:
    """Batches from folders of HDF5 files, checked against the model's `vocab_size` and `positions`."""

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        vocab_size: int | None = None,
        positions: int | None = None,
    ) -> None:
        self._section = section
        self.config = config = validate(GptInputConfig, params, section)
        self.dataset = HDF5Dataset(config.max_sequence_length, vocab_size, positions)
        pools = [self._pool(source) for source in config.sources]
        seed = torch.initial_seed() if config.shuffle_seed is None else config.shuffle_seed
        self.sampler = MixtureSampler(pools, config.num_samples, config.shuffle, seed)

    def create_dataloader(self) -> DataLoader[Any]:
        config, section = self.config, self._section
        if config.max_sequence_length not in (None, length := self.dataset.sequence_length):
            log.warning(
                "The data has sequences of %d tokens; %s.max_sequence_length is ignored.", length, section
            )
        drop_last = config.drop_last
        if drop_last is None:
            drop_last = section == "train_input" and not config.pad_last
        if drop_last and len(self.sampler) < config.batch_size:
            raise UserError(
                f"{section}.batch_size is {config.batch_size}, but there are only {len(self.sampler)} "
                "examples. Lower it, or set drop_last: false."
            )
        return DataLoader(
            self.dataset,
            batch_size=config.batch_size,
            sampler=self.sampler,
            drop_last=drop_last,
            collate_fn=partial(_padded, config.batch_size if config.pad_last else 0),
            num_workers=config.num_workers,
            prefetch_factor=config.prefetch_factor if config.num_workers else None,
            persistent_workers=config.persistent_workers and config.num_workers > 0,
        )

    def _pool(self, source: Source) -> Pool:
        folders = [source.data_dir] if isinstance(source.data_dir, str) else source.data_dir
        examples = self.dataset.add([Path(folder).expanduser() for folder in folders])
        count = len(examples)
        spans = [
            examples[int(a * count) : int(b * count)] for a, b in parse_subset(source.data_subset or "0-1")
        ]
        if not any(spans):
            raise UserError(
                f"{self._section}: data_subset {source.data_subset} takes none of the {count} examples in "
                f"{', '.join(folders)}. Widen it."
            )
        return Pool(spans, source.weight)


class GptHDF5DataProcessor(GptHDF5MapDataProcessor):
    """The name in older params files. Reading by index serves those too, and resumes without rereading."""


def _padded(size: int, batch: Any) -> dict[str, Tensor]:
    """Fill the batch up to `size` with examples of zeros, whose mask leaves them out of the loss."""
    missing = size - len(batch["input_ids"])
    return {name: F.pad(rows, (0, 0, 0, missing)) for name, rows in batch.items()} if missing > 0 else batch
