"""Finds the files of a data set, and tells their formats by both name and content."""

import csv
import gzip
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import expanded, regular

from ..hdf5_layout import PARAMS_FILE
from .output_dir import VOCABULARY_FILE

log = logging.getLogger(__name__)

FORMATS = ("text", "jsonl", "json", "csv", "parquet")
_BY_SUFFIX = {
    **dict.fromkeys([".txt", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
}
_GZIP, _ZSTD, _PARQUET = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1"
_ARCHIVES = {b"PK\x03\x04": "a zip file or a spreadsheet", b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz"}
_ABOUT_THE_DATA = re.compile(r"(readme|license)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_COLUMN_NAME = re.compile(r"[^\W\d][\w-]*( [\w-]+){0,2}")
_SNIFFED_BYTES = 1 << 16


def need(package: str, purpose: object) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise UserError(f"{purpose} needs {package.partition('.')[0]}. Install csrun's hf extra.") from None


def find_files(inputs: Sequence[Path]) -> tuple[list[Path], int]:
    """Return the data among and under `inputs`, and its size in bytes. A hub name stays a path."""
    files = []
    try:
        for path in map(expanded, inputs):
            if path.is_dir() and not _is_saved_dataset(path):
                files += _files_in(path)
            elif path.is_file() or path.is_dir() or _is_hub_name(path):
                files.append(path)
            else:
                raise UserError(f"There is no file or folder {path}.{mount_hint(path)}")
        return files, sum(path.stat().st_size for path in files if path.is_file())
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def format_of(path: Path, encoding: str = "utf-8") -> str:
    """Return one of FORMATS, or "datasets" for a `save_to_disk` folder or a hub name."""
    if not path.is_file():
        return "datasets"
    with open_unpacked(path) as (_, content):
        start = content.read(_SNIFFED_BYTES)
    if start.startswith(_PARQUET):
        return "parquet"
    if kind := next((kind for magic, kind in _ARCHIVES.items() if start.startswith(magic)), None):
        raise UserError(f"{path} is {kind}. Unpack or export it, or compress it with gzip or zstd.")
    if start[257:262] == b"ustar":
        raise UserError(f"{path} is a tar archive. Unpack it, and name the folder.")
    text, named = start.decode(encoding, "replace").lstrip("\ufeff \t\r\n"), _BY_SUFFIX.get(_suffix(path))
    if re.match(r'\[\s*\{\s*"', text):
        return "json"
    if _starts_with_json_object(text):
        return "jsonl"
    if named in (None, "text"):
        return "csv" if _looks_like_a_table(text) else "text"
    return named


@contextmanager
def open_unpacked(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """Yield the file and its content, which is decompressed if it is gzip or zstd."""
    try:
        with regular(path).open("rb") as raw:
            start, content = raw.peek(4), raw
            if start.startswith(_ZSTD):
                content = need("pyarrow", path).CompressedInputStream(raw, "zstd")
            elif start.startswith(_GZIP) or path.suffix.lower() == ".gz":
                content = gzip.GzipFile(fileobj=raw)  # type: ignore[assignment]
            yield raw, content
    except (EOFError, zlib.error, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {path}: {error.strerror}.{mount_hint(path)}") from None
        raise UserError(f"{path} is truncated, damaged or not compressed ({error}). Copy it again.") from None


def delimiter_of(header: str) -> str:
    return max(",\t;", key=header.count)


def _starts_with_json_object(text: str) -> bool:
    first, newline, _ = text.partition("\n")
    may_be_cut_short = not newline and len(text) > _SNIFFED_BYTES // 8
    if may_be_cut_short or first.strip() == "{":
        return bool(re.match(r'\{\s*"[^"]*"\s*:', text))
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(first), dict)
    return False


def _looks_like_a_table(text: str) -> bool:
    """Whether a header of short names is followed by rows with as many cells."""
    lines = text.splitlines(keepends=True)
    with suppress(csv.Error, ValueError, IndexError):
        header, *rows = filter(None, csv.reader(lines[:200], delimiter=delimiter_of(lines[0])))
        has_names = all(map(_COLUMN_NAME.fullmatch, header if header[0] else header[1:]))
        return len(header) > 1 and has_names and {len(row) for row in rows[:-1] or rows} == {len(header)}
    return False


def _is_saved_dataset(folder: Path) -> bool:
    is_one_split = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    return is_one_split or (folder / "dataset_dict.json").exists()


def _is_hub_name(path: Path) -> bool:
    return bool(_HUB_NAME.fullmatch(str(path))) and not (path.parent.exists() or _suffix(path) in _BY_SUFFIX)


def _files_in(folder: Path) -> list[Path]:
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not (_is_searchable_folder(path) or path.name == PARAMS_FILE or path.suffix == ".h5")
    ]
    files = list(filter(_is_data, visible))
    data = [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if data != files and any(format_of(path) != "text" for path in data):
        files = data  # among plain texts a README is one more, but among records it describes them
    others = sorted(set(visible) - set(files))
    if not files or (others and not data):
        raise UserError(
            f"{folder} has no {', '.join(_BY_SUFFIX)} files of data. Name other files one by one."
        )
    if others:
        log.warning(
            "Left out %d file(s) of other kinds, or linked or unreadable folder(s), such as %s.",
            len(others),
            max(others, key=Path.is_dir),
        )
    return files


def _is_searchable_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)


def _is_data(path: Path) -> bool:
    """Whether to read this file. A vocabulary that an earlier run wrote among the inputs is skipped."""
    if path.is_dir() or path.name == VOCABULARY_FILE:
        return False
    if _suffix(path) or not path.is_file():
        return _suffix(path) in _BY_SUFFIX
    with suppress(UserError):
        return format_of(path) != "text"  # such as part-00000
    return False


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst|zstd)$", "", path.name.lower())).suffix
