"""Reads text and JSON Lines files as a stream of text chunks, so that memory use is bounded."""

import gzip
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.user_input.files import expanded, regular

from ..hdf5_layout import PARAMS_FILE
from .output_dir import VOCABULARY_FILE

log = logging.getLogger(__name__)

CHUNK_LENGTH = 1 << 16
MAX_JSON_LINE = 1 << 26
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".txt", ".md", ".rst", *JSON_SUFFIXES)

_UNDECODED = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Where to end a chunk, best first. Tokenizers start a new token at the space before a word, so a cut there
# does not change the tokens.
_CUT_POINTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))

TextChunk = str | None  # None marks the end of a document


def find_files(inputs: Sequence[Path]) -> tuple[list[Path], int]:
    """Return the text files among and under `inputs`, and their total size in bytes."""
    files = []
    try:
        for path in map(expanded, inputs):
            if path.is_dir():
                files += _files_in(path)
            elif path.is_file():
                files.append(path)
            else:
                raise UserError(f"There is no file or folder {path}.{mount_hint(path)}")
        return files, sum(path.stat().st_size for path in files)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _files_in(folder: Path) -> list[Path]:
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not (_is_searchable_folder(path) or path.name == PARAMS_FILE or path.suffix == ".h5")
    ]
    if not (files := list(filter(_is_text, visible))):
        raise UserError(f"{folder} has no {', '.join(_SUFFIXES)} files. Name other files one by one.")
    if others := list(filterfalse(_is_text, visible)):
        log.warning(
            "Left out %d file(s) of other kinds, or linked or unreadable folder(s), such as %s.",
            len(others),
            max(others, key=Path.is_dir),
        )
    return files


def _is_searchable_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)


def _is_text(path: Path) -> bool:
    """Whether to read this file. A vocabulary that an earlier run wrote among the inputs is skipped."""
    return _suffix(path) in _SUFFIXES and path.name != VOCABULARY_FILE and not path.is_dir()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class DocumentReader:
    """Reads documents. A text file is one document, and a JSON Lines file has one on each line."""

    format: str | None = None
    jsonl_key: str = "text"
    encoding: str = "utf-8"
    keep_empty_lines: bool = False

    def is_jsonl(self, path: Path) -> bool:
        return self.format == "jsonl" if self.format else _suffix(path) in JSON_SUFFIXES

    def chunks(self, path: Path, on_read: Callable[[int], None]) -> Iterator[TextChunk]:
        """Yield the file's text in chunks. `on_read` is called with the number of newly read bytes."""
        if self.is_jsonl(path):
            lines = self._lines(path, MAX_JSON_LINE, on_read)
            documents: Iterable[Iterable[str]] = (
                [self._text_of(line, f"{path}, line {number}")] for number, line in lines if line.strip()
            )
        else:
            documents = [self._plain_text(self._lines(path, CHUNK_LENGTH, on_read))]
        count = 0
        for document in documents:
            before = count
            for chunk in _rechunk(document):
                count += 1
                yield chunk
            if count > before:
                yield None
        if not count:
            log.warning("%s holds no text.", path)

    def _lines(self, path: Path, limit: int, on_read: Callable[[int], None]) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. A line longer than `limit` is yielded in several parts."""
        number, reported, unreported = 1, 0, 0
        try:
            with regular(path).open("rb") as raw:
                unzipped = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
                with io.TextIOWrapper(unzipped, self.encoding, "surrogateescape") as text:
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
                "encoding with --encoding, such as cp1252 or utf-16. Compressed files should be *.gz."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is truncated, damaged or not gzip ({error}). Copy it again.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.{mount_hint(path)}") from None

    def _plain_text(self, lines: Iterable[tuple[int, str]]) -> Iterator[str]:
        inside_line = False
        for _, part in lines:
            if part and (inside_line or self.keep_empty_lines or part.strip() or len(part) == CHUNK_LENGTH):
                inside_line = part[-1] != "\n"
                yield part
        if inside_line:
            yield "\n"

    def _text_of(self, line: str, where: str) -> str:
        if len(line) >= MAX_JSON_LINE - 1:
            raise UserError(f"{where} is past the limit of {MAX_JSON_LINE:,} characters. Split the document.")
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}, column {error.pos + 1}"
            raise UserError(
                f"{where} is not valid JSON ({cause}). Each line should be one whole object; "
                "for plain text add --format text."
            ) from None
        if not isinstance(record, dict):
            raise UserError(f'{where} should be an object such as {{"{self.jsonl_key}": "..."}}.')
        if self.jsonl_key not in record:
            raise UserError(
                f"{where} has no key {self.jsonl_key!r}. Choose one of {list(record)[:20]} with --jsonl_key."
            )
        if not isinstance(text := record[self.jsonl_key], str):
            raise UserError(f"{where}: {self.jsonl_key!r} is {json.dumps(text):.40}, but it should be text.")
        if half := _SURROGATE.search(text):
            raise UserError(f"{where} has half of a character, {half[0]!a}. Repair or remove it.")
        return text


def _rechunk(parts: Iterable[str]) -> Iterator[str]:
    """Join `parts`, and cut the text between words into chunks of at most CHUNK_LENGTH characters."""
    pending: list[str] = []
    length = 0
    for part in parts:
        pending.append(part)
        length += len(part)
        if length > CHUNK_LENGTH:
            text, start = "".join(pending), 0
            while len(text) - start > CHUNK_LENGTH:
                cuts = (cut.match(text, start, start + CHUNK_LENGTH) for cut in _CUT_POINTS)
                end = next((cut.end() for cut in cuts if cut), start + CHUNK_LENGTH)
                yield text[start:end]
                start = end
            pending, length = [text[start:]], len(text) - start
    if length:
        yield "".join(pending)
