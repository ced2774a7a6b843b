"""What the prepare_data.py commands share: flags, error handling, the input text and the progress bar."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from csrun.errors import UserError
from csrun.system import interrupts
from csrun.user_input.files import expanded

from .documents import CHUNK_LENGTH, DocumentReader, TextChunk, find_files


def run_tool(work: Callable[[], None]) -> None:
    """Run a command. A UserError, Ctrl-C or SIGTERM ends it without a traceback."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so cleanup runs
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
    flag("--output_dir", type=expanded, required=True, metavar="DIR")
    flag("--format", type=str.lower, choices=["text", "jsonl"], help="default: by each file's suffix")
    flag("--jsonl_key", default="text", metavar="KEY", help="the key that holds a document; default: text")
    flag("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    flag("--force", action="store_true", help="replace the data set in DIR")


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a command that makes one pre-training data set from all its inputs."""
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


class Corpus:
    """The text of all the inputs of a command."""

    def __init__(self, options: argparse.Namespace, keep_empty_lines: bool = False) -> None:
        self._files, self._size = find_files(options.inputs)
        self._reader = DocumentReader(options.format, options.jsonl_key, options.encoding, keep_empty_lines)

    @contextmanager
    def read(self) -> Iterator[Iterator[TextChunk]]:
        """Give the text in chunks, and show a progress bar meanwhile."""
        with progress_bar(self._size) as advance:
            yield (chunk for path in self._files for chunk in self._reader.chunks(path, advance))


def group_chunks(chunks: Iterable[TextChunk]) -> Iterator[list[TextChunk]]:
    """Group chunks, so that each group has enough text to be worth sending to a worker process."""
    group: list[TextChunk] = []
    length = 0
    for chunk in chunks:
        group.append(chunk)
        length += len(chunk or " ")
        if length >= 2 * CHUNK_LENGTH:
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


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. Nothing is drawn unless stderr is a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task("Converting", total=total))
