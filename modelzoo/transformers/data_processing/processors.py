"""GPT's data: folders of HDF5 files, or random tokens."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from csrun.errors import UserError
from modelzoo.common.registry import registry
from modelzoo.transformers.data_processing.hdf5_layout import FEATURES, VSL_FEATURES
from modelzoo.transformers.data_processing.input_config import (
    DummyInputConfig,
    GptInputConfig,
    Source,
    parse_subset,
)
from modelzoo.transformers.data_processing.loading import Processor, paths
from modelzoo.transformers.data_processing.reading.hdf5_dataset import HDF5Dataset
from modelzoo.transformers.data_processing.reading.random_tokens import RandomTokens
from modelzoo.transformers.data_processing.reading.sampling import MixtureSampler, Pool

log = logging.getLogger(__name__)


class _TokensProcessor(Processor):
    """Batches from a dataset whose `__getitems__` gives a dict of int32 [batch, sequence] tensors."""

    dataset: Any

    @abstractmethod
    def _pools(self) -> Sequence[Pool]: ...

    @cached_property
    def sampler(self) -> MixtureSampler:
        config = self.config
        return MixtureSampler(self._pools(), config.num_samples, config.shuffle, config.order_seed)

    def dataset_and_sampler(self) -> tuple[Any, MixtureSampler]:
        return self.dataset, self.sampler

    def collate(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """`pad_last` adds examples of zeros, whose mask leaves them out of the loss."""
        if self.config.pad_last and (missing := self.config.batch_size - len(batch["input_ids"])):
            return {name: F.pad(rows, (0, 0, 0, missing)) for name, rows in batch.items()}
        return batch


@registry.register_datasetprocessor("GptHDF5MapDataProcessor")
class GptHDF5MapDataProcessor(_TokensProcessor):
    """Batches from folders of HDF5 files, checked against the model's `vocab_size` and `positions`.

    `use_vsl` is refused unless the model says that it `reads_spans`. `default_length` is for a blank batch.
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
        return self._pooled[0]

    def _pools(self) -> list[Pool]:
        return self._pooled[1]

    @cached_property
    def _pooled(self) -> tuple[HDF5Dataset, list[Pool]]:
        dataset = HDF5Dataset(
            self.config.max_sequence_length, self._vocab_size, self._positions, self._features
        )
        return dataset, [_pool(dataset, source, self.section) for source in self.config.sources]

    def dataset_and_sampler(self) -> tuple[HDF5Dataset, MixtureSampler]:
        if self.config.max_sequence_length not in (None, length := self.dataset.sequence_length):
            log.warning(
                "The data has sequences of %d tokens; %s.max_sequence_length is ignored.",
                length,
                self.section,
            )
        return super().dataset_and_sampler()

    def blank_batch(self) -> dict[str, Tensor]:
        length = self.config.max_sequence_length or self._default_length
        with suppress(UserError):  # where the data is at hand, compile for the length that a run will see
            length = self.dataset.sequence_length
        return {
            name: torch.ones(self.config.batch_size, length, dtype=torch.int32) for name in self._features
        }


@registry.register_datasetprocessor("GptHDF5DataProcessor")
class GptHDF5DataProcessor(GptHDF5MapDataProcessor):
    """The name in older params files. Reading by index serves those too, and resumes without rereading."""


@registry.register_datasetprocessor("DummyDataProcessor")
class DummyDataProcessor(_TokensProcessor):
    """Batches of random tokens. `vocab_size` and `default_length` serve where the section has none."""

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
        self.dataset = RandomTokens(
            config.num_samples, config.max_sequence_length or default_length, tokens, config.seed
        )

    def _pools(self) -> list[Pool]:
        return [Pool([range(len(self.dataset))])]

    def blank_batch(self) -> dict[str, Tensor]:
        return next(iter(self.create_dataloader()))


@registry.register_datasetprocessor("DummyIterableDataProcessor")
class DummyIterableDataProcessor(DummyDataProcessor):
    """Another name in real params files."""


def _pool(dataset: HDF5Dataset, source: Source, section: str) -> Pool:
    folders = paths(source.data_dir)
    examples = dataset.add(folders)
    count = len(examples)
    spans = [examples[int(a * count) : int(b * count)] for a, b in parse_subset(source.data_subset or "0-1")]
    if not any(spans):
        raise UserError(
            f"{section}: data_subset {source.data_subset} takes none of the {count} examples in "
            f"{', '.join(map(str, folders))}. Widen it."
        )
    return Pool(spans, source.weight)
