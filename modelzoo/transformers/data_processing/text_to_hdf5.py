"""Turn documents, prompts with completions, or chats into a data set in the GPT HDF5 layout."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from csrun.errors import UserError
from csrun.system.torch_private import tree_map_only
from csrun.user_input.flags import FlagParser
from csrun.user_input.validation import validate

from .preparing.answers import RecordKeys, Sample, SampleEncoder, describe_counts, show_sample
from .preparing.command_line import Corpus, add_corpus_flags, count, group_chunks, run_tool
from .preparing.hdf5_writer import SAMPLES_PER_FILE, compress, write_data_set
from .preparing.packing import cut_stream, in_windows, pack_samples, pad_sample
from .preparing.records import Record
from .preparing.sources import need
from .preparing.tokenization import Piece, Tokenizer, load_tokenizer, with_context
from .preparing.vendor_params import read_vendor_params
from .preparing.workers import ForkedPool

MAX_SEQUENCE_LENGTH = 1 << 22

Encoded = tuple[list[Sample], Counter[str]]  # what a worker makes of a group of records


def main(arguments: Sequence[str] | None = None) -> None:
    run_tool(lambda: _Conversion(*_parse(sys.argv[1:] if arguments is None else arguments)).run())


class _Conversion:
    def __init__(self, options: argparse.Namespace, tokenizer: Tokenizer) -> None:
        self._options = options
        self._corpus = Corpus(options, keep_empty_lines=options.keep_empty_lines, ends_empty_documents=True)
        self._tokenizer = tokenizer = replace(tokenizer, eos_id=_given(options.eos_id, tokenizer.eos_id))
        self._length, self._pad_id = options.max_sequence_length, _given(options.pad_id, tokenizer.eos_id)
        if max(tokenizer.eos_id, self._pad_id) >= tokenizer.vocab_size:
            raise UserError(f"eos_id and pad_id should be below the {tokenizer.vocab_size} of the tokenizer.")
        given = {
            key: value
            for key in RecordKeys.model_fields
            if (value := getattr(options, key, None)) is not None
        }
        given |= {"text_key": options.jsonl_key} if options.jsonl_key != "text" else {}
        keys = validate(RecordKeys, given, "The flags")
        self._encoder, first = SampleEncoder(tokenizer, keys, "--"), self._corpus.first_record()
        self._kind = options.kind or (self._encoder.kind_of(first) if first else "text")
        self._repair = (
            partial(need("ftfy", "use_ftfy").fix_text, normalization=options.ftfy) if options.ftfy else str
        )
        self._counts: Counter[str] = Counter()
        self._shown: Sample | None = None

    def run(self) -> None:
        options, tokenizer = self._options, self._tokenizer
        is_stream = self._kind == "text" and not (options.pack or options.separate)
        encode: Callable[[Any], Encoded] = self._encode_pieces if is_stream else self._encode_records
        with (
            ForkedPool(min(options.processes, len(os.sched_getaffinity(0))), encode, compress) as workers,
            self._corpus.read() if is_stream else self._corpus.read_records() as items,
        ):
            groups = group_chunks(with_context(items) if is_stream else items, lambda item: len(str(item)))  # type: ignore[arg-type]
            samples = self._noted(workers.map(encode, groups))
            counts = write_data_set(
                workers.map(compress, self._blocks(samples, is_stream)),
                options.output_dir,
                {
                    "tokenizer": options.tokenizer,
                    "vocab_size": tokenizer.vocab_size,
                    "eos_id": tokenizer.eos_id,
                },
                eval_fraction=options.eval_fraction,
                samples_per_file=options.samples_per_file,
                force=options.force,
            )
        assert self._shown
        print(show_sample(tokenizer, self._shown))
        for folder, total in counts.items():
            print(f"Wrote {total:,} examples of {self._length} tokens to {folder}")
        print(
            f"The model needs vocab_size: {tokenizer.vocab_size}"
            + ", and its input use_vsl: true" * options.pack
        )

    def _encode_pieces(self, pieces: list[Piece]) -> Encoded:
        parts, counts = [np.empty(0, np.int32)], Counter[str]()
        for piece in pieces:
            ids = self._tokenizer.encode_piece(Piece(*map(self._repair, piece)))
            counts["records"] += not piece.before
            if not any(piece):
                counts["dropped as empty"] += 1
            elif piece.before or piece.after or len(ids) >= (self._options.min_sequence_len or 0):
                parts.append(ids)
            else:
                counts["dropped as too short"] += 1
        ids = np.concatenate(parts)
        return [Sample(ids, np.ones(len(ids), bool))], counts

    def _encode_records(self, records: list[Record]) -> Encoded:
        encoder, samples = self._encoder, list[Sample]()
        encoder.counts = Counter(records=len(records))
        for record in records:
            if self._options.ftfy:
                record = Record(record.where, tree_map_only(str, self._repair, record.fields))
            if self._kind == "text":
                samples += in_windows(sample, self._length) if (sample := encoder.document(record)) else ()
            elif sample := encoder.answered(record, self._kind, self._length + 1):
                samples.append(sample)
        return samples, encoder.counts

    def _noted(self, results: Iterable[Encoded]) -> Iterator[Sample]:
        for samples, counts in results:
            self._counts += counts
            for sample in samples:
                if not self._shown and len(sample.ids) > 1:
                    ids, in_loss = (values[: self._length + 1] for values in sample)
                    self._shown = Sample(ids, np.append(False, in_loss[1:]))  # the first is never a label
                yield sample
        print(describe_counts(self._counts))

    def _blocks(self, samples: Iterator[Sample], is_stream: bool) -> Iterator[np.ndarray]:
        if is_stream:
            return cut_stream((sample.ids for sample in samples), self._length, self._pad_id)
        examples: Iterable[np.ndarray] = (
            pad_sample(sample, self._length, self._pad_id) for sample in samples
        )
        if self._options.pack:
            examples = pack_samples(samples, self._length, self._pad_id)
        return map(np.stack, group_chunks(examples, np.size))


def _given(value: int | None, default: int) -> int:
    return default if value is None else value


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, Tokenizer]:
    parser = FlagParser(description=__doc__)
    flag = parser.add_argument
    add_corpus_flags(parser)
    flag("--params", "--config", type=Path, metavar="FILE", help="the Model Zoo's preprocessing params")
    flag("--tokenizer", default="bytes", help="a Hugging Face name or folder; default: bytes")
    flag("--max_sequence_length", type=count, default=128, metavar="N", help="default: 128")
    flag("--keep_empty_lines", action="store_true", help="keep the empty lines of plain text")
    flag("--pack", action="store_true", help="put several whole records in an example, for use_vsl")
    flag("--samples_per_file", type=count, default=SAMPLES_PER_FILE, metavar="N", help="default: %(default)s")
    for key, field in RecordKeys.model_fields.items():
        if key != "text_key":
            value_type = int if field.annotation is int else str
            kind: Any = {"action": "store_true"} if field.annotation is bool else {"type": value_type}
            flag(f"--{key}", **kind, help=str(field.description).replace("`", ""))
    parser.set_defaults(kind=None, separate=False, eos_id=None, pad_id=None, ftfy=None)

    finder = FlagParser(add_help=False)
    finder.add_argument("--params", "--config", type=Path)
    found, others = finder.parse_known_args(arguments)
    tokenizer = None
    if found.params:
        mode = others.pop(0) if others and not others[0].startswith("-") else None
        flags, tokenizer = read_vendor_params(found.params, mode)
        inputs = [str(path) for path in flags.pop("inputs")]
        parser.set_defaults(**flags)
        arguments = [f"--output_dir={flags['output_dir']}", *others, "--", *inputs]
    options = parser.parse_args(arguments)
    if options.max_sequence_length > MAX_SEQUENCE_LENGTH:
        raise UserError(f"--max_sequence_length can be at most {MAX_SEQUENCE_LENGTH:,}.")
    is_loaded = tokenizer and options.tokenizer == parser.get_default("tokenizer")
    return options, tokenizer if tokenizer and is_loaded else load_tokenizer(options.tokenizer)
