"""Writes blocks of examples, int32 [examples, 3, length], as a data set that is whole or is refused."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from csrun.errors import UserError
from csrun.system import interrupts
from modelzoo.transformers.data_processing.hdf5_layout import FEATURES, PARAMS_FILE, VERSION, data_files
from modelzoo.transformers.data_processing.preparing.output_dir import SPLITS, flush, is_held_out, split_names

SAMPLES_PER_FILE = 50_000
MAX_FILE_BYTES = 64 << 20  # a file is gathered in memory
_CHECKSUMMED = ("v110", "v110")  # HDF5's first layout with checksums on both the shape and the chunk index


class Compressed(NamedTuple):
    """One example."""

    chunk: bytes  # as HDF5's gzip filter would store it
    length: int
    tokens: int
    max_token_id: int


def compress(block: np.ndarray) -> list[Compressed]:
    """Most of the work of writing, kept apart so that other processes can do it."""
    figures = zip(block[:, 1].sum(1).tolist(), block[:, ::2].max((1, 2)).tolist(), strict=True)
    return [
        Compressed(zlib.compress(rows.tobytes(), 4), block.shape[2], *numbers)
        for rows, numbers in zip(block.astype("<i4", copy=False), figures, strict=True)
    ]


def write_data_set(
    blocks: Iterable[list[Compressed]],
    output_dir: Path,
    description: Mapping[str, Any],
    *,
    eval_fraction: Fraction = Fraction(0),
    samples_per_file: int = SAMPLES_PER_FILE,
    force: bool = False,
) -> dict[Path, int]:
    """Return the number of examples in each folder. Older data is replaced only once all is written."""
    try:
        _refuse_older_data(output_dir, force)
        output_dir.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            folders = [output_dir / name for name in split_names(eval_fraction)]
            drafts = [stack.enter_context(closing(_Draft(path, samples_per_file))) for path in folders]
            for count, example in enumerate((one for block in blocks for one in block), start=1):
                drafts[is_held_out(count, eval_fraction)].add(example)
            if empty := [draft.folder for draft in drafts if not draft.size]:
                raise UserError(
                    f"There is too little data: {empty[0]} would get no example. Give more"
                    f"{', or change eval_fraction' if eval_fraction else ''}."
                )
            for draft in drafts:
                draft.end_file()
            _refuse_older_data(output_dir, force)  # another run may have finished meanwhile
            _remove_older_data(output_dir, folders)
            for draft in drafts:
                draft.publish(description)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise UserError(f"Cannot write to {output_dir}: {cause}.") from None
    return {draft.folder: draft.size for draft in drafts}


def _older_data(output_dir: Path) -> list[Path]:
    folders = [path for path in (output_dir, *(output_dir / name for name in SPLITS)) if path.is_dir()]
    paths = [path for folder in folders for path in (*data_files(folder), folder / PARAMS_FILE)]
    return [path for path in paths if os.path.lexists(path)]


def _refuse_older_data(output_dir: Path, force: bool) -> None:
    if not force and (older := _older_data(output_dir)):
        raise UserError(
            f"{output_dir} already holds data, such as {older[0]}. Choose another folder, or replace it "
            "with --force (force=True in Python)."
        )


def _remove_older_data(output_dir: Path, new_folders: list[Path]) -> None:
    """Folders are marked first, so that a reader refuses whatever a crash leaves in them."""
    older = _older_data(output_dir)
    folders = {*new_folders, *(path.parent for path in older)}
    for folder in folders:
        _write_params(folder, {"complete": False})
    for path in older:
        if path.name != PARAMS_FILE:
            path.unlink()
    for folder in folders.difference(new_folders):
        (folder / PARAMS_FILE).unlink()


def _write_params(folder: Path, content: Mapping[str, Any]) -> None:
    partial = folder / f".{PARAMS_FILE}.{os.getpid()}"
    partial.write_text(json.dumps({"version": VERSION, **content}, indent=2) + "\n")
    flush(partial)
    partial.replace(folder / PARAMS_FILE)


class _Draft:
    """The files of one folder, kept in a hidden folder inside it until they are published."""

    def __init__(self, folder: Path, samples_per_file: int) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self._samples_per_file = folder, samples_per_file
        self._hidden = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
        self._files: dict[str, dict[str, int]] = {}
        self._waiting: list[Compressed] = []
        self.size = self._tokens = self._length = self._waiting_bytes = 0

    def add(self, example: Compressed) -> None:
        self._waiting.append(example)
        self._waiting_bytes += len(example.chunk)
        self.size, self._tokens, self._length = self.size + 1, self._tokens + example.tokens, example.length
        if len(self._waiting) == self._samples_per_file or self._waiting_bytes >= MAX_FILE_BYTES:
            self.end_file()

    def end_file(self) -> None:
        examples, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not examples:
            return
        path = self._hidden / f"examples_{len(self._files):06}.h5"  # padded, because readers sort the names
        shape = (len(FEATURES), self._length)
        # Through a Python file, a full disk is an ordinary OSError and no file lock is needed.
        with interrupts.deferred(), path.open("w+b") as raw, h5py.File(raw, "w", libver=_CHECKSUMMED) as file:
            file.attrs["n_examples"] = len(examples)
            table = file.create_dataset(
                "data", (len(examples), *shape), "<i4", chunks=(1, *shape), compression="gzip"
            )
            for index, example in enumerate(examples):
                table.id.write_direct_chunk((index, 0, 0), example.chunk)
        flush(path)
        highest = max(example.max_token_id for example in examples)
        self._files[path.name] = {"n_examples": len(examples), "max_token_id": highest}

    def publish(self, description: Mapping[str, Any]) -> None:
        for name in self._files:
            (self._hidden / name).rename(self.folder / name)
        sizes = {"max_sequence_length": self._length, "n_examples": self.size, "n_tokens": self._tokens}
        _write_params(self.folder, {"features": FEATURES, **sizes, **description, "files": self._files})

    def close(self) -> None:
        shutil.rmtree(self._hidden, ignore_errors=True)
        with suppress(OSError):  # only an empty folder goes
            if self.folder.name in SPLITS:
                self.folder.rmdir()
