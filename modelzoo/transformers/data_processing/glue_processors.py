"""The data processors for BERT's classifier. They read TSV files in the layouts of GLUE's SST-2 and MNLI."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from modelzoo.common.registry import registry

from .example_processor import Example, ExampleInputConfig, ExampleProcessor, Length, MakeExample, padded
from .reading.masking import END, START, UNKNOWN
from .reading.meta_file import check_version
from .reading.tables import EMPTY_ROW, Table, TableRow
from .reading.text_lines import IndexedLines
from .reading.vocabulary import Vocabulary, read_vocabulary

log = logging.getLogger(__name__)

SINGLE_LABEL = "single_label_classification"
MNLI_LABELS = ("entailment", "neutral", "contradiction")


class ClassifierInputConfig(ExampleInputConfig):
    vocab_file: str = Field(description="One token a line")
    do_lower: bool = Field(False, description="Put the text in lower case, and remove its accents")
    max_sequence_length: Length = Field(description="Examples are cut or padded to this length")
    is_training: bool | None = Field(
        None, description="Read train.tsv, and not the dev files. If unset, only `train_input` does"
    )
    attn_mask_pad_id: Literal[0] = Field(0, description="The attention mask's value for padding")


class ClassifierProcessor(ExampleProcessor):
    """The base of the classifier's processors. A subclass names its columns and its evaluation files."""

    config_class = ClassifierInputConfig
    text_columns: ClassVar[tuple[str, ...]]
    label_column: ClassVar[str]
    dev_files: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        params: Mapping[str, Any],
        *,
        section: str = "train_input",
        vocab_size: int | None = None,
        positions: int | None = None,
        pad_token_id: int = 0,
        num_labels: int = 2**31,
        problem_type: str = SINGLE_LABEL,
    ) -> None:
        super().__init__(params, section)
        self.vocab_size, self.positions, self.pad_id = vocab_size, positions, pad_token_id
        self.num_labels, self.problem_type = num_labels, problem_type
        given = self.config.is_training
        self.is_training = section == "train_input" if given is None else given

    def open(self) -> tuple[Table, MakeExample]:
        for folder in self.config.folders:
            check_version(folder)
        names = ("train.tsv",) if self.is_training else self.dev_files
        paths = [folder / name for folder in self.config.folders for name in names]
        if missing := [path for path in paths if not path.exists()]:
            raise UserError(
                f"There is no {missing[0].absolute()}.{mount_hint(missing[0])} Set {self.section}.data_dir "
                "to a folder in GLUE's layout, or make one with the classifier's prepare_data.py."
            )
        lines = IndexedLines(paths, skip=1, blank=EMPTY_ROW)
        table = Table(lines, (*self.text_columns, self.label_column))
        if 0 in lines.counts:
            raise UserError(f"{paths[lines.counts.index(0)]} has a header but no rows. Copy it again.")
        without_text = None
        for row in table.rows():  # the files are small, so check every row before training starts
            self._labels(row)
            if without_text is None and not all(row.cells.values()):
                without_text = row
        if without_text:
            log.warning("%s has a label but no text.", without_text.line.where)
        vocabulary = read_vocabulary(self.config.vocab_file, self.vocab_size)
        start, end, unknown = (vocabulary.special_id(*names) for names in (START, END, UNKNOWN))
        return table, partial(self._example, vocabulary, start, end, unknown)

    def blank_example(self) -> Example:
        row = padded([], self.config.max_sequence_length)
        is_single_label = self.problem_type == SINGLE_LABEL
        labels = np.zeros((), np.int32) if is_single_label else np.zeros(self.num_labels, np.float32)
        return {"input_ids": row, "attention_mask": row, "token_type_ids": row, "labels": labels}

    def _example(
        self, vocabulary: Vocabulary, start: int, end: int, unknown: int, row: TableRow, _: object
    ) -> Example:
        length = self.config.max_sequence_length
        texts = [
            vocabulary.word_pieces(row.cells[column], self.config.do_lower, vocabulary.tokens[unknown])
            for column in self.text_columns
        ]
        total = 1 + sum(len(text) + 1 for text in texts)  # with the start token and each end token
        for _ in range(total - length):
            max(reversed(texts), key=len).pop()  # truncate the longest text, or the last in a tie
        ids, segments = [start], [0]
        for segment, tokens in enumerate(texts):
            ids += [*map(vocabulary.ids.__getitem__, tokens), end]
            segments += [segment] * (len(tokens) + 1)
        return {
            "input_ids": padded(ids, length, self.pad_id),
            "attention_mask": padded([1] * len(ids), length),
            "token_type_ids": padded(segments, length),
            **self._labels(row),
        }

    def _labels(self, row: TableRow) -> Example:
        column = self.label_column
        if self.problem_type == SINGLE_LABEL:
            return {"labels": row.integers(column, self.num_labels, 1, " (see model.num_labels)").reshape(())}
        values = row.floats(column) if self.problem_type == "regression" else row.integers(column, 2)
        if len(values) != self.num_labels:
            raise row.fault(column, f"be a list of {self.num_labels} values (see model.num_labels)")
        return {"labels": values.astype(np.float32)}


@registry.register_datasetprocessor("SST2DataProcessor")
class SST2DataProcessor(ClassifierProcessor):
    """Reads one text per example, with a label of any problem type."""

    text_columns, label_column, dev_files = ("sentence",), "label", ("dev.tsv",)


@registry.register_datasetprocessor("MNLIDataProcessor")
class MNLIDataProcessor(ClassifierProcessor):
    """Reads two texts per example. An evaluation batch also marks which dev file each example is from."""

    text_columns, label_column = ("sentence1", "sentence2"), "gold_label"
    dev_files = ("dev_matched.tsv", "dev_mismatched.tsv")

    def blank_example(self) -> Example:
        self._check_model_config()
        return super().blank_example() | self._dev_file_flags(is_matched=True)

    def _labels(self, row: TableRow) -> Example:
        self._check_model_config()
        name = row.cells[self.label_column].lower()
        if name not in MNLI_LABELS:
            raise row.fault(self.label_column, f"be one of {', '.join(MNLI_LABELS)}")
        flags = self._dev_file_flags(is_matched=row.line.path.name == self.dev_files[0])
        return {"labels": np.array(MNLI_LABELS.index(name), np.int32), **flags}

    def _dev_file_flags(self, is_matched: bool) -> Example:
        flags = {} if self.is_training else {"is_matched": is_matched, "is_mismatched": not is_matched}
        return {name: np.array(flag, np.int32) for name, flag in flags.items()}

    def _check_model_config(self) -> None:
        if self.num_labels < len(MNLI_LABELS) or self.problem_type != SINGLE_LABEL:
            raise UserError(
                f"MNLI has three classes. Set model.num_labels: 3 and problem_type: {SINGLE_LABEL}."
            )
