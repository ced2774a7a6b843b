"""The examples in folders of HDF5 files, as one map-style dataset that checks what it reads."""

import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from csrun.errors import UserError
from csrun.user_input.keys import CEILINGS

from ..hdf5_layout import FEATURES, DataParams, read_folder
from .chunk_index import ChunkIndex
from .hdf5_shard import REMEDY, TokenArray, open_file, read_header, reading

MAX_OPEN_FILES = 32
MAX_INDEXED_CHUNKS = 1 << 22  # 16 bytes and a few microseconds each
MAX_LENGTH = CEILINGS["max_sequence_length"]


@dataclass(frozen=True, slots=True)
class Shard:
    """One HDF5 file, with `size` examples of `length` tokens."""

    path: Path
    rows: dict[str, list[str]]
    size: int
    length: int
    is_stream: bool
    indices: list[ChunkIndex]


class HDF5Dataset(Dataset[dict[str, Tensor]]):
    """A dataset of the HDF5 files in the folders given to `add`.

    A file that holds one flat stream of tokens is cut into examples of `stream_length`. Token ids are checked
    against the model's `vocab_size`, and lengths against its longest sequence, `positions`.
    """

    def __init__(
        self,
        stream_length: int | None = None,
        vocab_size: int | None = None,
        positions: int | None = None,
        features: Sequence[str] = FEATURES,
    ) -> None:
        self._stream_length, self._positions, self._features = stream_length, positions, features
        self._vocab_size = vocab_size or 2**31
        self._shards: list[Shard] = []
        self._starts = [0]
        self._chunks_to_index = MAX_INDEXED_CHUNKS
        self._open_files = _OpenFiles()

    def add(self, folders: Sequence[Path]) -> range:
        """Append the folders' examples, and return their indices."""
        first = len(self)
        for folder in folders:
            paths, params = read_folder(folder, self._features)
            for path in paths:
                shard = self._inspect(
                    path, params, has_many_files=len(self._shards) + len(paths) > MAX_OPEN_FILES
                )
                self._shards.append(shard)
                self._starts.append(len(self) + shard.size)
                self._check_length(shard)
        return range(first, len(self))

    @property
    def sequence_length(self) -> int:
        return self._shards[0].length

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.__getitems__([range(len(self))[index]]).items()}

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        batch = np.empty((len(self._features), len(indices), self.sequence_length), np.int32)
        for row in np.argsort(indices):  # in the order of the files, so that each is opened once
            number = bisect_right(self._starts, indices[row]) - 1
            batch[:, row] = self._read(self._shards[number], indices[row] - self._starts[number])
        return {name: torch.tensor(rows) for name, rows in zip(self._features, batch, strict=True)}

    def _read(self, shard: Shard, index: int) -> list[np.ndarray]:
        rows: dict[str, np.ndarray] = {}
        if shard.is_stream:
            (tokens,) = self._read_rows(shard, index * shard.length, (index + 1) * shard.length + 1)
            rows.update(
                input_ids=tokens[:-1], attention_mask=np.ones(shard.length, np.int32), labels=tokens[1:]
            )
        else:
            for values, names in zip(
                self._read_rows(shard, index, index + 1), shard.rows.values(), strict=True
            ):
                rows.update(zip(names, values[0], strict=True))
        ids, mask, labels = (rows[name] for name in FEATURES)
        for token in (min(ids.min(), labels.min()), max(ids.max(), labels.max())):
            self._check_token(int(token), f"Example {index} of {shard.path}")
        if mask.min() < 0 or mask.max() > 1:
            raise UserError(
                f"Example {index} of {shard.path} has an attention_mask that is not all 0 or 1. "
                f"The rows should be {', '.join(self._features)}, or be named by data_params.json."
            )
        for name in self._features[len(FEATURES) :]:
            if rows[name].min() < 0 or rows[name].max() >= shard.length:
                raise UserError(
                    f"Example {index} of {shard.path} has values of {name} outside 0 to "
                    f"{shard.length - 1}. {REMEDY}"
                )
        return [rows[name] for name in self._features]

    def _read_rows(self, shard: Shard, first: int, stop: int) -> list[np.ndarray]:
        found = [rows for index in shard.indices if (rows := index.rows(first, stop)) is not None]
        if len(found) == len(shard.rows):
            return found
        with reading(shard.path):
            return [table.rows(first, stop) for table in self._open_files.tables(shard)]

    def _inspect(self, path: Path, params: DataParams, *, has_many_files: bool) -> Shard:
        rows = params.rows(self._features)
        shapes, declared, indices = read_header(path, rows, self._chunks_to_index if has_many_files else 0)
        self._chunks_to_index -= sum(map(len, indices))
        is_stream = len(shapes) == 1 and len(shapes[0]) == 1
        if is_stream:
            size, length = self._cut_stream(path, shapes[0][0])
        else:
            size, length = _size_and_length(path, shapes, rows)
            if params.files:
                declared.append(params.files[path.name].n_examples)
                self._check_token(params.files[path.name].max_token_id, str(path))
                written = getattr(params, "max_sequence_length", length)
                if length != written:
                    raise UserError(
                        f"{path} should have sequences of {written!r:.20} tokens, not {length}. {REMEDY}"
                    )
            if wrong := [count for count in declared if count != size]:
                raise UserError(f"{path} should hold {wrong[0]} examples, but it has {size}. {REMEDY}")
        return Shard(path, rows, size, length, is_stream, indices)

    def _cut_stream(self, path: Path, tokens: int) -> tuple[int, int]:
        if self._features != FEATURES:
            raise UserError(f"{path} is one stream of tokens, with no attention spans. Remove use_vsl.")
        if not (length := self._stream_length):
            raise UserError(
                f"{path} is one stream of tokens. Set max_sequence_length to cut it into examples."
            )
        if tokens <= length:
            raise UserError(
                f"{path} holds {tokens} tokens, but an example takes {length + 1}. "
                "Remove the file, or lower max_sequence_length."
            )
        return (tokens - 1) // length, length

    def _check_length(self, shard: Shard) -> None:
        if self._positions and shard.length > self._positions:
            raise UserError(
                f"{shard.path} has sequences of {shard.length} tokens, but model.max_position_embeddings is "
                f"{self._positions}. Raise it, or make the data with a lower --max_sequence_length."
            )
        if shard.length != self.sequence_length:
            raise UserError(
                f"{shard.path} has sequences of {shard.length} tokens, but {self._shards[0].path} has "
                f"{self.sequence_length}. Make all the data with one --max_sequence_length."
            )

    def _check_token(self, token: int, where: str) -> None:
        if token < 0:
            raise UserError(
                f"{where} has the token id {token}. Ids count from 0; to leave a position out of the loss, "
                "set its attention_mask to 0."
            )
        if token >= self._vocab_size:
            raise UserError(
                f"{where} has the token id {token}, but model.vocab_size is {self._vocab_size}. "
                "Set it to the size of the tokenizer that made the data."
            )


