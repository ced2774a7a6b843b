"""Writes a data set of CSV or TSV files that is whole or is refused."""

import csv
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from csrun.errors import UserError
from modelzoo.transformers.data_processing.reading.description import describe
from modelzoo.transformers.data_processing.reading.meta_file import write_meta

ROWS_PER_FILE = 50_000


@contextmanager
def replacing(output_dir: Path, patterns: Sequence[str], force: bool) -> Iterator[Path]:
    """Yield a hidden folder, whose files then replace those in `output_dir` that match `patterns`.

    Old files go in the order of the patterns and new ones come in the reverse, so a file that marks a
    complete data set should be named first.
    """

    def matching(folder: Path) -> list[Path]:
        return [path for pattern in patterns for path in sorted(folder.glob(pattern))]

    def older() -> list[Path]:
        if (paths := matching(output_dir)) and not force:
            raise UserError(
                f"{output_dir} already holds data, such as {paths[0]}. Choose another folder, or replace it "
                "with --force."
            )
        return paths

    try:
        older()
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_dir) as hidden:
            yield Path(hidden)
            for path in (new := matching(Path(hidden))):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            for path in older():  # again, as another run may have finished meanwhile
                path.unlink()
            for path in reversed(new):
                (target := output_dir / path.relative_to(hidden)).parent.mkdir(exist_ok=True)
                path.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write to {output_dir}: {error.strerror}.") from None


class CSVWriter:
    """A folder of CSV files and their meta.dat."""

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
