"""The data processors for BERT's pre-training. They read folders of CSV files that meta.dat lists."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt
from torch import Tensor

from csrun.errors import UserError
from modelzoo.common.registry import registry

from .example_processor import Example, ExampleInputConfig, ExampleProcessor, Length, MakeExample, padded
from .reading.masking import UNKNOWN, Masker
from .reading.meta_file import index_rows, read_meta
from .reading.tables import EMPTY_ROW, Table, TableHeader, TableRow
from .reading.text_lines import read_lines
from .reading.vocabulary import TokenLookup, read_vocabulary

log = logging.getLogger(__name__)

MASKED_COLUMNS = ("input_ids", "attention_mask", "labels", "masked_lm_positions", "masked_lm_weights")
_COLUMNS_HINT = (
    " BertCSVDynamicMaskDataProcessor reads tokens, and BertCSVDataProcessor reads input_ids. Data without "
    "pairs of segments needs disable_nsp: true in the model section."
)


def masked_columns(has_nsp: bool) -> tuple[str, ...]:
    """The columns that BertCSVDataProcessor reads. NSP is next-sentence prediction."""
    return (*MASKED_COLUMNS, "token_type_ids", "next_sentence_label") if has_nsp else MASKED_COLUMNS


def token_columns(has_nsp: bool) -> tuple[str, ...]:
    """The columns that BertCSVDynamicMaskDataProcessor reads."""
    return ("tokens", "segment_ids", "is_random_next") if has_nsp else ("tokens",)


class PretrainingInputConfig(ExampleInputConfig):
    no_effect = frozenset({"document_separator_token"})

    dynamic_mlm_scale: bool = Field(
        False, description="Average the loss over a batch's masked tokens, in place of `mlm_loss_weight`"
    )
    disable_nsp: bool = Field(False, description="Overridden by `model.disable_nsp` in a run")
    attn_mask_pad_id: Literal[0] = Field(0, description="The attention mask's value for padding")


class BertCSVConfig(PretrainingInputConfig):
    no_effect = frozenset(  # the files are already masked
        {"vocab_file", "do_lower", "masked_lm_prob", "mask_whole_word", "whole_word_masking", "input_pad_id"}
    )

    max_sequence_length: Length | None = Field(None, description="For compiling without data")
    max_predictions_per_seq: PositiveInt | None = Field(None, description="For compiling without data")


class BertCSVDynamicMaskConfig(PretrainingInputConfig):
    vocab_file: str = Field(description="One token a line")
    do_lower: bool = Field(False, description="Look the tokens up in lower case")
    max_sequence_length: Length = Field(description="Examples are padded to this length")
    max_predictions_per_seq: PositiveInt = Field(
        le=1 << 20, description="The most masked tokens in an example"
    )
    masked_lm_prob: float = Field(0.15, gt=0, le=1, description="The fraction of the tokens to mask")
    mask_whole_word: bool = Field(
        False,
        validation_alias=AliasChoices("mask_whole_word", "whole_word_masking"),
        description="Mask all the pieces of a word together",
    )
    gather_mlm_labels: bool = Field(
        True, description="Score the masked positions only. false gives the same loss more slowly"
    )
    oov_token: str | None = Field(None, description="For unknown tokens. `[UNK]` or `<unk>` if unset")
    mask_token: str | None = Field(None, description="`[MASK]` or `<mask>` if unset")
    exclude_from_masking: list[str] | None = Field(
        None, description="If unset, `[CLS]`, `[SEP]`, `[PAD]`, `[MASK]` and RoBERTa's names for them"
    )
    input_pad_id: NonNegativeInt | None = Field(None, description="The model's `pad_token_id` if unset")


class PretrainingProcessor(ExampleProcessor):
    """The base of BERT's processors. `positions` is the model's longest sequence."""

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        vocab_size: int | None = None,
        positions: int | None = None,
        pad_token_id: int = 0,
        disable_nsp: bool | None = None,
    ) -> None:
        super().__init__(params, section)
        self.vocab_size, self.positions, self.pad_id = vocab_size, positions, pad_token_id
        self.has_nsp = not (self.config.disable_nsp if disable_nsp is None else disable_nsp)

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        batch = super().collate(examples)
        if self.config.dynamic_mlm_scale:
            # Every row carries the whole batch's scale, so that micro-batches give the same loss.
            scale = len(examples) / batch["masked_lm_mask"].sum().clamp(min=1)
            batch["mlm_loss_scale"] = scale.repeat(len(examples), 1)
        return batch

    def _table(self, columns: Sequence[str]) -> Table:
        return Table(index_rows(self.config.folders, header=True, blank=EMPTY_ROW), columns, _COLUMNS_HINT)

    def _blank(self, length: int, predictions: int | None) -> Example:
        sizes = {"input_ids": length, "attention_mask": length}
        sizes |= dict.fromkeys(["labels", "masked_lm_mask"], predictions or length)
        if predictions:
            sizes["masked_lm_positions"] = predictions
        if self.has_nsp:
            sizes |= {"token_type_ids": length, "next_sentence_label": 1}
        return {name: np.zeros(size, np.int32) for name, size in sizes.items()}


@registry.register_datasetprocessor("BertCSVDataProcessor")
class BertCSVDataProcessor(PretrainingProcessor):
    """Reads examples that were masked when the files were written."""

    config_class = BertCSVConfig

    def open(self) -> tuple[Table, MakeExample]:
        table = self._table(masked_columns(self.has_nsp))
        make = partial(self._example, *self._shape(table[0]))
        for row in table.rows(per_file=1):  # report a malformed file before training starts
            make(row, None)
        return table, make

    def blank_example(self) -> Example:
        length = self.config.max_sequence_length or self.positions or 128
        shape = length, self.config.max_predictions_per_seq or round(0.15 * length) or 1
        with suppress(UserError, StopIteration):  # if the data exists, compile for its real shapes
            path = next(iter(read_meta(self.config.folders[0])))
            line = next(islice(read_lines(path, EMPTY_ROW), 1, None))
            shape = self._shape(TableHeader.read(path, MASKED_COLUMNS).parse(line))
        return self._blank(*shape)

    def _shape(self, row: TableRow) -> tuple[int, int]:
        """Return the sequence length and the number of masked positions in a row."""
        length, predictions = len(row.floats("input_ids")), len(row.floats("masked_lm_positions"))
        if not length or not predictions:
            raise row.fault("masked_lm_positions" if length else "input_ids", "not be empty")
        if self.positions and length > self.positions:
            raise UserError(
                f"{row.line.where} has {length} tokens, but model.max_position_embeddings is "
                f"{self.positions}. Raise it, or make the data with a lower --max_sequence_length."
            )
        return length, predictions

    def _example(self, length: int, predictions: int, row: TableRow, _: object) -> Example:
        ids = partial(row.integers, limit=self.vocab_size or 2**31, hint=" (see model.vocab_size)")
        example = {
            "input_ids": ids("input_ids", count=length),
            "attention_mask": row.integers("attention_mask", 2, length),
            "labels": ids("labels", count=predictions),
            "masked_lm_mask": row.integers("masked_lm_weights", 2, predictions),
            "masked_lm_positions": row.integers("masked_lm_positions", length, predictions),
        }
        if self.has_nsp:
            example["token_type_ids"] = row.integers("token_type_ids", 2, length)
            example["next_sentence_label"] = row.integers("next_sentence_label", 2, 1)
        return example


@registry.register_datasetprocessor("BertCSVDynamicMaskDataProcessor")
class BertCSVDynamicMaskDataProcessor(PretrainingProcessor):
    """Reads WordPiece tokens, and masks them differently in each epoch."""

    config_class = BertCSVDynamicMaskConfig

    def open(self) -> tuple[Table, MakeExample]:
        config: BertCSVDynamicMaskConfig = self.config
        table = self._table(token_columns(self.has_nsp))
        vocabulary = read_vocabulary(config.vocab_file, self.vocab_size)
        if config.input_pad_id is not None:
            self.pad_id = config.input_pad_id
        if self.pad_id >= (self.vocab_size or 2**31):
            raise UserError(f"{self.section}.input_pad_id is {self.pad_id}. It should be below vocab_size.")
        unknown = vocabulary.special_id(*([config.oov_token] if config.oov_token else UNKNOWN))
        lookup = TokenLookup(vocabulary, unknown, config.do_lower)
        masker = Masker(
            vocabulary,
            config.masked_lm_prob,
            config.max_predictions_per_seq,
            whole_words=config.mask_whole_word,
            mask_token=config.mask_token,
            excluded=config.exclude_from_masking,
        )
        make = partial(self._example, lookup, masker)
        num_unknown = num_tokens = 0
        for row in table.rows(per_file=1):  # report a malformed file before training starts
            make(row, np.random.default_rng(0))
            ids = lookup(row.strings("tokens"))
            num_unknown += ids.count(unknown)
            num_tokens += len(ids)
        if num_unknown > num_tokens / 10:
            log.warning(
                "%d of the data's first %d tokens are not in %s. Check %s.vocab_file and do_lower.",
                *(num_unknown, num_tokens, vocabulary.source, self.section),
            )
        return table, make

    def blank_example(self) -> Example:
        config = self.config
        predictions = config.max_predictions_per_seq if config.gather_mlm_labels else None
        return self._blank(config.max_sequence_length, predictions)

    def _example(
        self, lookup: TokenLookup, masker: Masker, row: TableRow, rng: np.random.Generator
    ) -> Example:
        tokens, length = row.strings("tokens"), self.config.max_sequence_length
        if self.has_nsp and len(tokens) > length:  # truncating could remove the second segment
            raise UserError(
                f"{row.line.where} has {len(tokens)} tokens, but {self.section}.max_sequence_length is "
                f"{length}. Raise it, or make the data with a lower --max_sequence_length."
            )
        ids = np.array(lookup(tokens[:length]), np.int32)
        example = masker.example(ids, length, self.pad_id, rng, self.config.gather_mlm_labels)
        if self.has_nsp:
            example["token_type_ids"] = padded(row.integers("segment_ids", 2, len(tokens)), length)
            example["next_sentence_label"] = row.integers("is_random_next", 2, 1)
        return example
