"""Text files of word pieces, with a document on each line, as numbered passages of limited length."""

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
from modelzoo.transformers.data_processing.reading.meta_file import miscounted, read_meta
from modelzoo.transformers.data_processing.reading.text_lines import Line, count_lines, read_lines

log = logging.getLogger(__name__)

_PART_BYTES = 1 << 14


class Passage(NamedTuple):
    """A range of a file's bytes."""

    path: Path
    start: int
    stop: int


class Document(NamedTuple):
    number: int  # of its line
    stop: int  # the place in the file where `text` ends
    text: bytes


class PassageIndex:
    """Examples of `width` passages each. Their places lie in a temporary file, and not in memory."""

    def __init__(self, examples: Iterable[Sequence[Passage]], width: int) -> None:
        numbers: dict[Path, int] = {}
        try:
            with tempfile.TemporaryFile() as table:
                for path, start, stop in chain.from_iterable(examples):
                    table.write(struct.pack("3q", numbers.setdefault(path, len(numbers)), start, stop))
                table.flush()
                places = np.memmap(table, np.int64, "r") if numbers else np.empty(0, np.int64)
        except OSError as error:
            raise UserError(
                f"Cannot write the data's index to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to "
                "a folder with more room."
            ) from None
        self._places = places.reshape(-1, width, 3)
        self._files = [(path.absolute(), path.stat().st_size) for path in numbers]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> list[list[str]]:
        """The word pieces of each of the example's passages."""
        return [self._read(*place) for place in self._places[index].tolist()]

    def _read(self, number: int, start: int, stop: int) -> list[str]:
        path, size = self._files[number]
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != size:
                    raise UserError(f"{path} changed during the run. Restore it, and resume.")
                text = os.pread(file.fileno(), stop - start, start)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        return [piece.decode(errors="replace") for piece in _without_marks(text).split()]


def cut_documents(folders: Sequence[Path], length: int, joined: int) -> Iterator[tuple[Passage]]:
    """Join each `joined` documents of a file, and cut them into passages of `length` pieces and a rest."""
    for folder in folders:
        for path, (rows, entry) in read_meta(folder).items():
            documents = enumerate(_documents(path, rows, entry))
            for _, group in groupby(documents, lambda item: item[0] // joined):
                for start, stop in _ranges((document for _, document in group), length):
                    yield (Passage(path, start, stop),)


def _ranges(documents: Iterable[Document], length: int) -> Iterator[tuple[int, int]]:
    start, stop, room = None, 0, length
    for _, stop, text in documents:
        place = stop - len(text)
        for part in _parts(text):
            start = place if start is None else start
            place += len(part)
            count = len(part.split())
            while count > room:
                part, count, room = part.split(None, room)[-1], count - room, length
                yield start, place - len(part)
                start = place - len(part)
            room -= count
    if start is not None and room < length:
        yield start, stop


def _parts(text: bytes) -> Iterator[bytes]:
    """The text in parts that end at a space, so that cutting a long line takes linear time."""
    start = 0
    while (end := text.find(b" ", start + _PART_BYTES)) != -1:
        yield text[start:end]
        start = end
    yield text[start:]


def pair_documents(
    folders: Sequence[Path], target_folders: Sequence[Path], source_length: int, target_length: int
) -> Iterator[tuple[Passage, Passage]]:
    """The lines of the same number in two files. A pair is left out if a side is empty or too long."""
    listed = kept = 0
    for folder in folders:
        for rows, entry in read_meta(folder).values():
            source_file, target_file = _paired_files(entry, folder, target_folders)
            listed += rows
            for source, target in _aligned(source_file, target_file, rows, entry):
                if _fits(source, source_length) and _fits(target, target_length):
                    kept += 1
                    yield _whole(source_file, source), _whole(target_file, target)
    if kept < listed:
        log.warning(
            "Left out %d of %d pairs in %s, where a side is empty or past the longest sequence.",
            *(listed - kept, listed, ", ".join(map(str, folders))),
        )


def _paired_files(entry: Line, folder: Path, target_folders: Sequence[Path]) -> tuple[Path, Path]:
    names = entry.text.split()[:-1]
    if len(names) == 1 and target_folders and folder not in target_folders:
        return folder / names[0], _find(names[0], target_folders, entry)
    if len(names) != 2:
        raise UserError(
            f"{entry.where} should be a source file, a target file and their number of rows: "
            f"{entry.text!r:.80}"
        )
    return _find(names[0], [folder, Path()], entry), _find(names[1], [*target_folders, folder, Path()], entry)


def _find(name: str, folders: Sequence[Path], entry: Line) -> Path:
    if found := next((folder / name for folder in folders if (folder / name).exists()), None):
        return found
    raise UserError(
        f"{entry.where} lists {name}, which is not in {' or '.join(str(f.absolute()) for f in folders)}."
        f"{mount_hint(folders[0] / name)}"
    )


def _aligned(source_file: Path, target_file: Path, rows: int, entry: Line) -> Iterator[tuple[Document, ...]]:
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


def _fits(document: Document, length: int) -> bool:
    return 0 < len(document.text.split(None, length)) <= length


def _whole(path: Path, document: Document) -> Passage:
    return Passage(path, document.stop - len(document.text), document.stop)


def _documents(path: Path, rows: int, entry: Line) -> Iterator[Document]:
    """The lines that are not empty. The count in meta.dat may include the empty ones."""
    found = 0
    try:
        with regular(path).open("rb") as file:
            for line in read_lines(path):
                found += 1
                has_mark = os.pread(file.fileno(), len(BOM_UTF8), line.offset) == BOM_UTF8
                text = _without_marks(line.text.encode())
                yield Document(line.number, line.offset + has_mark * len(BOM_UTF8) + len(text), text)
        if rows != found and not found < rows <= count_lines(path):
            raise miscounted(entry, path, rows, found)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.{mount_hint(path)}") from None


def _without_marks(text: bytes) -> bytes:
    """Byte order marks become as many bytes of space, so that places in the file still hold."""
    return text.replace(BOM_UTF8, b" " * len(BOM_UTF8))
