"""The order of the examples, computed as it is needed: a billion examples take no more memory than ten."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Sampler

from csrun.data.batch_source import derive_seed

_BLOCK = 8192
_ROUNDS = 6


def permute(places: np.ndarray, size: int, seed: int | np.ndarray) -> np.ndarray:
    """Where a seeded shuffle of range(size) sends each of `places`, which may each have their own seed.

    A Feistel network shuffles the numbers below a power of two; those that land past `size` go round again.
    """
    bits = max((size - 1).bit_length(), 6)  # a narrower network shuffles unevenly
    values = places.astype(np.uint64)
    keys = _scramble(np.broadcast_to(seed, values.shape).astype(np.uint64))
    todo = np.arange(len(values))
    while len(todo):
        moved, key, low = values[todo], keys[todo], bits // 2
        for number in range(_ROUNDS):
            left, right = moved >> low, moved & (2**low - 1)
            low = bits - low
            moved = right << low | (left ^ _scramble(key + (right << 3) + number)) & (2**low - 1)
        values[todo] = moved
        todo = todo[moved >= size]
    return values.astype(np.int64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


@dataclass(frozen=True)
class Pool:
    """Some of a dataset's examples, and their weight in a mixture."""

    spans: Sequence[range]
    weight: float = 1.0

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        ends = np.cumsum([len(span) for span in self.spans])
        shifts = np.array([span.stop for span in self.spans]) - ends
        return places + shifts[np.searchsorted(ends, places, side="right")]


class MixtureSampler(Sampler[int]):
    """Draws from each pool in proportion to its weight.

    A pool goes on where the last epoch left it, and starts a new lap only when all its examples are drawn.
    """

    def __init__(self, pools: Sequence[Pool], num_samples: int | None, shuffle: bool, seed: int) -> None:
        self._pools, self._shuffle, self._seed = pools, shuffle, seed if shuffle else 0
        self._size = num_samples or sum(map(len, pools))
        weights = np.cumsum([0.0, *(pool.weight for pool in pools)])
        self._bounds = np.rint(weights / weights[-1] * self._size).astype(np.int64).tolist()
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        epoch = self._epoch
        for start in range(0, self._size, _BLOCK):
            yield from self._examples(np.arange(start, min(start + _BLOCK, self._size)), epoch).tolist()

    def _examples(self, slots: np.ndarray, epoch: int) -> np.ndarray:
        if len(self._pools) > 1:  # each pool owns a run of slots, and this interleaves them
            slots = permute(slots, self._size, derive_seed(self._seed, epoch))
        examples = np.empty_like(slots)
        for number, pool in enumerate(self._pools):
            first, end = self._bounds[number : number + 2]
            own = (first <= slots) & (slots < end)
            laps, places = np.divmod(epoch * (end - first) + slots[own] - first, len(pool))
            if self._shuffle:
                places = permute(places, len(pool), (derive_seed(self._seed, number, 0) << 30) + laps)
            examples[own] = pool[places]
        return examples


class EpochSampler(Sampler[tuple[int, int]]):
    """Gives the epoch with each index, because a loader's workers would not hear of `set_epoch`."""

    def __init__(self, size: int, shuffle: bool, seed: int) -> None:
        self._order = MixtureSampler([Pool([range(size)])], None, shuffle, seed)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._order.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self._epoch
        return ((epoch, index) for index in self._order)
