"""Batches for an encoder and a decoder: `Processor(params["train_input"]).create_dataloader()`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from csrun.errors import UserError
from csrun.state.batches import derive_seed
from csrun.user_input.validation import validate
from modelzoo.common.registry import registry
from modelzoo.transformers.data_processing.example_processor import padded
from modelzoo.transformers.data_processing.loading import make_loader, paths
from modelzoo.transformers.data_processing.reading.description import check_version
from modelzoo.transformers.data_processing.reading.passages import PassageIndex, cut_documents, pair_documents
from modelzoo.transformers.data_processing.reading.piece_ids import PieceIds
from modelzoo.transformers.data_processing.reading.sampling import EpochSampler
from modelzoo.transformers.data_processing.reading.span_corruption import corrupt, longest_text
from modelzoo.transformers.data_processing.t5_input_config import (
    PiecesInputConfig,
    T5InputConfig,
    TransformerInputConfig,
)

log = logging.getLogger(__name__)

Example = tuple[list[int], list[int]]  # the ids of a source and of its target


class _PiecesProcessor(Dataset[Example], ABC):
    """The keywords after `section` are the model's. Its vocabulary sizes include its `extra_ids`."""

    config_class: ClassVar[type[PiecesInputConfig]]

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        src_vocab_size: int | None = None,
        tgt_vocab_size: int | None = None,
        extra_ids: int = 0,
        wants_loss_weight: bool = False,
    ) -> None:
        self._section = section
        self.config: Any = validate(self.config_class, params, section)
        config = self.config
        self._weighs = config.gives_loss_weight(wants_loss_weight)
        # Unseeded evaluations hide the same spans in every run, so that any two compare.
        self._seed: int = config.order_seed if section == "train_input" else config.shuffle_seed or 0
        extra_ids = extra_ids if config.extra_ids is None else config.extra_ids
        target_file = getattr(config, "tgt_vocab_file", None)
        self._source = PieceIds(config.src_vocab_file, extra_ids, config)
        self._target = PieceIds(target_file, extra_ids, config) if target_file else self._source
        self._source.check_fits(src_vocab_size, section, "src_vocab_size")
        self._target.check_fits(
            tgt_vocab_size, section, "tgt_vocab_size" if target_file else "src_vocab_size"
        )

        folders = paths(config.src_data_dir)
        for folder in folders:
            check_version(folder)
        self._passages = self._index(folders)
        if not self._passages:
            raise UserError(f"{section}: the files in {', '.join(map(str, folders))} give no example.")
        spread = range(0, len(self), len(self) // 16 + 1)
        self._source.warn_if_foreign(
            [piece for index in spread for piece in self._passages[index][0]], section
        )

    @abstractmethod
    def _index(self, folders: list[Path]) -> PassageIndex: ...

    @abstractmethod
    def _example(self, epoch: int, index: int) -> Example: ...

    def __len__(self) -> int:
        return len(self._passages)

    def __getitem__(self, key: int | tuple[int, int]) -> Example:
        """`key` is an index, or an epoch and an index."""
        return self._example(*key) if isinstance(key, tuple) else self._example(0, key)

    def create_dataloader(self) -> DataLoader[Any]:
        sampler = EpochSampler(len(self), self.config.shuffle, self._seed)
        return make_loader(self.config, self._section, self, sampler, self._batch)

    def _batch(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        encoder, decoder = self._source, self._target
        sources = [[*source, encoder.eos] for source, _ in examples]
        labels = [[*target, decoder.eos] for _, target in examples]
        shifted = [[decoder.sos, *target] for _, target in examples]
        source_length, target_length = (
            self.config.src_max_sequence_length,
            self.config.tgt_max_sequence_length,
        )
        batch = {
            "input_ids": _padded(sources, source_length, encoder.input_pad),
            "attention_mask": _padded([[1] * len(row) for row in sources], source_length, 0),
            "decoder_input_ids": _padded(shifted, target_length, decoder.input_pad),
            "decoder_attention_mask": _padded([[1] * len(row) for row in labels], target_length, 0),
            "labels": _padded(labels, target_length, decoder.labels_pad),
        }
        if self._weighs:
            batch["loss_weight"] = torch.full((len(labels), 1), len(labels) / sum(map(len, labels)))
        return batch


@registry.register_datasetprocessor("T5DynamicDataProcessor")
class T5DynamicDataProcessor(_PiecesProcessor):
    """Documents cut into passages, with spans hidden as the seed, the epoch and the passage decide."""

    config_class = T5InputConfig

    def _index(self, folders: list[Path]) -> PassageIndex:
        config, section, sentinels = self.config, self._section, self._source.sentinels
        source_room, target_room = config.src_max_sequence_length - 1, config.tgt_max_sequence_length - 1
        length = longest_text(source_room, target_room, sentinels)
        if not length:
            raise UserError(
                f"{section}: hiding spans needs extra_ids of at least 1 (T5 has 100), here or in model, and "
                "a tgt_max_sequence_length of at least 3."
            )
        if length < (full := longest_text(source_room, source_room, source_room)):
            short = "extra_ids" if longest_text(source_room, target_room, source_room) > length else None
            log.warning(
                "%s: an example has %d word pieces, where src_max_sequence_length would allow %d. Raise %s.",
                *(section, length, full, short or "tgt_max_sequence_length"),
            )
        joined = config.num_documents_to_concatenate if config.pack_sequences else 1
        return PassageIndex(cut_documents(folders, length, joined), width=1)

    def _example(self, epoch: int, index: int) -> Example:
        (pieces,) = self._passages[index]
        generator = np.random.default_rng([derive_seed(self._seed), epoch, index % len(self)])
        return corrupt(self._source(pieces), self._source.size - 1, generator)


@registry.register_datasetprocessor("TransformerDynamicDataProcessor")
class TransformerDynamicDataProcessor(_PiecesProcessor):
    """Pairs of lines from a source file and a target file, as for translation."""

    config_class = TransformerInputConfig

    def _index(self, folders: list[Path]) -> PassageIndex:
        config = self.config
        rooms = config.src_max_sequence_length - 1, config.tgt_max_sequence_length - 1
        return PassageIndex(pair_documents(folders, paths(config.tgt_data_dir), *rooms), width=2)

    def _example(self, epoch: int, index: int) -> Example:
        source, target = self._passages[index]
        return self._source(source), self._target(target)


def _padded(rows: Sequence[Sequence[int]], length: int, pad_id: int) -> Tensor:
    return torch.from_numpy(np.stack([padded(row, length, pad_id) for row in rows]))
