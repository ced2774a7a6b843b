"""Reads CSV and TSV files with a header, one row at a time. A cell is parsed, never evaluated."""

import ast
import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from csrun.errors import UserError

from .text_lines import MAX_LINE_BYTES, IndexedLines, TextLine, read_lines

EMPTY_ROW = ' \t,;"'  # the characters that a spreadsheet writes for an empty row

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_STRINGS = re.compile(rf"[\[(]\s*+(?:{_STRING}\s*+,?+\s*+)*+[\])]")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class TableRow:
    line: TextLine
    cells: dict[str, str]

    def fault(self, column: str, rule: str) -> UserError:
        return UserError(f"{self.line.where}: {column} is {self.cells[column]!r:.60}, but it should {rule}.")

    def floats(self, column: str) -> np.ndarray:
        """Parse a cell that holds one number or a list of numbers."""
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
        """Parse a cell that holds `count` integers in range(limit). "true" and "false" are 1 and 0."""
        boolean = {"false": 0.0, "true": 1.0}.get(self.cells[column].lower())
        values = self.floats(column) if boolean is None else np.array([boolean])
        if count is not None and len(values) != count:
            noun = "value" if count == 1 else "values"
            raise self.fault(column, f"have {count} {noun}, not {len(values)}")
        wrong = values[(values < 0) | (values >= limit) | (values % 1 != 0)]
        if wrong.size:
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
class TableHeader:
    """The layout of one file, as its first line gives it. It parses the file's other lines."""

    delimiter: str
    is_quoted: bool
    width: int
    column_indices: dict[str, int]

    @classmethod
    def read(cls, path: Path, columns: Sequence[str], hint: str = "") -> "TableHeader":
        """Read the header. The delimiter is a comma, a tab or a semicolon. Names may be in any case."""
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
        column_indices = {column: names.index(column) for column in columns}
        return cls(delimiter, line.text.startswith('"'), len(names), column_indices)

    def parse(self, line: TextLine) -> TableRow:
        cells = self._split(line)
        if len(cells) < self.width or self._has_extra_cells(cells):
            raise UserError(
                f"{line.where} has {len(cells)} cells, but the header has {self.width}. Keep each row on one "
                f"line, and put quotes around a cell that holds {self.delimiter!r}."
            )
        return TableRow(line, {column: cells[index].strip() for column, index in self.column_indices.items()})

    def _has_extra_cells(self, cells: list[str]) -> bool:
        return any(map(str.strip, cells[self.width :]))

    def _split(self, line: TextLine) -> list[str]:
        cells = line.text.split("\t")
        if self.delimiter == "\t" and not self.is_quoted and not self._has_extra_cells(cells):
            # GLUE's files do not quote cells. So unquote only a cell with doubled quotation marks inside,
            # which is how a spreadsheet writes one.
            return [
                cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED.fullmatch(cell) else cell
                for cell in cells
            ]
        csv.field_size_limit(MAX_LINE_BYTES)
        # Parse a dummy second line too. If it is swallowed, the first line ended inside quotes.
        cells, *rest = csv.reader([line.text, "-"], delimiter=self.delimiter, skipinitialspace=True)
        if not rest:
            raise UserError(f"{line.where} ends inside quotes. Keep each row whole, and on one line.")
        return cells


class Table:
    """The rows of several files as one sequence."""

    def __init__(self, lines: IndexedLines, columns: Sequence[str], hint: str = "") -> None:
        self._lines = lines
        self._headers = {path: TableHeader.read(path, columns, hint) for path in lines.paths}

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> TableRow:
        line = self._lines[index]
        return self._headers[line.path].parse(line)

    def rows(self, per_file: int | None = None) -> Iterator[TableRow]:
        stop = None if per_file is None else per_file + 1
        for path, header in self._headers.items():
            yield from map(header.parse, islice(read_lines(path, EMPTY_ROW), 1, stop))