class _OpenFiles:
    """An LRU cache of open files. Handles cannot be shared, so a forked or unpickled copy starts empty."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._tables: OrderedDict[Path, tuple[h5py.File, list[TokenArray]]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def tables(self, shard: Shard) -> list[TokenArray]:
        if self._owner != os.getpid():
            self._owner = os.getpid()
            self._tables.clear()
        if shard.path not in self._tables:
            if len(self._tables) >= MAX_OPEN_FILES:
                self._tables.popitem(last=False)[1][0].close()
            file = open_file(shard.path)
            self._tables[shard.path] = file, [TokenArray(file, name, shard.path) for name in shard.rows]
        self._tables.move_to_end(shard.path)
        return self._tables[shard.path][1]


def _size_and_length(
    path: Path, shapes: list[tuple[int, ...]], rows: dict[str, list[str]]
) -> tuple[int, int]:
    for shape, (name, features) in zip(shapes, rows.items(), strict=True):
        if len(shape) != 3 or shape != (shapes[0][0], len(features), shapes[0][-1]):
            raise UserError(
                f"'{name}' in {path} has the shape {list(shape)}, but it should be "
                f"[examples, {len(features)}, sequence length], with the rows {', '.join(features)}."
            )
        if 0 in shape:
            raise UserError(f"{path} is empty: '{name}' has the shape {list(shape)}. Remove the file.")
    if shapes[0][2] > MAX_LENGTH:
        raise UserError(f"{path} has sequences of {shapes[0][2]} tokens, past the limit of {MAX_LENGTH:,}.")
    return shapes[0][0], shapes[0][2]
