"""CSV and TSV files with a header, read a row at a time. A cell is parsed, never evaluated."""

import ast
import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from csrun.errors import UserError
from modelzoo.transformers.data_processing.reading.text_lines import (
    MAX_LINE_BYTES,
    IndexedLines,
    Line,
    read_lines,
)

EMPTY_ROW = ' \t,;"'  # all that a spreadsheet writes for a row without values

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_STRINGS = re.compile(rf"[\[(]\s*+(?:{_STRING}\s*+,?+\s*+)*+[\])]")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class Row:
    line: Line
    cells: dict[str, str]

    def fault(self, column: str, rule: str) -> UserError:
        return UserError(f"{self.line.where}: {column} is {self.cells[column]!r:.60}, but it should {rule}.")

    def floats(self, column: str) -> np.ndarray:
        """One number, or a list of them."""
        text = self.cells[column]
        is_list = text[:1] + text[-1:] in ("[]", "()")
        try:
            values = np.array(text[1:-1].replace(",", " ").split() if is_list else [text], np.float64)
            if np.isfinite(values).all():
                return values
        except ValueError:
            pass
        raise self.fault(column, "be a number, or a list such as [1, 0]")

    def integers(self, column: str, limit: int, count: int | None = None, hint: str = "") -> np.ndarray:
        """`count` whole numbers from 0 to below `limit`."""
        truth = {"false": 0.0, "true": 1.0}.get(self.cells[column].lower())
        values = self.floats(column) if truth is None else np.array([truth])
        if count is not None and len(values) != count:
            raise self.fault(column, f"have {count} value{'s' * (count != 1)}, not {len(values)}")
        if (wrong := values[(values < 0) | (values >= limit) | (values % 1 != 0)]).size:
            raise self.fault(column, f"hold whole numbers from 0 to {limit - 1}{hint}, not {wrong[0]:.10g}")
        return values.astype(np.int32)

    def strings(self, column: str) -> list[str]:
        try:
            if _STRINGS.fullmatch(self.cells[column]):
                literals = re.findall(_STRING, self.cells[column])
                return [ast.literal_eval(text) if "\\" in text else text[1:-1] for text in literals]
        except (SyntaxError, ValueError):  # a broken escape
            pass
        raise self.fault(column, "be a list of quoted tokens, such as ['[CLS]', 'a', '[SEP]']")


@dataclass(frozen=True)
class Header:
    delimiter: str
    is_quoted: bool
    width: int
    places: dict[str, int]

    @classmethod
    def read(cls, path: Path, columns: Sequence[str], hint: str = "") -> "Header":
        """Commas, tabs or semicolons set the columns apart. Their names may have any letter case."""
        if (line := next(read_lines(path, EMPTY_ROW), None)) is None:
            raise UserError(f"{path} is empty. It should start with the header {', '.join(columns)}.")
        delimiter = max(",\t;", key=line.text.count)
        names = [name.strip(' "').lower() for name in line.text.rstrip(EMPTY_ROW).split(delimiter)]
        for column in columns:
            if names.count(column) != 1:
                raise UserError(
                    f"{line.where} should be a header with one column named {column}, but it is "
                    f"{line.text!r:.100}.{hint}"
                )
        places = {column: names.index(column) for column in columns}
        return cls(delimiter, line.text.startswith('"'), len(names), places)

    def parse(self, line: Line) -> Row:
        cells = self._split(line)
        if len(cells) < self.width or self._spills(cells):
            raise UserError(
                f"{line.where} has {len(cells)} cells, but the header has {self.width}. Keep each row on one "
                f"line, and put quotes around a cell that holds {self.delimiter!r}."
            )
        return Row(line, {column: cells[place].strip() for column, place in self.places.items()})

    def _spills(self, cells: list[str]) -> bool:
        return any(map(str.strip, cells[self.width :]))

    def _split(self, line: Line) -> list[str]:
        cells = line.text.split("\t")
        if self.delimiter == "\t" and not self.is_quoted and not self._spills(cells):
            # In GLUE's files a quotation mark is text. Only a spreadsheet's doubles those inside a cell.
            return [
                cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED.fullmatch(cell) else cell
                for cell in cells
            ]
        csv.field_size_limit(MAX_LINE_BYTES)
        # A quote that is still open at the end of the line takes the second one in.
        cells, *rest = csv.reader([line.text, "-"], delimiter=self.delimiter, skipinitialspace=True)
        if not rest:
            raise UserError(f"{line.where} ends inside quotes. Keep each row whole, and on one line.")
        return cells


class Table:
    """The rows of several files, by number."""

    def __init__(self, lines: IndexedLines, columns: Sequence[str], hint: str = "") -> None:
        self._lines = lines
        self._headers = {path: Header.read(path, columns, hint) for path in lines.paths}

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        line = self._lines[index]
        return self._headers[line.path].parse(line)

    def rows(self, per_file: int | None = None) -> Iterator[Row]:
        for path, header in self._headers.items():
            yield from map(header.parse, islice(read_lines(path, EMPTY_ROW), 1, per_file and per_file + 1))
