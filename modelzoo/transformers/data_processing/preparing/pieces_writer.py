"""Writes word pieces as text files with a meta.dat, a document a line."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path

from modelzoo.transformers.data_processing.reading.meta_file import write_meta

TEXT_FILE = "text.pieces"  # not .txt, which a later search for input would take
BLOCK = 2048  # word pieces that are held out together
MAX_LINE = 1 << 16  # word pieces

Run = list[str] | None  # word pieces of a document; None ends it


def write_pieces(runs: Iterable[Run], folders: Sequence[Path], eval_fraction: Fraction) -> list[int]:
    """Write to one folder, or to two with `eval_fraction` in the second. Return the pieces in each."""
    with ExitStack() as stack:
        files = [stack.enter_context(closing(_PiecesFile(folder))) for folder in folders]
        _share_out(runs, files, eval_fraction)
        for folder, file in zip(folders, files, strict=True):
            file.end_line()
            write_meta(folder, {TEXT_FILE: file.lines})
    return [file.pieces for file in files]


class _PiecesFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._file = (folder / TEXT_FILE).open("w", encoding="utf-8")
        self.lines = self.pieces = self._in_line = 0

    def add(self, pieces: Sequence[str]) -> None:
        if self._in_line + len(pieces) > MAX_LINE:
            self.end_line()
        self._file.write(" " * bool(self._in_line) + " ".join(pieces))
        self.pieces, self._in_line = self.pieces + len(pieces), self._in_line + len(pieces)

    def end_line(self) -> None:
        if self._in_line:
            self._file.write("\n")
            self.lines, self._in_line = self.lines + 1, 0

    def close(self) -> None:
        self._file.close()


def _share_out(runs: Iterable[Run], files: Sequence[_PiecesFile], eval_fraction: Fraction) -> None:
    """The second file gets a block whenever it falls short of its share. A line holds unbroken text."""
    last = files[0]
    for block in _blocks(runs):
        if block is None:
            last.end_line()
            continue
        total = sum(file.pieces for file in files) + len(block)
        file = files[-1] if files[-1].pieces + len(block) / 2 < eval_fraction * total else files[0]
        if file is not last:
            last.end_line()
        (last := file).add(block)


def _blocks(runs: Iterable[Run]) -> Iterator[Run]:
    for run in runs:
        yield from [None] if run is None else (run[at : at + BLOCK] for at in range(0, len(run), BLOCK))
