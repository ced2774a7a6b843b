"""What the commands that turn text into data sets share."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from csrun.errors import UserError
from csrun.system import interrupts
from csrun.user_input.files import expanded
from modelzoo.transformers.data_processing.preparing.documents import PIECE_LENGTH, Piece, find_files


def run_tool(work: Callable[[], None]) -> None:
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy up
    try:
        with interrupts.never_lost():
            work()
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--output_dir", type=Path, required=True, metavar="DIR")
    flag("--format", type=str.lower, choices=["text", "jsonl"], help="default: by each file's suffix")
    flag("--jsonl_key", default="text", metavar="KEY", help="the key that holds a document; default: text")
    flag("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    flag("--force", action="store_true", help="replace the data set in DIR")


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    """For a tool that makes one pre-training set of all its inputs."""
    flag, cores = parser.add_argument, len(os.sched_getaffinity(0))
    flag("inputs", nargs="+", type=Path, metavar="INPUT", help="files, or folders to search for them")
    add_text_flags(parser)
    flag("--eval_fraction", type=fraction, default="0", metavar="F", help="split into DIR/train and DIR/eval")
    flag(
        "--processes",
        type=lambda text: min(count(text), cores),
        default=cores,
        metavar="N",
        help="default and most: one for each core",
    )


def find_inputs(inputs: Sequence[Path]) -> tuple[list[Path], int]:
    """The files, and their size in all."""
    try:
        files = find_files([expanded(path) for path in inputs])
        return files, sum(path.stat().st_size for path in files)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def in_groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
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


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a positive whole number")
    return int(text)


def fraction(text: str) -> Fraction:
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
