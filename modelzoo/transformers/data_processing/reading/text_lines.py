"""Reads lines of UTF-8 files, in order or by index, with errors that name the file and the line."""

import io
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import regular

MAX_LINE_BYTES = 1 << 24
MAX_INDEX_ENTRIES = 1 << 20
BLANK = " \t"


class TextLine(NamedTuple):
    path: Path
    number: int
    offset: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.number}"


def read_lines(path: Path, blank: str = BLANK, offset: int = 0, number: int = 1) -> Iterator[TextLine]:
    """Yield the lines from byte `offset` on, without newlines. Skip lines of only `blank` characters."""
    try:
        with regular(path).open("rb") as raw:
            raw.seek(offset)
            # latin-1 maps each byte to one character, so a line's length is its size in bytes.
            with io.TextIOWrapper(raw, "latin-1", newline="") as file:
                while part := file.readline(MAX_LINE_BYTES):
                    if len(part) == MAX_LINE_BYTES:
                        raise UserError(f"{path}, line {number} is past the limit of {len(part):,} bytes.")
                    if "\0" in part:
                        raise UnicodeError
                    text = part.encode("latin-1").decode("utf-8-sig").rstrip("\r\n")
                    if text.strip(blank):
                        yield TextLine(path, number, offset, text)
                    offset, number = offset + len(part), number + 1
    except UnicodeError:
        raise UserError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.{mount_hint(path)}") from None


def count_lines(path: Path) -> int:
    """Count all lines, including the blank ones."""
    with path.open(encoding="latin-1") as file:
        return sum(1 for _ in file)


class IndexedLines:
    """The non-blank lines of several files as one sequence, without each file's first `skip` lines.

    The index stores the offset of every n-th line. To bound its memory, n doubles whenever it is full.
    """

    def __init__(self, paths: Sequence[Path], skip: int = 0, blank: str = BLANK) -> None:
        self.paths, self._blank = list(paths), blank
        self.counts: list[int] = []
        self._starts, self._stride = [0], 1
        self._index: list[tuple[array[int], array[int]]] = []
        for path in paths:
            self._scan(path, skip)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> TextLine:
        index = range(len(self))[index]
        file = bisect_right(self._starts, index) - 1
        entry, lines_after = divmod(index - self._starts[file], self._stride)
        offsets, numbers = self._index[file]
        lines = read_lines(self.paths[file], self._blank, offsets[entry], numbers[entry])
        if (line := next(islice(lines, lines_after, None), None)) is None:
            raise UserError(f"{self.paths[file]} became shorter during the run. Restore it, and resume.")
        return line

    def _scan(self, path: Path, skip: int) -> None:
        offsets, numbers, count = array("q"), array("q"), 0
        self._index.append((offsets, numbers))
        for line in islice(read_lines(path, self._blank), skip, None):
            if len(self) + count >= MAX_INDEX_ENTRIES * self._stride:
                self._halve_index()
            if count % self._stride == 0:
                offsets.append(line.offset)
                numbers.append(line.number)
            count += 1
        self.counts.append(count)
        self._starts.append(len(self) + count)

    def _halve_index(self) -> None:
        self._stride *= 2
        for offsets, numbers in self._index:
            del offsets[1::2], numbers[1::2]
