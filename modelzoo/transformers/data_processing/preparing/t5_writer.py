"""Writes T5's data: a text file of space-separated tokens with one document per line, and a meta.dat."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path

from modelzoo.transformers.data_processing.reading.meta_file import write_meta

TEXT_FILE = "text.pieces"  # not .txt, or a later run would read it as input
BLOCK_TOKENS = 2048  # tokens go to the train or the eval split in blocks of this size
MAX_LINE_TOKENS = 1 << 16

TokenChunk = list[str] | None  # part of a document; None marks its end


def write_tokens(chunks: Iterable[TokenChunk], folders: Sequence[Path], eval_fraction: Fraction) -> list[int]:
    """Write to one folder, or to two with `eval_fraction` in the second. Return each one's token count."""
    with ExitStack() as stack:
        files = [stack.enter_context(closing(_TokenFile(folder))) for folder in folders]
        _distribute(chunks, files, eval_fraction)
        for folder, file in zip(folders, files, strict=True):
            file.end_line()
            write_meta(folder, {TEXT_FILE: file.lines})
    return [file.num_tokens for file in files]


class _TokenFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._file = (folder / TEXT_FILE).open("w", encoding="utf-8")
        self.lines = self.num_tokens = self._line_length = 0

    def add(self, tokens: Sequence[str]) -> None:
        if self._line_length + len(tokens) > MAX_LINE_TOKENS:
            self.end_line()
        if self._line_length:
            self._file.write(" ")
        self._file.write(" ".join(tokens))
        self.num_tokens += len(tokens)
        self._line_length += len(tokens)

    def end_line(self) -> None:
        if self._line_length:
            self._file.write("\n")
            self.lines, self._line_length = self.lines + 1, 0

    def close(self) -> None:
        self._file.close()


def _distribute(chunks: Iterable[TokenChunk], files: Sequence[_TokenFile], eval_fraction: Fraction) -> None:
    """Send a block to the eval file whenever that file is below its fraction of the tokens.

    The line ends when the file changes, so that every line is contiguous text.
    """
    last = files[0]
    for block in _blocks(chunks):
        if block is None:
            last.end_line()
            continue
        total = sum(file.num_tokens for file in files) + len(block)
        file = files[-1] if files[-1].num_tokens + len(block) / 2 < eval_fraction * total else files[0]
        if file is not last:
            last.end_line()
        file.add(block)
        last = file


def _blocks(chunks: Iterable[TokenChunk]) -> Iterator[TokenChunk]:
    for chunk in chunks:
        if chunk is None:
            yield None
        else:
            yield from (chunk[at : at + BLOCK_TOKENS] for at in range(0, len(chunk), BLOCK_TOKENS))
