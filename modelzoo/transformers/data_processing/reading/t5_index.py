"""Finds T5's examples in tokenized text files, and indexes them by their byte ranges.

A file has one document on each line, with spaces between its tokens.
"""

import logging
import os
import struct
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import regular

from .meta_file import read_meta, row_count_error
from .text_lines import TextLine, count_lines, read_lines

log = logging.getLogger(__name__)

_PART_BYTES = 1 << 14


class ByteRange(NamedTuple):
    """Where one text lies in a file."""

    path: Path
    start: int
    stop: int


class DocumentLine(NamedTuple):
    number: int  # the line number
    stop: int  # the byte offset at which `text` ends
    text: bytes


class ExampleIndex:
    """The byte ranges of all examples. They are kept in a memory-mapped temporary file to save memory."""

    def __init__(self, examples: Iterable[Sequence[ByteRange]], ranges_per_example: int) -> None:
        numbers: dict[Path, int] = {}
        try:
            with tempfile.TemporaryFile() as table:
                for path, start, stop in chain.from_iterable(examples):
                    table.write(struct.pack("3q", numbers.setdefault(path, len(numbers)), start, stop))
                table.flush()
                ranges = np.memmap(table, np.int64, "r") if numbers else np.empty(0, np.int64)
        except OSError as error:
            raise UserError(
                f"Cannot write the data's index to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to "
                "a folder with more room."
            ) from None
        self._ranges = ranges.reshape(-1, ranges_per_example, 3)
        self._files = [(path.absolute(), path.stat().st_size) for path in numbers]

    def __len__(self) -> int:
        return len(self._ranges)

    def __getitem__(self, index: int) -> list[list[str]]:
        """Read the tokens in each of the example's ranges."""
        return [self._read(*entry) for entry in self._ranges[index].tolist()]

    def _read(self, number: int, start: int, stop: int) -> list[str]:
        path, size = self._files[number]
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != size:
                    raise UserError(f"{path} changed during the run. Restore it, and resume.")
                text = os.pread(file.fileno(), stop - start, start)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        return [token.decode(errors="replace") for token in _blank_out_boms(text).split()]


def cut_documents(folders: Sequence[Path], length: int, group_size: int) -> Iterator[tuple[ByteRange]]:
    """Join every `group_size` documents of a file, and cut them into texts of at most `length` tokens."""
    for folder in folders:
        for path, (rows, entry) in read_meta(folder).items():
            documents = enumerate(_documents(path, rows, entry))
            for _, group in groupby(documents, lambda item: item[0] // group_size):
                for start, stop in _cut_by_tokens((document for _, document in group), length):
                    yield (ByteRange(path, start, stop),)


def _cut_by_tokens(documents: Iterable[DocumentLine], length: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop offsets of each run of `length` tokens, and of the shorter last run."""
    start, stop, remaining = None, 0, length
    for _, stop, text in documents:
        offset = stop - len(text)
        for part in _split_at_spaces(text):
            start = offset if start is None else start
            offset += len(part)
            count = len(part.split())
            while count > remaining:
                part = part.split(None, remaining)[-1]  # what follows the tokens that fill this range
                count, remaining = count - remaining, length
                yield start, offset - len(part)
                start = offset - len(part)
            remaining -= count
    if start is not None and remaining < length:
        yield start, stop


def _split_at_spaces(text: bytes) -> Iterator[bytes]:
    """Split a long line into parts, so that cutting it takes linear time."""
    start = 0
    while (end := text.find(b" ", start + _PART_BYTES)) != -1:
        yield text[start:end]
        start = end
    yield text[start:]


def pair_documents(
    folders: Sequence[Path], target_folders: Sequence[Path], source_length: int, target_length: int
) -> Iterator[tuple[ByteRange, ByteRange]]:
    """Pair the lines of source and target files by number. Skip a pair with an empty or overlong side."""
    listed = kept = 0
    for folder in folders:
        for rows, entry in read_meta(folder).values():
            source_file, target_file = _paired_files(entry, folder, target_folders)
            listed += rows
            for source, target in _aligned(source_file, target_file, rows, entry):
                if _fits(source, source_length) and _fits(target, target_length):
                    kept += 1
                    yield _range_of(source_file, source), _range_of(target_file, target)
    if kept < listed:
        log.warning(
            "Left out %d of %d pairs in %s, where a side is empty or past the longest sequence.",
            *(listed - kept, listed, ", ".join(map(str, folders))),
        )


def _paired_files(entry: TextLine, folder: Path, target_folders: Sequence[Path]) -> tuple[Path, Path]:
    names = entry.text.split()[:-1]
    if len(names) == 1 and target_folders and folder not in target_folders:
        return folder / names[0], _find(names[0], target_folders, entry)
    if len(names) != 2:
        raise UserError(
            f"{entry.where} should be a source file, a target file and their number of rows: "
            f"{entry.text!r:.80}"
        )
    return _find(names[0], [folder, Path()], entry), _find(names[1], [*target_folders, folder, Path()], entry)


def _find(name: str, folders: Sequence[Path], entry: TextLine) -> Path:
    if found := next((folder / name for folder in folders if (folder / name).exists()), None):
        return found
    raise UserError(
        f"{entry.where} lists {name}, which is not in {' or '.join(str(f.absolute()) for f in folders)}."
        f"{mount_hint(folders[0] / name)}"
    )


def _aligned(
    source_file: Path, target_file: Path, rows: int, entry: TextLine
) -> Iterator[tuple[DocumentLine, ...]]:
    sources, targets = _documents(source_file, rows, entry), _documents(target_file, rows, entry)
    source, target = next(sources, None), next(targets, None)
    while source and target:
        first = min(source.number, target.number)
        if source.number == target.number:
            yield source, target
        source = next(sources, None) if source.number == first else source
        target = next(targets, None) if target.number == first else target
    if extra := source or target:
        longer, shorter = (source_file, target_file) if source else (target_file, source_file)
        raise UserError(
            f"{longer}, line {extra.number} lies past the end of {shorter}. The two should match line for "
            "line, empty lines included."
        )


def _fits(document: DocumentLine, length: int) -> bool:
    return 0 < len(document.text.split(None, length)) <= length


def _range_of(path: Path, document: DocumentLine) -> ByteRange:
    return ByteRange(path, document.stop - len(document.text), document.stop)


def _documents(path: Path, rows: int, entry: TextLine) -> Iterator[DocumentLine]:
    """Yield the non-empty lines, and check their number. The count in meta.dat may include empty lines."""
    found = 0
    try:
        with regular(path).open("rb") as file:
            for line in read_lines(path):
                found += 1
                start = line.offset
                if os.pread(file.fileno(), len(BOM_UTF8), start) == BOM_UTF8:  # read_lines dropped it
                    start += len(BOM_UTF8)
                text = _blank_out_boms(line.text.encode())
                yield DocumentLine(line.number, start + len(text), text)
        if rows != found and not found < rows <= count_lines(path):
            raise row_count_error(entry, path, rows, found)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.{mount_hint(path)}") from None


def _blank_out_boms(text: bytes) -> bytes:
    """Replace byte order marks with spaces of the same length, so that byte offsets stay valid."""
    return text.replace(BOM_UTF8, b" " * len(BOM_UTF8))
