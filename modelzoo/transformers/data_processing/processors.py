"""Data processors: `Processor(params["train_input"]).create_dataloader()`."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.common.registry import registry
from modelzoo.transformers.data_processing.hdf5_layout import FEATURES, VSL_FEATURES
from modelzoo.transformers.data_processing.input_config import (
    DummyInputConfig,
    GptInputConfig,
    Source,
    TokensConfig,
    parse_subset,
)
from modelzoo.transformers.data_processing.loading import make_loader, paths
from modelzoo.transformers.data_processing.reading.hdf5_dataset import HDF5Dataset
from modelzoo.transformers.data_processing.reading.random_tokens import RandomTokens
from modelzoo.transformers.data_processing.reading.sampling import MixtureSampler, Pool

log = logging.getLogger(__name__)


class _Processor:
    """Batches from a dataset whose `__getitems__` gives a dict of int32 [batch, sequence] tensors."""

    def __init__(
        self, config: TokensConfig, section: str, dataset: Any, pools: Sequence[Pool], size: int | None
    ) -> None:
        self.config, self._section, self.dataset = config, section, dataset
        self.sampler = MixtureSampler(pools, size, config.shuffle, config.order_seed)

    def create_dataloader(self) -> DataLoader[Any]:
        collate = partial(_padded, self.config.batch_size if self.config.pad_last else 0)
        return make_loader(self.config, self._section, self.dataset, self.sampler, collate)


@registry.register_datasetprocessor("GptHDF5MapDataProcessor")
class GptHDF5MapDataProcessor(_Processor):
    """Batches from folders of HDF5 files, checked against the model's `vocab_size` and `positions`.

    `use_vsl` is refused unless the model says that it `reads_spans`.
    """

    config_class = GptInputConfig
    config: GptInputConfig

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        vocab_size: int | None = None,
        positions: int | None = None,
        reads_spans: bool = False,
    ) -> None:
        config = validate(self.config_class, params, section)
        if config.use_vsl and not reads_spans:
            raise UserError(f"{section}.use_vsl is not implemented by this model. Remove it.")
        features = VSL_FEATURES if config.use_vsl else FEATURES
        dataset = HDF5Dataset(config.max_sequence_length, vocab_size, positions, features)
        pools = [_pool(dataset, source, section) for source in config.sources]
        super().__init__(config, section, dataset, pools, config.num_samples)

    def create_dataloader(self) -> DataLoader[Any]:
        if self.config.max_sequence_length not in (None, length := self.dataset.sequence_length):
            log.warning(
                "The data has sequences of %d tokens; %s.max_sequence_length is ignored.",
                length,
                self._section,
            )
        return super().create_dataloader()


@registry.register_datasetprocessor("GptHDF5DataProcessor")
class GptHDF5DataProcessor(GptHDF5MapDataProcessor):
    """The name in older params files. Reading by index serves those too, and resumes without rereading."""


@registry.register_datasetprocessor("DummyDataProcessor")
class DummyDataProcessor(_Processor):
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
        config = validate(self.config_class, params, section)
        tokens = config.vocab_size or vocab_size
        if not tokens:
            raise UserError(f"{section}.vocab_size is missing.")
        if vocab_size and tokens > vocab_size:
            raise UserError(f"{section}.vocab_size is {tokens}, but model.vocab_size is only {vocab_size}.")
        dataset = RandomTokens(
            config.num_samples, config.max_sequence_length or default_length, tokens, config.seed
        )
        super().__init__(config, section, dataset, [Pool([range(len(dataset))])], None)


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


def _padded(size: int, batch: Any) -> dict[str, Tensor]:
    """Fill the batch up to `size` with examples of zeros, whose mask leaves them out of the loss."""
    missing = size - len(batch["input_ids"])
    return {name: F.pad(rows, (0, 0, 0, missing)) for name, rows in batch.items()} if missing > 0 else batch
