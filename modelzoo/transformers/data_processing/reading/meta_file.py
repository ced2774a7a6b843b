"""The two files that describe a folder of text data, for BERT, its classifier and T5.

Each line of meta.dat has a data file's name and its number of rows. data_params.json is optional, and has the
version of the format.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import read_json

from ..hdf5_layout import PARAMS_FILE
from .text_lines import BLANK, IndexedLines, TextLine, count_lines, read_lines

META_FILE = "meta.dat"
VERSION = 1


def read_meta(folder: Path) -> dict[Path, tuple[int, TextLine]]:
    """Map each listed file to its number of rows and its line in meta.dat."""
    check_version(folder)
    if not os.path.lexists(meta := folder / META_FILE):
        inner = sorted(path.parent for path in folder.glob(f"[!.]*/{META_FILE}"))
        raise UserError(
            f"There is no {META_FILE} in {folder.absolute()}.{mount_hint(folder)} Name a folder that has one"
            f"{f', such as {inner[-1]}' if inner else ''}, or make one with the model's prepare_data.py."
        )
    files: dict[Path, tuple[int, TextLine]] = {}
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
    """Index the rows of all listed files. This reads each file once, and checks its number of rows."""
    listed = [item for folder in folders for item in read_meta(folder).items()]
    header_lines = 1 if header else 0
    lines = IndexedLines([path for path, _ in listed], header_lines, blank)
    for (path, (rows, entry)), found in zip(listed, lines.counts, strict=True):
        if rows != found and rows != count_lines(path) - header_lines:  # the count may include blank lines
            raise row_count_error(entry, path, rows, found)
    if not lines:
        raise UserError(f"The files in {', '.join(map(str, folders))} have no rows. Make the data set again.")
    return lines


def row_count_error(entry: TextLine, path: Path, rows: int, found: int) -> UserError:
    return UserError(
        f"{entry.where} gives {path.name} {rows} rows, but it has {found}. Copy the file again or, if you "
        "changed it on purpose, correct the number."
    )


def write_meta(folder: Path, rows: Mapping[str, int]) -> None:
    text = "".join(f"{name} {count}\n" for name, count in rows.items())
    (folder / META_FILE).write_text(text, encoding="utf-8")


def write_data_params(folder: Path, **fields: Any) -> None:
    (folder / PARAMS_FILE).write_text(json.dumps({"version": VERSION, **fields}, indent=2) + "\n")


def check_version(folder: Path) -> None:
    """Refuse data of another version. A missing or unreadable file passes, as other tools write none."""
    try:
        version = read_json(folder / PARAMS_FILE).get("version", VERSION)
    except UserError:
        return
    if version != VERSION:
        raise UserError(
            f"{folder} has data of version {version!r:.20}, but this csrun reads {VERSION}. Upgrade it."
        )
