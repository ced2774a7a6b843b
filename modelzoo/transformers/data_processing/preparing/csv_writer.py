"""Writes rows as a folder of CSV files with a meta.dat."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from modelzoo.transformers.data_processing.reading.description import describe
from modelzoo.transformers.data_processing.reading.meta_file import write_meta

ROWS_PER_FILE = 50_000


class CSVWriter:
    def __init__(self, folder: Path, columns: Sequence[str]) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._columns = folder, columns
        self._rows: dict[str, int] = {}
        self._file: TextIO | None = None
        self.size = 0

    def add(self, cells: Sequence[Any]) -> None:
        name = f"examples_{self.size // ROWS_PER_FILE:06}.csv"
        if name not in self._rows:
            self.close()
            self._file = (self._folder / name).open("w", encoding="utf-8", newline="")
            self._writer = csv.writer(self._file, lineterminator="\n")
            self._writer.writerow(self._columns)
        self._writer.writerow(cells)
        self._rows[name] = self._rows.get(name, 0) + 1
        self.size += 1

    def finish(self, **facts: Any) -> None:
        self.close()
        describe(self._folder, n_examples=self.size, **facts)
        write_meta(self._folder, self._rows)

    def close(self) -> None:
        if self._file:
            self._file.close()
