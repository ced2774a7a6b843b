"""T5's data: text files of word pieces, listed in meta.dat, for an encoder and a decoder."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from csrun.errors import UserError
from modelzoo.common.registry import registry
from modelzoo.transformers.data_processing.example_processor import (
    Example,
    ExampleProcessor,
    Examples,
    MakeExample,
    padded,
)
from modelzoo.transformers.data_processing.loading import paths
from modelzoo.transformers.data_processing.reading.passages import PassageIndex, cut_documents, pair_documents
from modelzoo.transformers.data_processing.reading.piece_ids import PieceIds
from modelzoo.transformers.data_processing.reading.span_corruption import corrupt, longest_text
from modelzoo.transformers.data_processing.t5_input_config import T5InputConfig, TransformerInputConfig

log = logging.getLogger(__name__)

Pieces = list[list[str]]  # of each of an example's passages
Pair = tuple[list[int], list[int]]  # the ids of a source and of its target


class _PiecesProcessor(ExampleProcessor, Dataset[Pair]):
    """Also a dataset of pairs without padding. The model's vocabulary sizes include its `extra_ids`."""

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
        super().__init__(params, section)
        self._src_vocab_size, self._tgt_vocab_size = src_vocab_size, tgt_vocab_size
        self._extra_ids = extra_ids if self.config.extra_ids is None else self.config.extra_ids
        self._weighs = self.config.gives_loss_weight(wants_loss_weight)

    @abstractmethod
    def _index(self, folders: list[Path], encoder: PieceIds) -> PassageIndex: ...

    @abstractmethod
    def _pair(self, encoder: PieceIds, decoder: PieceIds, pieces: Pieces, random: Generator) -> Pair: ...

    @property
    def seed(self) -> int:
        """Unseeded evaluations hide the same spans in every run, so that any two compare."""
        return super().seed if self.section == "train_input" else self.config.shuffle_seed or 0

    @cached_property
    def _examples(self) -> Examples:
        return self.dataset_and_sampler()[0]

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, key: int | tuple[int, int]) -> Pair:
        example = self._examples[key]
        source = example["input_ids"][example["attention_mask"] == 1]
        target = example["labels"][example["decoder_attention_mask"] == 1]
        return source[:-1].tolist(), target[:-1].tolist()  # less the end tokens

    def open(self) -> tuple[PassageIndex, MakeExample]:
        config, section = self.config, self.section
        target_file = getattr(config, "tgt_vocab_file", None)
        encoder = PieceIds(config.src_vocab_file, self._extra_ids, config)
        decoder = PieceIds(target_file, self._extra_ids, config) if target_file else encoder
        encoder.check_fits(self._src_vocab_size, section, "src_vocab_size")
        decoder.check_fits(
            self._tgt_vocab_size, section, "tgt_vocab_size" if target_file else "src_vocab_size"
        )

        folders = paths(config.src_data_dir)
        if not (passages := self._index(folders, encoder)):
            raise UserError(f"{section}: the files in {', '.join(map(str, folders))} give no example.")
        spread = range(0, len(passages), len(passages) // 16 + 1)
        encoder.warn_if_foreign([piece for index in spread for piece in passages[index][0]], section)
        return passages, partial(self._example, encoder, decoder)

    def blank_example(self) -> Example:
        source = np.ones(self.config.src_max_sequence_length, np.int32)
        target = np.ones(self.config.tgt_max_sequence_length, np.int32)
        example = dict.fromkeys(["input_ids", "attention_mask"], source)
        return example | dict.fromkeys(["decoder_input_ids", "decoder_attention_mask", "labels"], target)

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        batch = super().collate(examples)
        if self._weighs:
            weight = len(examples) / int(batch["decoder_attention_mask"].sum())
            batch["loss_weight"] = torch.full((len(examples), 1), weight)
        return batch

    def _example(self, encoder: PieceIds, decoder: PieceIds, pieces: Pieces, random: Generator) -> Example:
        source, target = self._pair(encoder, decoder, pieces, random)
        source_length, target_length = (
            self.config.src_max_sequence_length,
            self.config.tgt_max_sequence_length,
        )
        return {
            "input_ids": padded([*source, encoder.eos], source_length, encoder.input_pad),
            "attention_mask": padded([1] * (len(source) + 1), source_length),
            "decoder_input_ids": padded([decoder.sos, *target], target_length, decoder.input_pad),
            "decoder_attention_mask": padded([1] * (len(target) + 1), target_length),
            "labels": padded([*target, decoder.eos], target_length, decoder.labels_pad),
        }


@registry.register_datasetprocessor("T5DynamicDataProcessor")
class T5DynamicDataProcessor(_PiecesProcessor):
    """Documents cut into passages, with spans hidden as the seed, the epoch and the passage decide."""

    config_class = T5InputConfig

    def _index(self, folders: list[Path], encoder: PieceIds) -> PassageIndex:
        config, section = self.config, self.section
        source_room, target_room = config.src_max_sequence_length - 1, config.tgt_max_sequence_length - 1
        length = longest_text(source_room, target_room, encoder.sentinels)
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

    def _pair(self, encoder: PieceIds, decoder: PieceIds, pieces: Pieces, random: Generator) -> Pair:
        return corrupt(encoder(pieces[0]), encoder.size - 1, random)


@registry.register_datasetprocessor("TransformerDynamicDataProcessor")
class TransformerDynamicDataProcessor(_PiecesProcessor):
    """Pairs of lines from a source file and a target file, as for translation."""

    config_class = TransformerInputConfig

    def _index(self, folders: list[Path], encoder: PieceIds) -> PassageIndex:
        config = self.config
        rooms = config.src_max_sequence_length - 1, config.tgt_max_sequence_length - 1
        return PassageIndex(pair_documents(folders, paths(config.tgt_data_dir), *rooms), width=2)

    def _pair(self, encoder: PieceIds, decoder: PieceIds, pieces: Pieces, random: Generator) -> Pair:
        return encoder(pieces[0]), decoder(pieces[1])
