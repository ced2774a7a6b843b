"""The lines of UTF-8 text files, in order or by number, with errors that name the file and the line."""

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
MAX_MARKS = 1 << 20
BLANK = " \t"


class Line(NamedTuple):
    path: Path
    number: int
    offset: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.number}"


def read_lines(path: Path, blank: str = BLANK, offset: int = 0, number: int = 1) -> Iterator[Line]:
    """The lines from byte `offset` on, without their ends. Those made only of `blank` are left out."""
    try:
        with regular(path).open("rb") as raw:
            raw.seek(offset)
            # One character a byte, so that lengths add up to offsets whatever ends the lines.
            with io.TextIOWrapper(raw, "latin-1", newline="") as file:
                while part := file.readline(MAX_LINE_BYTES):
                    if len(part) == MAX_LINE_BYTES:
                        raise UserError(f"{path}, line {number} is past the limit of {len(part):,} bytes.")
                    if "\0" in part:
                        raise UnicodeError
                    if (text := part.encode("latin-1").decode("utf-8-sig").rstrip("\r\n")).strip(blank):
                        yield Line(path, number, offset, text)
                    offset, number = offset + len(part), number + 1
    except UnicodeError:
        raise UserError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.{mount_hint(path)}") from None


def count_lines(path: Path) -> int:
    """The blank ones too."""
    with path.open(encoding="latin-1") as file:
        return sum(1 for _ in file)


class IndexedLines:
    """The lines of several files as one sequence, without blank lines and each file's first `skip`.

    The place of every n-th line is kept, and n doubles whenever there are too many, so memory is bounded.
    """

    def __init__(self, paths: Sequence[Path], skip: int = 0, blank: str = BLANK) -> None:
        self.paths, self._blank = list(paths), blank
        self.counts: list[int] = []
        self._starts, self._stride = [0], 1
        self._marks: list[tuple[array[int], array[int]]] = []
        for path in paths:
            self._scan(path, skip)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Line:
        index = range(len(self))[index]
        file = bisect_right(self._starts, index) - 1
        mark, further = divmod(index - self._starts[file], self._stride)
        offsets, numbers = self._marks[file]
        lines = read_lines(self.paths[file], self._blank, offsets[mark], numbers[mark])
        if (line := next(islice(lines, further, None), None)) is None:
            raise UserError(f"{self.paths[file]} became shorter during the run. Restore it, and resume.")
        return line

    def _scan(self, path: Path, skip: int) -> None:
        offsets, numbers, count = array("q"), array("q"), 0
        self._marks.append((offsets, numbers))
        for line in islice(read_lines(path, self._blank), skip, None):
            if len(self) + count >= MAX_MARKS * self._stride:
                self._thin_out()
            if count % self._stride == 0:
                offsets.append(line.offset)
                numbers.append(line.number)
            count += 1
        self.counts.append(count)
        self._starts.append(len(self) + count)

    def _thin_out(self) -> None:
        self._stride *= 2
        for offsets, numbers in self._marks:
            del offsets[1::2], numbers[1::2]
