"""A folder of text files listed in meta.dat, which has a file's name and its number of rows on each line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from modelzoo.transformers.data_processing.reading.description import check_version
from modelzoo.transformers.data_processing.reading.text_lines import (
    BLANK,
    IndexedLines,
    Line,
    count_lines,
    read_lines,
)

META_FILE = "meta.dat"


def read_meta(folder: Path) -> dict[Path, tuple[int, Line]]:
    """Each listed file, with its number of rows and the line that says so."""
    check_version(folder)
    if not os.path.lexists(meta := folder / META_FILE):
        inner = sorted(path.parent for path in folder.glob(f"[!.]*/{META_FILE}"))
        raise UserError(
            f"There is no {META_FILE} in {folder.absolute()}.{mount_hint(folder)} Name a folder that has one"
            f"{f', such as {inner[-1]}' if inner else ''}, or make one with the model's prepare_data.py."
        )
    files: dict[Path, tuple[int, Line]] = {}
    for line in read_lines(meta):
        *name, rows = line.text.strip().rsplit(maxsplit=1) or [""]
        if not name or not rows.isdecimal() or len(rows) > 18:
            raise UserError(f"{line.where} should be a file's name and its number of rows: {line.text!r:.80}")
        if (path := folder / name[0]) in files:
            raise UserError(f"{line.where} lists {name[0]} a second time. Remove one of the lines.")
        files[path] = int(rows), line
    if not files:
        raise UserError(f"{meta} lists no file. Make the data set again.")
    return files


def index_rows(folders: Sequence[Path], header: bool = False, blank: str = BLANK) -> IndexedLines:
    """The rows of all the listed files. Each file is read once here, and checked against its count."""
    listed = [item for folder in folders for item in read_meta(folder).items()]
    lines = IndexedLines([path for path, _ in listed], int(header), blank)
    for (path, (rows, entry)), found in zip(listed, lines.counts, strict=True):
        if rows != found and rows != count_lines(path) - header:
            raise miscounted(entry, path, rows, found)
    if not lines:
        raise UserError(f"The files in {', '.join(map(str, folders))} have no rows. Make the data set again.")
    return lines


def miscounted(entry: Line, path: Path, rows: int, found: int) -> UserError:
    return UserError(
        f"{entry.where} gives {path.name} {rows} rows, but it has {found}. Copy the file again or, if you "
        "changed it on purpose, correct the number."
    )


def write_meta(folder: Path, rows: Mapping[str, int]) -> None:
    """Write it after the files that it lists: a folder without it is not taken for a data set."""
    partial = folder / f".{META_FILE}.partial"
    partial.write_text("".join(f"{name} {count}\n" for name, count in rows.items()), encoding="utf-8")
    partial.replace(folder / META_FILE)
