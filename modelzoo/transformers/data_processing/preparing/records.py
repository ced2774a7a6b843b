"""Reads any kind of data as a stream of records, so that memory use is bounded.

Text, JSON and CSV need only Python, and their errors name the line. The `datasets` library and its pyarrow
read the rest.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from csrun.errors import UserError
from csrun.user_input.messages import first_line

from .sources import delimiter_of, format_of, need, open_unpacked

CHUNK_LENGTH = 1 << 16
MAX_RECORD_LENGTH = 1 << 26

_UNDECODED = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROWS_AT_A_TIME = 256
_NO_DOCUMENT = (
    " For prompts with answers, set prompt_key and completion_key. If the file is plain text, set format to "
    "text. If it is not data, leave it out."
)

OnRead = Callable[[int], None]  # is told the number of newly read bytes


class Record(NamedTuple):
    """One JSON object or row. Its keys match in any letter case."""

    where: str
    fields: Mapping[str, Any]

    def find(self, *keys: str) -> str | None:
        """Return the record's spelling of the first of these keys that it has."""
        names = {name.strip().lower(): name for name in self.fields}
        found = (key if key in self.fields else names.get(key.lower()) for key in keys)
        return next(filter(None, found), None)

    def value(self, key: str, setting: str) -> Any:
        """`setting` is the flag or params key with which the user chooses `key`."""
        if (name := self.find(key)) is None:
            others = _NO_DOCUMENT if setting.endswith(("text_key", "jsonl_key")) else ""
            keys = [*self.fields][:20]
            raise UserError(f"{self.where} has no key {key!r}. Choose one of {keys} with {setting}.{others}")
        return self.fields[name]

    def text(self, key: str, setting: str) -> str:
        """A null is like an empty cell."""
        if (text := self.value(key, setting)) is None:
            return ""
        if not isinstance(text, str):
            shown = json.dumps(text, default=str)
            raise UserError(f"{self.where}: {key!r} is {shown:.40}, but it should be text.")
        if half := _SURROGATE.search(text):
            raise UserError(f"{self.where} has half of a character, {half[0]!a}. Repair or remove it.")
        return text


