"""Reads documents as a stream of text chunks, so that a text file may have any length."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .records import CHUNK_LENGTH, OnRead, RecordReader

log = logging.getLogger(__name__)

# Where to end a chunk, best first. Tokenizers start a new token at the space before a word, so a cut there
# does not change the tokens.
_CUT_POINTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))

TextChunk = str | None  # None marks the end of a document


@dataclass(frozen=True, kw_only=True)
class DocumentReader(RecordReader):
    """A text file is one document. Any other data has one in each record."""

    key: str = "text"
    keep_empty_lines: bool = False
    ends_empty_documents: bool = False  # for a reader that counts them

    def chunks(self, path: Path, on_read: OnRead) -> Iterator[TextChunk]:
        documents: Iterable[Iterable[str]]
        if self.format_of(path) == "text":
            documents = [self._plain_text(self.lines(path, CHUNK_LENGTH, on_read))]
        else:
            documents = ([record.text(self.key, "--jsonl_key")] for record in self.records(path, on_read))
        count = 0
        for document in documents:
            before = count
            for chunk in _rechunk(document):
                count += 1
                yield chunk
            if count > before or self.ends_empty_documents:
                yield None
        if not count:
            log.warning("%s holds no text.", path)

    def _plain_text(self, lines: Iterable[tuple[int, str]]) -> Iterator[str]:
        inside_line = False
        for _, part in lines:
            if part and (inside_line or self.keep_empty_lines or part.strip() or len(part) == CHUNK_LENGTH):
                inside_line = part[-1] != "\n"
                yield part
        if inside_line:
            yield "\n"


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
