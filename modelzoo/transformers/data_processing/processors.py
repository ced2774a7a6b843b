"""The data processors for GPT. They read folders of HDF5 files, or draw random tokens."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from csrun.errors import UserError
from modelzoo.common.registry import registry

from .hdf5_layout import FEATURES, VSL_FEATURES
from .input_config import DummyInputConfig, GptInputConfig, MixtureSource, parse_subset
from .loading import Processor, paths
from .reading.hdf5_dataset import HDF5Dataset
from .reading.sampling import ExamplePool, MixtureSampler

log = logging.getLogger(__name__)


class _TokensProcessor(Processor):
    """The base for datasets whose `__getitems__` returns a whole batch of int32 [batch, sequence] tensors."""

    dataset: Any

    def _pools(self) -> Sequence[ExamplePool]:
        return [ExamplePool([range(len(self.dataset))])]

    @cached_property
    def sampler(self) -> MixtureSampler:
        config = self.config
        return MixtureSampler(self._pools(), config.num_samples, config.shuffle, config.effective_seed)

    def dataset_and_sampler(self) -> tuple[Any, MixtureSampler]:
        return self.dataset, self.sampler

    def collate(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """With `pad_last`, fill a short batch with zeros. Their mask is 0, so the loss ignores them."""
        if self.config.pad_last and (missing := self.config.batch_size - len(batch["input_ids"])):
            return {name: F.pad(rows, (0, 0, 0, missing)) for name, rows in batch.items()}
        return batch


@registry.register_datasetprocessor("GptHDF5MapDataProcessor")
class GptHDF5MapDataProcessor(_TokensProcessor):
    """Reads folders of HDF5 files, and checks them against the model's `vocab_size` and `positions`.

    `positions` is the model's longest sequence. `reads_spans` says that the model supports `use_vsl`.
    `default_length` is the sequence length to compile for when there is no data.
    """

    config_class = GptInputConfig

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        vocab_size: int | None = None,
        positions: int | None = None,
        default_length: int = 128,
        reads_spans: bool = False,
    ) -> None:
        super().__init__(params, section)
        if self.config.use_vsl and not reads_spans:
            raise UserError(f"{section}.use_vsl is not implemented by this model. Remove it.")
        self._features = VSL_FEATURES if self.config.use_vsl else FEATURES
        self._vocab_size, self._positions, self._default_length = vocab_size, positions, default_length

    @cached_property
    def dataset(self) -> HDF5Dataset:
        return self._dataset_and_pools[0]

    def _pools(self) -> list[ExamplePool]:
        return self._dataset_and_pools[1]

    @cached_property
    def _dataset_and_pools(self) -> tuple[HDF5Dataset, list[ExamplePool]]:
        config = self.config
        dataset = HDF5Dataset(config.max_sequence_length, self._vocab_size, self._positions, self._features)
        return dataset, [_pool(dataset, source, self.section) for source in config.sources]

    def dataset_and_sampler(self) -> tuple[HDF5Dataset, MixtureSampler]:
        length = self.dataset.sequence_length
        if self.config.max_sequence_length not in (None, length):
            log.warning(
                "The data has sequences of %d tokens; %s.max_sequence_length is ignored.",
                length,
                self.section,
            )
        return super().dataset_and_sampler()

    def blank_batch(self) -> dict[str, Tensor]:
        length = self.config.max_sequence_length or self._default_length
        with suppress(UserError):  # if the data exists, compile for its real length
            length = self.dataset.sequence_length
        shape = self.config.batch_size, length
        return {name: torch.ones(shape, dtype=torch.int32) for name in self._features}


@registry.register_datasetprocessor("GptHDF5DataProcessor")
class GptHDF5DataProcessor(GptHDF5MapDataProcessor):
    """The same processor, under the name that older params files use."""


@dataclass(frozen=True)
class RandomTokens(Dataset[dict[str, Tensor]]):
    """A dataset of random tokens. Each example depends only on the seed and its index."""

    size: int
    sequence_length: int
    vocab_size: int
    seed: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.__getitems__([range(self.size)[index]]).items()}

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        generators = (np.random.default_rng([self.seed, index]) for index in indices)
        tokens = np.stack(
            [g.integers(self.vocab_size, size=self.sequence_length + 1, dtype=np.int32) for g in generators]
        )
        ids, labels = torch.from_numpy(tokens[:, :-1].copy()), torch.from_numpy(tokens[:, 1:].copy())
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


@registry.register_datasetprocessor("DummyDataProcessor")
class DummyDataProcessor(_TokensProcessor):
    """Draws random tokens. `vocab_size` and `default_length` are used if the section does not set them."""

    config_class = DummyInputConfig

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        vocab_size: int | None = None,
        default_length: int = 128,
    ) -> None:
        super().__init__(params, section)
        config = self.config
        tokens = config.vocab_size or vocab_size
        if not tokens:
            raise UserError(f"{section}.vocab_size is missing.")
        if vocab_size and tokens > vocab_size:
            raise UserError(f"{section}.vocab_size is {tokens}, but model.vocab_size is only {vocab_size}.")
        length = config.max_sequence_length or default_length
        self.dataset = RandomTokens(config.num_samples, length, tokens, config.seed)

    def blank_batch(self) -> dict[str, Tensor]:
        return next(iter(self.create_dataloader()))


@registry.register_datasetprocessor("DummyIterableDataProcessor")
class DummyIterableDataProcessor(DummyDataProcessor):
    """The same processor, under another name that the Model Zoo's params files use."""


def _pool(dataset: HDF5Dataset, source: MixtureSource, section: str) -> ExamplePool:
    folders = paths(source.data_dir)
    examples = dataset.add(folders)
    count = len(examples)
    spans = [examples[int(a * count) : int(b * count)] for a, b in parse_subset(source.data_subset or "0-1")]
    if not any(spans):
        raise UserError(
            f"{section}: data_subset {source.data_subset} takes none of the {count} examples in "
            f"{', '.join(map(str, folders))}. Widen it."
        )
    return ExamplePool(spans, source.weight)