@dataclass(frozen=True, kw_only=True)
class RecordReader:
    format: str | None = None  # None tells it from each file
    encoding: str = "utf-8"
    split: str | None = None  # of a data set that has several

    def format_of(self, path: Path) -> str:
        return self.format if self.format and path.is_file() else format_of(path, self.encoding)

    def records(self, path: Path, on_read: OnRead = lambda _: None) -> Iterator[Record]:
        """A text file is one record, with the key `text`."""
        readers = {"text": self._text, "jsonl": self._json_lines, "json": self._json_array, "csv": self._csv}
        if read := readers.get(kind := self.format_of(path)):
            return read(path, on_read)
        return self._library_rows(path, _parquet_rows if kind == "parquet" else self._dataset_rows, on_read)

    def lines(self, path: Path, limit: int, on_read: OnRead) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. A line longer than `limit` is yielded in several parts."""
        number, reported, unreported = 1, 0, 0
        try:
            with (
                open_unpacked(path) as (raw, content),
                io.TextIOWrapper(content, self.encoding, "surrogateescape") as text,
            ):
                while line := text.readline(limit):
                    if bad := _UNDECODED.search(line):
                        raise UnicodeError(f"it has the byte {ord(bad[0]) % 256:#04x}")
                    yield number, line.removeprefix("\ufeff")
                    if line.endswith("\n"):
                        number += 1
                    unreported += len(line)
                    if unreported >= CHUNK_LENGTH:
                        on_read(raw.tell() - reported)
                        reported, unreported = raw.tell(), 0
                on_read(raw.tell() - reported)
        except UnicodeError as error:
            raise UserError(
                f"{path}, line {number} is not {self.encoding} text: {error}. Repair it, or name its "
                "encoding with --encoding or the key encoding, such as cp1252 or utf-16."
            ) from None

    def _text(self, path: Path, on_read: OnRead) -> Iterator[Record]:
        text = io.StringIO()
        for _, part in self.lines(path, CHUNK_LENGTH, on_read):
            _check_length(text.write(part) and text.tell(), path)
        yield Record(str(path), {"text": text.getvalue()})

    def _json_lines(self, path: Path, on_read: OnRead) -> Iterator[Record]:
        for number, line in self.lines(path, MAX_RECORD_LENGTH, on_read):
            if line.strip():
                _check_length(len(line), where := f"{path}, line {number}")
                try:
                    yield _as_record(json.loads(line), where)
                except (ValueError, RecursionError) as error:
                    at = (
                        f"{error.msg}, column {error.pos + 1}"
                        if isinstance(error, json.JSONDecodeError)
                        else error
                    )
                    raise UserError(
                        f"{where} is not valid JSON ({at}). Each line should be one whole object, or the "
                        "file one array of them; for plain text add --format text."
                    ) from None

    def _json_array(self, path: Path, on_read: OnRead) -> Iterator[Record]:
        parts, decoder = (part for _, part in self.lines(path, CHUNK_LENGTH, on_read)), json.JSONDecoder()
        text, start, number = "", 0, 1
        while True:
            where, before = f"{path}, record {number}", re.compile(r"\s*\[\s*" if number == 1 else r"\s*,\s*")
            try:
                if not (separator := before.match(text, start)):
                    raise ValueError("a comma or the closing bracket is missing")
                value, start = decoder.raw_decode(text, separator.end())
            except (ValueError, RecursionError) as error:  # or the rest of the record has not been read yet
                text, start = text[start:], 0
                _check_length(len(text), where)
                if more := _at_least(max(len(text), CHUNK_LENGTH), parts):
                    text += more
                    continue
                if "".join(text.split()) == ("[]" if number == 1 else "]"):
                    return
                raise UserError(f"{where} is not valid JSON ({getattr(error, 'msg', error)}).") from None
            yield _as_record(value, where)
            number += 1

    def _csv(self, path: Path, on_read: OnRead) -> Iterator[Record]:
        numbered = self.lines(path, MAX_RECORD_LENGTH, on_read)
        is_empty = re.compile(r'[\s,;"]*|sep=.\s*').fullmatch  # as spreadsheets write
        if not (first := next((each for each in numbered if not is_empty(each[1])), None)):
            return
        lines, delimiter = itertools.chain([first[1]], (line for _, line in numbered)), delimiter_of(first[1])
        if delimiter not in first[1] and ".tsv" in path.name.lower():  # it has one column
            delimiter = "\t"
        csv.field_size_limit(MAX_RECORD_LENGTH)
        # Tab-separated files seldom quote their cells, and a text may start with a quotation mark.
        is_quoted = delimiter != "\t" or first[1].startswith('"')
        rows = csv.reader(
            lines,
            delimiter=delimiter,
            strict=True,
            skipinitialspace=f"{delimiter} " in first[1],
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        )
        where = f"{path}, line {first[0]}"
        try:
            header = _without_empty_end(next(rows))
            where = f"{path}, line {first[0] + rows.line_num}"
            for cells in rows:
                if filled := _without_empty_end(cells):
                    if len(filled) > len(header) or len(cells) < len(header):
                        raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
                    yield Record(
                        where, dict(zip(header, cells if is_quoted else map(_unquoted, cells), strict=False))
                    )
                where = f"{path}, line {first[0] + rows.line_num}"
        except csv.Error as error:
            raise UserError(
                f"{where} is not a row of the table: {error}. Put quotes around a cell that holds "
                f"{delimiter!r} or a line break, and double the quotes inside it."
                + ("" if is_quoted else " With tabs, that needs quotes around the header's names too.")
            ) from None

    def _library_rows(self, path: Path, rows_of: Callable[[Path], Any], on_read: OnRead) -> Iterator[Record]:
        try:
            for number, row in enumerate(rows_of(path), start=1):
                yield Record(f"{path}, row {number}", row)
        except UserError:
            raise
        except Exception as error:  # the libraries raise many types of exception
            what = (
                f"Cannot read {path}" if path.exists() else f"{path} is no file, and no data set on the hub"
            )
            raise UserError(f"{what}: {first_line(error)}") from None
        on_read(path.stat().st_size if path.is_file() else 0)

    def _dataset_rows(self, path: Path) -> Any:
        datasets = need("datasets", path)
        found = datasets.load_from_disk(str(path)) if path.exists() else datasets.load_dataset(str(path))
        if isinstance(found, Mapping):
            if (split := self.split or (next(iter(found)) if len(found) == 1 else None)) not in found:
                raise UserError(
                    f"{path} has the splits {', '.join(found)}. Choose one with --split or the key split."
                )
            found = found[split]
        return _with_class_names(found, found.features.arrow_schema)


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    with need("pyarrow.parquet", path).ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(_ROWS_AT_A_TIME, use_threads=False):
            yield from _with_class_names(batch.to_pylist(), file.schema_arrow)


def _with_class_names(rows: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """The `datasets` library stores a class as a number, or -1 for none, and the names in the schema."""
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    classes = {key: dict(enumerate(kind["names"])) for key, kind in features.items() if "names" in kind}
    for row in rows:
        yield row | {key: names.get(row[key]) for key, names in classes.items() if key in row}


def _as_record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{where} should be an object such as {{"text": "..."}}.')
    return Record(where, value)


def _check_length(length: int, where: object) -> None:
    if length >= MAX_RECORD_LENGTH - 1:
        raise UserError(f"{where} is past the limit of {MAX_RECORD_LENGTH:,} characters. Split the document.")


def _at_least(length: int, parts: Iterator[str]) -> str:
    text = io.StringIO()
    while text.tell() < length and (part := next(parts, None)) is not None:
        text.write(part)
    return text.getvalue()


def _without_empty_end(cells: Sequence[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(cells)))[::-1]


def _unquoted(cell: str) -> str:
    """A spreadsheet quotes a cell that has quotation marks, and doubles those."""
    return cell[1:-1].replace('""', '"') if '""' in cell and re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell
