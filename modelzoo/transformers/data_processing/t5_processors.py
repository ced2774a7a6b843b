"""The data processors for T5. They read tokenized text files that meta.dat lists."""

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
    ExampleDataset,
    ExampleProcessor,
    MakeExample,
    padded,
)
from modelzoo.transformers.data_processing.loading import paths
from modelzoo.transformers.data_processing.reading.span_corruption import corrupt, longest_text
from modelzoo.transformers.data_processing.reading.t5_index import ExampleIndex, cut_documents, pair_documents
from modelzoo.transformers.data_processing.reading.t5_vocabulary import T5Vocabulary
from modelzoo.transformers.data_processing.t5_input_config import T5InputConfig, TransformerInputConfig

log = logging.getLogger(__name__)

Texts = list[list[str]]  # the tokens of an example's one text, or of its source and its target
IdPair = tuple[list[int], list[int]]  # the token ids of a source and of its target


class _Seq2SeqProcessor(ExampleProcessor, Dataset[IdPair]):
    """The base of T5's processors. Indexing one gives a source and a target without padding.

    `src_vocab_size` and `tgt_vocab_size` are the model's, and include its `extra_ids`.
    """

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
        self._adds_loss_weight = self.config.gives_loss_weight(wants_loss_weight)

    @abstractmethod
    def _index(self, folders: list[Path], encoder: T5Vocabulary) -> ExampleIndex: ...

    @abstractmethod
    def _pair(self, encoder: T5Vocabulary, decoder: T5Vocabulary, texts: Texts, rng: Generator) -> IdPair: ...

    @property
    def seed(self) -> int:
        """Evaluation defaults to seed 0, so that it masks the same spans in every run."""
        return super().seed if self.section == "train_input" else self.config.shuffle_seed or 0

    @cached_property
    def _examples(self) -> ExampleDataset:
        return self.dataset_and_sampler()[0]

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, key: int | tuple[int, int]) -> IdPair:
        example = self._examples[key]
        source = example["input_ids"][example["attention_mask"] == 1]
        target = example["labels"][example["decoder_attention_mask"] == 1]
        return source[:-1].tolist(), target[:-1].tolist()  # without the end tokens

    def open(self) -> tuple[ExampleIndex, MakeExample]:
        config, section = self.config, self.section
        target_file = getattr(config, "tgt_vocab_file", None)
        encoder = T5Vocabulary(config.src_vocab_file, self._extra_ids, config)
        decoder = T5Vocabulary(target_file, self._extra_ids, config) if target_file else encoder
        encoder.check_fits(self._src_vocab_size, section, "src_vocab_size")
        decoder.check_fits(
            self._tgt_vocab_size, section, "tgt_vocab_size" if target_file else "src_vocab_size"
        )

        folders = paths(config.src_data_dir)
        examples = self._index(folders, encoder)
        if not examples:
            raise UserError(f"{section}: the files in {', '.join(map(str, folders))} give no example.")
        sampled = range(0, len(examples), len(examples) // 16 + 1)
        encoder.warn_if_many_unknown([token for index in sampled for token in examples[index][0]], section)
        return examples, partial(self._example, encoder, decoder)

    def blank_example(self) -> Example:
        source = np.ones(self.config.src_max_sequence_length, np.int32)
        target = np.ones(self.config.tgt_max_sequence_length, np.int32)
        example = dict.fromkeys(["input_ids", "attention_mask"], source)
        return example | dict.fromkeys(["decoder_input_ids", "decoder_attention_mask", "labels"], target)

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        batch = super().collate(examples)
        if self._adds_loss_weight:
            weight = len(examples) / int(batch["decoder_attention_mask"].sum())
            batch["loss_weight"] = torch.full((len(examples), 1), weight)
        return batch

    def _example(self, encoder: T5Vocabulary, decoder: T5Vocabulary, texts: Texts, rng: Generator) -> Example:
        source, target = self._pair(encoder, decoder, texts, rng)
        source_length = self.config.src_max_sequence_length
        target_length = self.config.tgt_max_sequence_length
        return {
            "input_ids": padded([*source, encoder.eos], source_length, encoder.input_pad),
            "attention_mask": padded([1] * (len(source) + 1), source_length),
            "decoder_input_ids": padded([decoder.sos, *target], target_length, decoder.input_pad),
            "decoder_attention_mask": padded([1] * (len(target) + 1), target_length),
            "labels": padded([*target, decoder.eos], target_length, decoder.labels_pad),
        }


@registry.register_datasetprocessor("T5DynamicDataProcessor")
class T5DynamicDataProcessor(_Seq2SeqProcessor):
    """Cuts documents to the encoder's length, and masks other random spans in each epoch."""

    config_class = T5InputConfig

    def _index(self, folders: list[Path], encoder: T5Vocabulary) -> ExampleIndex:
        config, section = self.config, self.section
        max_source, max_target = config.src_max_sequence_length - 1, config.tgt_max_sequence_length - 1
        length = longest_text(max_source, max_target, encoder.sentinels)
        if not length:
            raise UserError(
                f"{section}: hiding spans needs extra_ids of at least 1 (T5 has 100), here or in model, and "
                "a tgt_max_sequence_length of at least 3."
            )
        longest = longest_text(max_source, max_source, max_source)  # if only the source were limited
        if length < longest:
            lacks_sentinels = longest_text(max_source, max_target, max_source) > length
            log.warning(
                "%s: an example has %d word pieces, where src_max_sequence_length would allow %d. Raise %s.",
                *(section, length, longest, "extra_ids" if lacks_sentinels else "tgt_max_sequence_length"),
            )
        documents_per_group = config.num_documents_to_concatenate if config.pack_sequences else 1
        return ExampleIndex(cut_documents(folders, length, documents_per_group), width=1)

    def _pair(self, encoder: T5Vocabulary, decoder: T5Vocabulary, texts: Texts, rng: Generator) -> IdPair:
        return corrupt(encoder(texts[0]), encoder.size - 1, rng)


@registry.register_datasetprocessor("TransformerDynamicDataProcessor")
class TransformerDynamicDataProcessor(_Seq2SeqProcessor):
    """Reads pairs of lines from a source file and a target file, as for translation."""

    config_class = TransformerInputConfig

    def _index(self, folders: list[Path], encoder: T5Vocabulary) -> ExampleIndex:
        config = self.config
        max_lengths = config.src_max_sequence_length - 1, config.tgt_max_sequence_length - 1
        return ExampleIndex(pair_documents(folders, paths(config.tgt_data_dir), *max_lengths), width=2)

    def _pair(self, encoder: T5Vocabulary, decoder: T5Vocabulary, texts: Texts, rng: Generator) -> IdPair:
        return encoder(texts[0]), decoder(texts[1])
