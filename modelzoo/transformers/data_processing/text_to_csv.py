"""Turn text or JSON Lines files, plain or gzipped, into CSV files for pre-training BERT or RoBERTa."""

import argparse
import csv
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from csrun.errors import UserError
from csrun.user_input.flags import FlagParser

from .bert_processors import MASKED_COLUMNS, masked_columns, token_columns
from .example_processor import padded
from .hdf5_layout import PARAMS_FILE
from .preparing import sentence_pairs
from .preparing.command_line import Corpus, add_corpus_flags, count, fraction, group_chunks, run_tool
from .preparing.documents import TextChunk
from .preparing.output_dir import VOCABULARY_FILE, in_every_split, replacing, split_index, split_names
from .preparing.sentence_pairs import Sentence
from .preparing.workers import ForkedPool
from .reading.masking import END, MASK, PAD, START, UNKNOWN, Masker
from .reading.meta_file import META_FILE, write_data_params, write_meta
from .reading.vocabulary import Vocabulary, build_vocabulary, read_vocabulary

SPECIAL = [names[0] for names in (PAD, UNKNOWN, START, END, MASK)]
MIN_LENGTH, MAX_LENGTH = 8, 1 << 16
ROWS_PER_FILE = 50_000
_OUTPUT_FILES = in_every_split(META_FILE, "examples_*.csv", PARAMS_FILE)
_EMPTY_LINE = re.compile(r"\n\s*\n")


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    corpus = Corpus(options, keep_empty_lines=True)
    output_dir, splits = options.output_dir, split_names(options.eval_fraction)
    given = read_vocabulary(options.vocab_file) if options.vocab_file else None
    written = _OUTPUT_FILES if given else [*_OUTPUT_FILES, VOCABULARY_FILE]
    with replacing(output_dir, written, options.force) as staging, ExitStack() as stack:
        if (vocabulary := given) is None:
            with corpus.read() as chunks:
                texts = filter(None, chunks)
                vocabulary = build_vocabulary(texts, options.vocab_size, options.do_lower, SPECIAL)
            vocabulary.save(staging / VOCABULARY_FILE)
        builder = _RowBuilder(vocabulary, options)
        workers = stack.enter_context(ForkedPool(options.processes, builder.sentences))
        groups = workers.map(builder.sentences, group_chunks(stack.enter_context(corpus.read())))
        writers = [
            stack.enter_context(closing(_CSVWriter(staging / name, builder.columns))) for name in splits
        ]
        for number, cells in enumerate(builder.rows(chain.from_iterable(groups)), start=1):
            writers[split_index(number, options.eval_fraction)].add(cells)
        for name, writer in zip(splits, writers, strict=True):
            if not writer.size:
                raise UserError(
                    f"There is too little text: {output_dir / name} would get no example. Give more"
                    f"{', or change --eval_fraction' if name else ''}."
                )
            writer.finish(max_sequence_length=options.max_sequence_length, vocab_size=len(vocabulary))
    for name, writer in zip(splits, writers, strict=True):
        print(f"Wrote {writer.size:,} examples to {output_dir / name}")
    print(f"The model needs a vocab_size of at least {len(vocabulary)}")
    print(f"The vocabulary is {options.vocab_file or output_dir / VOCABULARY_FILE}")


