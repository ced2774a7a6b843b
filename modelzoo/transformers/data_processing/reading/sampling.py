"""Samplers that compute the shuffled order on demand, so their memory does not grow with the data set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Sampler

from csrun.data.batch_source import derive_seed

_INDICES_PER_BLOCK = 8192
_FEISTEL_ROUNDS = 6


def permute(indices: np.ndarray, size: int, seed: int | np.ndarray) -> np.ndarray:
    """Map `indices` through a seeded permutation of range(size). Each index may have its own seed.

    A Feistel network permutes the numbers below a power of two. A result that is not below `size` is permuted
    again until it is (cycle walking).
    """
    bits = max((size - 1).bit_length(), 6)  # a narrower network shuffles unevenly
    values = indices.astype(np.uint64)
    keys = _scramble(np.broadcast_to(seed, values.shape).astype(np.uint64))
    remaining = np.arange(len(values))
    while len(remaining):
        moved, key, low = values[remaining], keys[remaining], bits // 2
        for number in range(_FEISTEL_ROUNDS):
            left, right = moved >> low, moved & (2**low - 1)
            low = bits - low
            moved = right << low | (left ^ _scramble(key + (right << 3) + number)) & (2**low - 1)
        values[remaining] = moved
        remaining = remaining[moved >= size]
    return values.astype(np.int64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


@dataclass(frozen=True)
class ExamplePool:
    """The ranges of a dataset's indices that belong to one source of a mixture, and that source's weight."""

    spans: Sequence[range]
    weight: float = 1.0

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        ends = np.cumsum([len(span) for span in self.spans])
        shifts = np.array([span.stop for span in self.spans]) - ends
        return indices + shifts[np.searchsorted(ends, indices, side="right")]


class MixtureSampler(Sampler[int]):
    """Draws from each pool in proportion to its weight.

    An epoch continues each pool where the previous epoch stopped. A pool repeats an example only after all
    its examples have been drawn.
    """

    epochs_are_independent = True  # so a resumed run does not replay the earlier ones

    def __init__(
        self, pools: Sequence[ExamplePool], num_samples: int | None, shuffle: bool, seed: int
    ) -> None:
        self._pools, self._shuffle, self._seed = pools, shuffle, seed if shuffle else 0
        self._size = num_samples or sum(map(len, pools))
        weights = np.cumsum([0.0, *(pool.weight for pool in pools)])
        self._bounds = np.rint(weights / weights[-1] * self._size).astype(np.int64).tolist()
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        epoch = self.epoch
        for start in range(0, self._size, _INDICES_PER_BLOCK):
            slots = np.arange(start, min(start + _INDICES_PER_BLOCK, self._size))
            yield from self._examples(slots, epoch).tolist()

    def _examples(self, slots: np.ndarray, epoch: int) -> np.ndarray:
        if len(self._pools) > 1:  # each pool has a contiguous range of slots, so interleave them
            slots = permute(slots, self._size, derive_seed(self._seed, epoch))
        examples = np.empty_like(slots)
        for number, pool in enumerate(self._pools):
            first, end = self._bounds[number : number + 2]
            in_pool = (first <= slots) & (slots < end)
            passes, indices = np.divmod(epoch * (end - first) + slots[in_pool] - first, len(pool))
            if self._shuffle:
                indices = permute(indices, len(pool), (derive_seed(self._seed, number, 0) << 30) + passes)
            examples[in_pool] = pool[indices]
        return examples


class EpochSampler(Sampler[tuple[int, int]]):
    """Yields (epoch, index), because `set_epoch` does not reach the dataset in a loader's workers."""

    epochs_are_independent = True  # so a resumed run does not replay the earlier ones

    def __init__(self, size: int, shuffle: bool, seed: int) -> None:
        self._order = MixtureSampler([ExamplePool([range(size)])], None, shuffle, seed)

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self._order.epoch
        return ((epoch, index) for index in self._order)
