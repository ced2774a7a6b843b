"""Lays tokens out as GPT's examples: int32 [examples, rows, length], in the order of `VSL_FEATURES`."""

from collections.abc import Iterable, Iterator

import numpy as np

from .answers import Sample

OPEN_EXAMPLES = 16  # that a record may still be packed into


def cut_stream(id_arrays: Iterable[np.ndarray], length: int, pad_id: int) -> Iterator[np.ndarray]:
    """Join the ids and cut them into examples, so that every token but the first is a label exactly once."""
    tokens = np.empty(0, np.int32)
    for ids in id_arrays:
        tokens = np.concatenate([tokens, ids])
        if len(tokens) > length:
            end = (len(tokens) - 1) // length * length
            yield _examples(tokens[: end + 1], end, length)
            tokens = tokens[end:]
    if len(tokens) > 1:
        padded = np.pad(tokens, (0, length + 1 - len(tokens)), constant_values=pad_id)
        yield _examples(padded, len(tokens) - 1, length)


def _examples(tokens: np.ndarray, num_real: int, length: int) -> np.ndarray:
    mask = np.arange(len(tokens) - 1) < num_real
    return np.stack([row.reshape(-1, length) for row in (tokens[:-1], mask, tokens[1:])], axis=1)


def in_windows(sample: Sample, length: int) -> Iterator[Sample]:
    """Cut a long sample so that every token but the first is a label exactly once."""
    for start in range(0, len(sample.ids) - 1, length):
        yield Sample(*(values[start : start + length + 1] for values in sample))


def pad_sample(sample: Sample, length: int, pad_id: int) -> np.ndarray:
    """Return the three rows of an example that holds only this sample."""
    return _joined([sample], length, pad_id)[:3]


def pack_samples(samples: Iterable[Sample], length: int, pad_id: int) -> Iterator[np.ndarray]:
    """Put whole samples into examples of five rows, each into the first that has room."""
    examples: list[list[Sample]] = []
    rooms: list[int] = []
    for sample in samples:
        size = len(sample.ids) - 1
        if (index := next((n for n, room in enumerate(rooms) if room >= size), None)) is None:
            if len(examples) == OPEN_EXAMPLES:
                del rooms[0]
                yield _joined(examples.pop(0), length, pad_id)
            index = len(examples)
            examples.append([])
            rooms.append(length)
        examples[index].append(sample)
        rooms[index] -= size
    yield from (_joined(example, length, pad_id) for example in examples)


def _joined(samples: list[Sample], length: int, pad_id: int) -> np.ndarray:
    rows = np.array([pad_id, 0, pad_id, 0, 0], np.int32)[:, None].repeat(length, 1)
    start = 0
    for ids, in_loss in samples:
        positions = np.arange(len(ids) - 1)
        rows[:, start + positions] = ids[:-1], in_loss[1:], ids[1:], positions[::-1], positions
        start += len(positions)
    return rows
