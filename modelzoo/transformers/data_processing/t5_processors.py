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
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from csrun.errors import UserError
from modelzoo.common.registry import registry

from .example_processor import Example, ExampleDataset, ExampleProcessor, MakeExample, padded
from .loading import Folders, LoaderConfig, paths
from .reading.span_corruption import corrupt, longest_text
from .reading.t5_index import ExampleIndex, cut_documents, pair_documents
from .reading.vocabulary import TokenLookup, count_trailing_sentinels, read_vocabulary

log = logging.getLogger(__name__)

MAX_SEQUENCE_LENGTH = 1 << 20

Texts = list[list[str]]  # the tokens of an example's one text, or of its source and its target
IdPair = tuple[list[int], list[int]]  # the token ids of a source and of its target


class Seq2SeqInputConfig(LoaderConfig):
    src_data_dir: Folders = Field(description="A folder with a `meta.dat`, or a list of such folders")
    src_vocab_file: str = Field(description="The vocabulary, with one word piece a line")
    src_max_sequence_length: int = Field(ge=2, le=MAX_SEQUENCE_LENGTH, description="Tokens of the encoder")
    tgt_max_sequence_length: int = Field(ge=2, le=MAX_SEQUENCE_LENGTH, description="Tokens of the decoder")
    extra_ids: NonNegativeInt | None = Field(
        None, description="Sentinels, whose ids follow the vocabulary's. If unset, `model.extra_ids`"
    )
    do_lower: bool = Field(False, description="Put the text's word pieces in lower case")

    oov_token: str = Field("<unk>", description="Stands for a word piece that is not in the vocabulary")
    eos_token: str = Field("</s>", description="Ends the encoder's input and the labels")
    sos_token: str | None = Field(
        None, description="Starts the decoder's input. If unset, `<s>` if there is one, else the padding"
    )
    pad_token: str | None = Field(
        None, description="Fills short sequences. If unset, `<pad>` if there is one, else `oov_token`"
    )
    input_pad_id: NonNegativeInt | None = Field(None, description="Pads the inputs in place of `pad_token`")
    labels_pad_id: NonNegativeInt | None = Field(None, description="Pads the labels in place of `pad_token`")
    dynamic_loss_weight: bool | None = Field(
        None,
        description="Give each batch a `loss_weight`: its examples divided by its labels. If unset, true in "
        "training with `mlm_loss_scaling: precomputed_num_masked`",
    )
    shuffle_seed: int | None = Field(
        None,
        description="Seeds the order and the spans. If unset, the run's seed in training and 0 in evaluation",
    )

    def gives_loss_weight(self, default: bool) -> bool:
        return default if self.dynamic_loss_weight is None else self.dynamic_loss_weight


class T5InputConfig(Seq2SeqInputConfig):
    pack_sequences: bool = Field(
        False, description="Join neighbouring documents before cutting them, so that there is less padding"
    )
    num_documents_to_concatenate: PositiveInt = Field(128, description="How many `pack_sequences` joins")


class TransformerInputConfig(Seq2SeqInputConfig):
    no_effect = frozenset({"pack_sequences", "num_documents_to_concatenate"})

    tgt_data_dir: Folders | None = Field(None, description="Where to look first for the target files")
    tgt_vocab_file: str | None = Field(None, description="For the targets. If unset, `src_vocab_file`")


class T5Vocabulary:
    """Maps tokens to ids. `size` includes the `extra_ids` sentinels that follow the file's tokens."""

    def __init__(self, file: str, extra_ids: int, config: Seq2SeqInputConfig) -> None:
        self._vocabulary = vocabulary = read_vocabulary(file)
        self._extra_ids = extra_ids
        self.size = len(vocabulary) + extra_ids
        self.sentinels = extra_ids + count_trailing_sentinels(vocabulary.tokens)
        self.oov, self.eos = vocabulary.special_id(config.oov_token), vocabulary.special_id(config.eos_token)
        self._lookup = TokenLookup(vocabulary, self.oov, config.do_lower)
        pad = self._special_or(config.pad_token, vocabulary.ids.get("<pad>", self.oov))
        self.sos = self._special_or(config.sos_token, vocabulary.ids.get("<s>", pad))
        self.input_pad = pad if config.input_pad_id is None else config.input_pad_id
        self.labels_pad = pad if config.labels_pad_id is None else config.labels_pad_id

    def _special_or(self, token: str | None, default: int) -> int:
        return self._vocabulary.special_id(token) if token else default

    def __call__(self, tokens: Sequence[str]) -> list[int]:
        return self._lookup(tokens)

    def check_fits(self, model_size: int | None, section: str, key: str) -> None:
        if model_size and self.size > model_size:
            raise UserError(
                f"{section}: {self._vocabulary.source} has {len(self._vocabulary)} tokens and extra_ids adds "
                f"{self._extra_ids}, but model.{key} and model.extra_ids add up to only {model_size}. Raise "
                f"model.{key}, or name the vocabulary that the model was made for."
            )
        if model_size and max(self.input_pad, self.labels_pad) >= model_size:
            raise UserError(f"{section}: input_pad_id and labels_pad_id should be below {model_size}.")

    def warn_if_many_unknown(self, tokens: Sequence[str], section: str) -> None:
        """Warn if over a tenth of the tokens are unknown, as with plain text or another tokenizer's."""
        unknown = [token for token, number in zip(tokens, self(tokens), strict=True) if number == self.oov]
        if len(unknown) > len(tokens) / 10:
            log.warning(
                "%s: %d%% of a sample of the word pieces, such as %.40r, are not in %s. prepare_data.py cuts "
                "text into word pieces and writes their vocabulary.",
                *(section, 100 * len(unknown) // len(tokens), unknown[0], self._vocabulary.source),
            )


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
        target_key = "tgt_vocab_size" if target_file else "src_vocab_size"
        decoder.check_fits(self._tgt_vocab_size, section, target_key)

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
        return ExampleIndex(cut_documents(folders, length, documents_per_group), ranges_per_example=1)

    def _pair(self, encoder: T5Vocabulary, decoder: T5Vocabulary, texts: Texts, rng: Generator) -> IdPair:
        return corrupt(encoder(texts[0]), encoder.size - 1, rng)


@registry.register_datasetprocessor("TransformerDynamicDataProcessor")
class TransformerDynamicDataProcessor(_Seq2SeqProcessor):
    """Reads pairs of lines from a source file and a target file, as for translation."""

    config_class = TransformerInputConfig

    def _index(self, folders: list[Path], encoder: T5Vocabulary) -> ExampleIndex:
        config = self.config
        max_lengths = config.src_max_sequence_length - 1, config.tgt_max_sequence_length - 1
        return ExampleIndex(
            pair_documents(folders, paths(config.tgt_data_dir), *max_lengths), ranges_per_example=2
        )

    def _pair(self, encoder: T5Vocabulary, decoder: T5Vocabulary, texts: Texts, rng: Generator) -> IdPair:
        return encoder(texts[0]), decoder(texts[1])
