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
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from csrun.errors import UserError
from csrun.system import interrupts
from csrun.user_input.files import expanded

from .documents import DocumentReader, TextChunk
from .records import CHUNK_LENGTH, Record
from .sources import FORMATS, find_files

_Item = TypeVar("_Item")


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
    flag("--format", type=str.lower, choices=FORMATS, help="default: by each file's name and content")
    flag("--split", metavar="NAME", help="of a data set that has several")
    flag(
        "--jsonl_key",
        "--text_key",
        default="text",
        metavar="KEY",
        help="the key or column that holds a document; default: text",
    )
    flag("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    flag("--force", action="store_true", help="replace the data set in DIR")


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a command that makes one pre-training data set from all its inputs."""
    flag, cores = parser.add_argument, len(os.sched_getaffinity(0))
    flag("inputs", nargs="+", type=Path, metavar="INPUT", help="files, folders or a data set on the hub")
    add_text_flags(parser)
    flag("--eval_fraction", type=fraction, default="0", metavar="F", help="split into DIR/train and DIR/eval")
    flag(
        "--processes",
        type=lambda text: min(count(text), cores),
        default=cores,
        metavar="N",
        help="default and most: one for each core",
    )


def reader_for(options: argparse.Namespace, **settings: Any) -> DocumentReader:
    shared = {name: getattr(options, name) for name in ("format", "encoding", "split")}
    return DocumentReader(**shared, key=options.jsonl_key, **settings)


class Corpus:
    """The text of all the inputs of a command."""

    def __init__(self, options: argparse.Namespace, **settings: bool) -> None:
        self._files, self._size = find_files(options.inputs)
        self._reader = reader_for(options, **settings)

    @contextmanager
    def read(self) -> Iterator[Iterator[TextChunk]]:
        """Give the text in chunks, and show a progress bar meanwhile."""
        with progress_bar(self._size) as advance:
            yield (chunk for path in self._files for chunk in self._reader.chunks(path, advance))

    @contextmanager
    def read_records(self) -> Iterator[Iterator[Record]]:
        with progress_bar(self._size) as advance:
            yield (record for path in self._files for record in self._reader.records(path, advance))

    def first_record(self) -> Record | None:
        """Return None if the data starts with plain text."""
        path = self._files[0]
        return None if self._reader.format_of(path) == "text" else next(self._reader.records(path), None)


def group_chunks(
    chunks: Iterable[_Item], length_of: Callable[[Any], int] = lambda chunk: len(chunk or " ")
) -> Iterator[list[_Item]]:
    """Group chunks, so that each group has enough text to be worth sending to a worker process."""
    group: list[_Item] = []
    length = 0
    for chunk in chunks:
        group.append(chunk)
        length += length_of(chunk)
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
