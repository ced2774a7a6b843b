"""Turn text or JSON Lines files, plain or gzipped, into CSV files for pre-training BERT or RoBERTa."""

import argparse
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from csrun.errors import UserError
from csrun.user_input.files import expanded
from csrun.user_input.flags import FlagParser
from modelzoo.transformers.data_processing import bert_processors as layout
from modelzoo.transformers.data_processing.example_processor import padded
from modelzoo.transformers.data_processing.hdf5_layout import PARAMS_FILE
from modelzoo.transformers.data_processing.preparing import sentence_pairs
from modelzoo.transformers.data_processing.preparing.csv_writer import CSVWriter
from modelzoo.transformers.data_processing.preparing.documents import DocumentReader, Piece
from modelzoo.transformers.data_processing.preparing.output_dir import (
    VOCABULARY_FILE,
    in_every_split,
    is_held_out,
    replacing,
    split_names,
)
from modelzoo.transformers.data_processing.preparing.progress import progress_bar
from modelzoo.transformers.data_processing.preparing.sentence_pairs import Sentence
from modelzoo.transformers.data_processing.preparing.text_tool import (
    add_corpus_flags,
    count,
    find_inputs,
    fraction,
    in_groups,
    run_tool,
)
from modelzoo.transformers.data_processing.preparing.workers import Workers
from modelzoo.transformers.data_processing.reading.masking import END, MASK, PAD, START, UNKNOWN, Masker
from modelzoo.transformers.data_processing.reading.meta_file import META_FILE
from modelzoo.transformers.data_processing.reading.vocabulary import (
    Vocabulary,
    build_vocabulary,
    read_vocabulary,
)

SPECIAL = [names[0] for names in (PAD, UNKNOWN, START, END, MASK)]
MIN_LENGTH, MAX_LENGTH = 8, 1 << 16
_WRITTEN = in_every_split(META_FILE, "examples_*.csv", PARAMS_FILE)
_EMPTY_LINE = re.compile(r"\n\s*\n")


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _convert(_parse(arguments)))


def _convert(options: argparse.Namespace) -> None:
    files, size = find_inputs(options.inputs)
    reader = DocumentReader(options.format, options.jsonl_key, options.encoding, keep_empty_lines=True)
    output_dir = expanded(options.output_dir)
    splits = split_names(options.eval_fraction)

    def text(advance: Callable[[int], None]) -> Iterator[Piece]:
        return (piece for path in files for piece in reader.pieces(path, advance))

    given = read_vocabulary(options.vocab_file) if options.vocab_file else None
    written = _WRITTEN if given else [*_WRITTEN, VOCABULARY_FILE]
    with replacing(output_dir, written, options.force) as hidden, ExitStack() as stack:
        if (vocabulary := given) is None:
            with progress_bar(size) as advance:
                pieces = filter(None, text(advance))
                vocabulary = build_vocabulary(pieces, options.vocab_size, options.do_lower, SPECIAL)
            vocabulary.save(hidden / VOCABULARY_FILE)
        rows = _Rows(vocabulary, options)
        workers = stack.enter_context(Workers(options.processes, cut := rows.sentences))
        groups = workers.map(cut, in_groups(text(stack.enter_context(progress_bar(size)))))
        writers = [stack.enter_context(closing(CSVWriter(hidden / name, rows.columns))) for name in splits]
        for number, cells in enumerate(rows.of(one for group in groups for one in group), start=1):
            writers[is_held_out(number, options.eval_fraction)].add(cells)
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


class _Rows:
    def __init__(self, vocabulary: Vocabulary, options: argparse.Namespace) -> None:
        self.vocabulary, self.options = vocabulary, options
        self.start, self.end, self.unknown = (
            vocabulary.tokens[vocabulary.special(*names)] for names in (START, END, UNKNOWN)
        )
        self.has_nsp = not options.disable_nsp
        self.room = options.max_sequence_length - 2 - self.has_nsp
        self.columns: tuple[str, ...] = layout.TOKEN_COLUMNS + layout.TOKEN_NSP_COLUMNS * self.has_nsp
        if options.static_masking:
            self.columns = layout.MASKED_COLUMNS + layout.MASKED_NSP_COLUMNS * self.has_nsp

    def sentences(self, pieces: Sequence[Piece]) -> list[Sentence | None]:
        found: list[Sentence | None] = []
        for piece in pieces:
            if piece is None:
                found.append(None)
                continue
            for number, part in enumerate(_EMPTY_LINE.split(piece)):
                if number and self.options.split_at_empty_lines:
                    found.append(None)
                for line in part.splitlines():
                    tokens = self.vocabulary.word_pieces(line, self.options.do_lower, self.unknown)
                    found += sentence_pairs.cut_sentences(tokens, self.room // 2)
        return found

    def of(self, sentences: Iterable[Sentence | None]) -> Iterator[list[Any]]:
        rows, options = self._token_rows(sentences), self.options
        if not options.static_masking:
            return rows
        masker = Masker(
            self.vocabulary,
            float(options.masked_lm_prob),
            options.max_predictions_per_seq,
            whole_words=options.mask_whole_word,
        )
        dice = np.random.default_rng(abs(options.seed))
        return map(partial(self._masked, masker, self.vocabulary.special(*PAD), dice), rows)

    def _token_rows(self, sentences: Iterable[Sentence | None]) -> Iterator[list[Any]]:
        dice = random.Random(self.options.seed)
        for block in sentence_pairs.in_blocks(sentences):
            if not self.has_nsp:
                for tokens in sentence_pairs.single_segments(block, self.room):
                    yield [[self.start, *tokens, self.end]]
                continue
            for first, second, is_random in sentence_pairs.pairs(block, self.room, dice):
                segments = [0] * (len(first) + 2) + [1] * (len(second) + 1)
                yield [[self.start, *first, self.end, *second, self.end], segments, int(is_random)]

    def _masked(self, masker: Masker, pad_id: int, dice: np.random.Generator, row: list[Any]) -> list[Any]:
        length = self.options.max_sequence_length
        example = masker.example(np.array([self.vocabulary.ids[t] for t in row[0]]), length, pad_id, dice)
        example["masked_lm_weights"] = example["masked_lm_mask"]
        cells = [example[column].tolist() for column in layout.MASKED_COLUMNS]
        return [*cells, padded(row[1], length).tolist(), [row[2]]] if self.has_nsp else cells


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
    most = math.ceil(options.masked_lm_prob * options.max_sequence_length)
    options.max_predictions_per_seq = options.max_predictions_per_seq or most
    return options
