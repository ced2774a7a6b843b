"""Turn text or JSON Lines files, plain or gzipped, into a data set in the GPT HDF5 layout."""

import argparse
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from csrun.errors import UserError
from csrun.user_input.flags import FlagParser
from modelzoo.transformers.data_processing.documents import PIECE_LENGTH, DocumentReader, Piece, find_files
from modelzoo.transformers.data_processing.hdf5_writer import SAMPLES_PER_FILE, compress, write_data_set
from modelzoo.transformers.data_processing.progress import progress_bar
from modelzoo.transformers.data_processing.tokenization import load_tokenizer, pack
from modelzoo.transformers.data_processing.workers import Workers

MAX_SEQUENCE_LENGTH = 1 << 22


def main(arguments: Sequence[str] | None = None) -> None:
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy up
    try:
        _convert(_parse(arguments))
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _convert(options: argparse.Namespace) -> None:
    try:
        files = find_files([path.expanduser() for path in options.inputs])
        size = sum(path.stat().st_size for path in files)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    reader = DocumentReader(options.format, options.jsonl_key, options.encoding, options.keep_empty_lines)
    tokenizer = load_tokenizer(options.tokenizer)
    with Workers(options.processes, tokenizer, compress) as workers, progress_bar(size) as advance:
        pieces = (piece for path in files for piece in reader.pieces(path, advance))
        tokens = workers.map(tokenizer, _in_groups(pieces))
        blocks = workers.map(compress, pack(tokens, options.max_sequence_length, tokenizer.eos_id))
        counts = write_data_set(
            blocks,
            options.output_dir.expanduser(),
            {"tokenizer": options.tokenizer, "vocab_size": tokenizer.vocab_size, "eos_id": tokenizer.eos_id},
            eval_fraction=options.eval_fraction,
            samples_per_file=options.samples_per_file,
            force=options.force,
        )
    for folder, count in counts.items():
        print(f"Wrote {count:,} examples of {options.max_sequence_length} tokens to {folder}")
    print(f"The model needs vocab_size: {tokenizer.vocab_size}")


def _in_groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Enough text at a time to be worth sending to another process."""
    group: list[Piece] = []
    length = 0
    for piece in pieces:
        group.append(piece)
        if (length := length + len(piece or " ")) >= 2 * PIECE_LENGTH:
            yield group
            group, length = [], 0
    if group:
        yield group


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(description=__doc__)
    flag = parser.add_argument
    flag("inputs", nargs="+", type=Path, metavar="INPUT", help="files, or folders to search for them")
    flag("--output_dir", type=Path, required=True, metavar="DIR")
    flag("--tokenizer", default="bytes", help="a Hugging Face name or folder; default: bytes")
    flag("--max_sequence_length", type=_count, default=128, metavar="N", help="default: 128")
    flag(
        "--eval_fraction", type=_fraction, default="0", metavar="F", help="split into DIR/train and DIR/eval"
    )
    flag("--format", type=str.lower, choices=["text", "jsonl"], help="default: by each file's suffix")
    flag("--jsonl_key", default="text", metavar="KEY", help="the key that holds a document; default: text")
    flag("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    flag("--keep_empty_lines", action="store_true", help="keep the empty lines of plain text")
    flag(
        "--samples_per_file", type=_count, default=SAMPLES_PER_FILE, metavar="N", help="default: %(default)s"
    )
    flag("--processes", type=_count, metavar="N", help="default and most: one for each core")
    flag("--force", action="store_true", help="replace the data set in DIR")
    options = parser.parse_args(arguments)
    if options.max_sequence_length > MAX_SEQUENCE_LENGTH:
        raise UserError(f"--max_sequence_length can be at most {MAX_SEQUENCE_LENGTH:,}.")
    cores = len(os.sched_getaffinity(0))
    options.processes = min(options.processes or cores, cores)
    return options


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a positive whole number")
    return int(text)


def _fraction(text: str) -> Fraction:
    try:
        if 0 <= float(text) < 1:
            return Fraction(str(float(text)))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} should be at least 0 and below 1, such as 0.05")


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding that Python knows") from None
    return name


if __name__ == "__main__":
    main()
