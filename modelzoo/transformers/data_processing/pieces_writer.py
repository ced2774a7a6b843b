"""Writes word pieces as text files with a meta.dat, in a data set that is whole or is refused."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from pathlib import Path

from csrun.errors import UserError
from modelzoo.transformers.data_processing.hdf5_layout import PARAMS_FILE
from modelzoo.transformers.data_processing.meta_file import META_FILE, write_meta
from modelzoo.transformers.data_processing.vocabulary import Vocabulary

VERSION = 1
VOCABULARY_FILE = "vocab.txt"
TEXT_FILE = "text.pieces"  # not .txt, which a later search for input would take
SPLITS = ("train", "eval")
BLOCK = 2048  # word pieces that are held out together
MAX_LINE = 1 << 16  # word pieces

Run = list[str] | None  # word pieces of a document; None ends it


def check_version(folder: Path) -> None:
    """Data that csrun did not write has no such file, or another program's."""
    with suppress(OSError, ValueError, AttributeError):
        if (version := json.loads((folder / PARAMS_FILE).read_bytes()).get("version", VERSION)) != VERSION:
            raise UserError(
                f"{folder} has data of version {version}, but this csrun reads {VERSION}. Upgrade it."
            )


def write_pieces(
    runs: Iterable[Run],
    vocabulary: Vocabulary,
    output_dir: Path,
    tokenizer: str,
    eval_fraction: Fraction,
    force: bool,
) -> dict[Path, int]:
    """Return the number of word pieces in each folder. Older data is replaced only once all is written."""
    folders = [output_dir / name for name in SPLITS] if eval_fraction else [output_dir]
    try:
        if not force and (older := _older_data(output_dir)):
            raise UserError(
                f"{output_dir} already holds data, such as {older[0]}. Choose another folder, or replace it "
                "with --force."
            )
        output_dir.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            hidden = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix=".partial-", dir=output_dir))
            )
            drafts = [stack.enter_context(closing(_Draft(hidden / name))) for name in SPLITS[: len(folders)]]
            _share_out(runs, drafts, eval_fraction)
            if empty := [folder for folder, draft in zip(folders, drafts, strict=True) if not draft.pieces]:
                raise UserError(
                    f"There is too little text: {empty[0]} would get none. Give more"
                    f"{', or change --eval_fraction' if eval_fraction else ''}."
                )
            vocabulary.save(hidden / VOCABULARY_FILE)
            for draft in drafts:
                draft.finish()
            for path in _older_data(output_dir):
                path.unlink()
            (hidden / VOCABULARY_FILE).rename(output_dir / VOCABULARY_FILE)
            for folder, draft in zip(folders, drafts, strict=True):
                folder.mkdir(exist_ok=True)
                shutil.move(draft.path, folder / TEXT_FILE)
                description = {"version": VERSION, "tokenizer": tokenizer, "n_tokens": draft.pieces}
                (folder / PARAMS_FILE).write_text(json.dumps(description, indent=2) + "\n")
                write_meta(folder, {TEXT_FILE: draft.lines})
    except OSError as error:
        raise UserError(f"Cannot write to {output_dir}: {error.strerror}.") from None
    return {folder: draft.pieces for folder, draft in zip(folders, drafts, strict=True)}


def _older_data(output_dir: Path) -> list[Path]:
    """Each meta.dat comes first, so that a reader refuses whatever an interrupted removal leaves."""
    folders = [output_dir, *(output_dir / name for name in SPLITS)]
    paths = [folder / name for name in (META_FILE, TEXT_FILE, PARAMS_FILE) for folder in folders]
    return [path for path in (*paths, output_dir / VOCABULARY_FILE) if os.path.lexists(path)]


class _Draft:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("w", encoding="utf-8")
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

    def finish(self) -> None:
        self.end_line()
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _share_out(runs: Iterable[Run], drafts: Sequence[_Draft], eval_fraction: Fraction) -> None:
    """The second draft gets a block whenever it falls short of its share. A line holds unbroken text."""
    last = drafts[0]
    for block in _blocks(runs):
        if block is None:
            last.end_line()
            continue
        total = sum(draft.pieces for draft in drafts) + len(block)
        draft = drafts[-1] if drafts[-1].pieces + len(block) / 2 < eval_fraction * total else drafts[0]
        if draft is not last:
            last.end_line()
        (last := draft).add(block)


def _blocks(runs: Iterable[Run]) -> Iterator[Run]:
    for run in runs:
        yield from [None] if run is None else (run[at : at + BLOCK] for at in range(0, len(run), BLOCK))