class _RowBuilder:
    """Turns text into sentences of tokens, and sentences into the rows of the CSV files."""

    def __init__(self, vocabulary: Vocabulary, options: argparse.Namespace) -> None:
        self.vocabulary, self.options = vocabulary, options
        self.start, self.end, self.unknown = (
            vocabulary.tokens[vocabulary.special_id(*names)] for names in (START, END, UNKNOWN)
        )
        self.has_nsp = not options.disable_nsp
        num_special = 3 if self.has_nsp else 2  # [CLS], and a [SEP] after each segment
        self.max_tokens = options.max_sequence_length - num_special
        self.columns = masked_columns(self.has_nsp) if options.static_masking else token_columns(self.has_nsp)

    def sentences(self, chunks: Sequence[TextChunk]) -> list[Sentence | None]:
        """Tokenize the text and split it into sentences. None marks the end of a document."""
        found: list[Sentence | None] = []
        for chunk in chunks:
            if chunk is None:
                found.append(None)
                continue
            for number, part in enumerate(_EMPTY_LINE.split(chunk)):
                if number and self.options.split_at_empty_lines:
                    found.append(None)
                for line in part.splitlines():
                    tokens = self.vocabulary.word_pieces(line, self.options.do_lower, self.unknown)
                    found += sentence_pairs.cut_sentences(tokens, self.max_tokens // 2)
        return found

    def rows(self, sentences: Iterable[Sentence | None]) -> Iterator[list[Any]]:
        rows, options = self._token_rows(sentences), self.options
        if not options.static_masking:
            return rows
        masker = Masker(
            self.vocabulary,
            float(options.masked_lm_prob),
            options.max_predictions_per_seq,
            whole_words=options.mask_whole_word,
        )
        rng = np.random.default_rng(abs(options.seed))
        return map(partial(self._masked, masker, self.vocabulary.special_id(*PAD), rng), rows)

    def _token_rows(self, sentences: Iterable[Sentence | None]) -> Iterator[list[Any]]:
        rng = random.Random(self.options.seed)
        for block in sentence_pairs.in_blocks(sentences):
            if not self.has_nsp:
                for tokens in sentence_pairs.single_segments(block, self.max_tokens):
                    yield [[self.start, *tokens, self.end]]
                continue
            for first, second, is_random in sentence_pairs.pairs(block, self.max_tokens, rng):
                segments = [0] * (len(first) + 2) + [1] * (len(second) + 1)
                yield [[self.start, *first, self.end, *second, self.end], segments, int(is_random)]

    def _masked(self, masker: Masker, pad_id: int, rng: np.random.Generator, row: list[Any]) -> list[Any]:
        length = self.options.max_sequence_length
        example = masker.example(np.array([self.vocabulary.ids[t] for t in row[0]]), length, pad_id, rng)
        example["masked_lm_weights"] = example["masked_lm_mask"]
        cells = [example[column].tolist() for column in MASKED_COLUMNS]
        return [*cells, padded(row[1], length).tolist(), [row[2]]] if self.has_nsp else cells


class _CSVWriter:
    """Writes rows to a folder of numbered CSV files, and lists them in meta.dat."""

    def __init__(self, folder: Path, columns: Sequence[str]) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._columns = folder, columns
        self._rows: dict[str, int] = {}
        self._file: TextIO | None = None
        self.size = 0

    def add(self, cells: Sequence[Any]) -> None:
        name = f"examples_{self.size // ROWS_PER_FILE:06}.csv"
        if name not in self._rows:
            self.close()
            self._file = (self._folder / name).open("w", encoding="utf-8", newline="")
            self._writer = csv.writer(self._file, lineterminator="\n")
            self._writer.writerow(self._columns)
        self._writer.writerow(cells)
        self._rows[name] = self._rows.get(name, 0) + 1
        self.size += 1

    def finish(self, **fields: Any) -> None:
        self.close()
        write_data_params(self._folder, n_examples=self.size, **fields)
        write_meta(self._folder, self._rows)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(description=__doc__)
    flag = parser.add_argument
    add_corpus_flags(parser)
    flag("--vocab_file", type=Path, metavar="FILE", help="default: make DIR/vocab.txt from the text")
    flag("--vocab_size", type=count, metavar="N", help="the most tokens in that new one; default: 30522")
    flag("--do_lower", action="store_true", help="put the text in lower case, for an uncased vocabulary")
    flag("--max_sequence_length", type=count, default=128, metavar="N", help="default: 128")
    flag("--disable_nsp", action="store_true", help="one segment an example, for RoBERTa")
    flag("--split_at_empty_lines", action="store_true", help="an empty line ends a document")
    flag("--static_masking", action="store_true", help="mask now, for BertCSVDataProcessor")
    flag("--masked_lm_prob", type=fraction, metavar="F", help="default: 0.15")
    flag("--max_predictions_per_seq", type=count, metavar="N", help="default: that share of the length")
    flag("--mask_whole_word", action="store_true", help="mask all the pieces of a word together")
    flag("--seed", type=int, default=1, metavar="N", help="default: 1")
    options = parser.parse_args(arguments)
    if not MIN_LENGTH <= options.max_sequence_length <= MAX_LENGTH:
        raise UserError(f"--max_sequence_length should be from {MIN_LENGTH} to {MAX_LENGTH:,}.")
    if options.vocab_size and (options.vocab_file or options.vocab_size < 4 * len(SPECIAL)):
        raise UserError(f"--vocab_size should be at least {4 * len(SPECIAL)}, and not go with --vocab_file.")
    for name in ("masked_lm_prob", "max_predictions_per_seq", "mask_whole_word"):
        if getattr(options, name) and not options.static_masking:
            raise UserError(f"--{name} needs --static_masking. Without that, set {name} in the params.")
    if options.masked_lm_prob == 0:
        raise UserError("--masked_lm_prob should be above 0.")
    if (options.max_predictions_per_seq or 0) > options.max_sequence_length:
        raise UserError("--max_predictions_per_seq should be at most --max_sequence_length.")
    options.vocab_size = options.vocab_size or 30522
    options.masked_lm_prob = options.masked_lm_prob or 0.15
    default_predictions = math.ceil(options.masked_lm_prob * options.max_sequence_length)
    options.max_predictions_per_seq = options.max_predictions_per_seq or default_predictions
    return options
