"""T5's objective: sentinels replace random spans of a text, and the target lists what each one replaced.

text     the wafer is simulated and the training is real
source   the wafer X and the training Y
target   X is simulated Y is real
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

NOISE_DENSITY = 0.15
MEAN_SPAN_LENGTH = 3


def noise_counts(length: int) -> tuple[int, int]:
    """Return how many tokens of a text are masked, and in how many spans."""
    hidden = max(round(length * NOISE_DENSITY), 1)
    return hidden, max(round(hidden / MEAN_SPAN_LENGTH), 1)


def corrupted_lengths(length: int) -> tuple[int, int]:
    """Return the lengths of the source and the target made from a text of `length` tokens."""
    hidden, spans = noise_counts(length)
    return length - hidden + spans, hidden + spans


def longest_text(source_length: int, target_length: int, sentinels: int) -> int:
    """Return the length of the longest text that fits these limits after corruption, or 0 if none does."""

    def is_too_long(length: int) -> bool:
        source, target = corrupted_lengths(length)
        return source > source_length or target > target_length or noise_counts(length)[1] > sentinels

    return bisect_right(range(1, 2 * source_length + 1), False, key=is_too_long)


def corrupt(
    tokens: Sequence[int], first_sentinel: int, rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Return the source and the target. Kept and masked spans alternate, and sentinel ids count down."""
    hidden, spans = noise_counts(len(tokens))
    kept_lengths = _random_partition(len(tokens) - hidden, spans, rng)
    hidden_lengths = _random_partition(hidden, spans, rng)
    source: list[int] = []
    target: list[int] = []
    end = 0
    for number, (kept, dropped) in enumerate(zip(kept_lengths, hidden_lengths, strict=True)):
        start, middle, end = end, end + kept, end + kept + dropped
        source += [*tokens[start:middle], first_sentinel - number]
        target += [first_sentinel - number, *tokens[middle:end]]
    return source, target


def _random_partition(total: int, parts: int, rng: np.random.Generator) -> list[int]:
    """Split `total` into `parts` positive numbers, uniformly at random. A total of 0 gives [0]."""
    cuts = np.sort(rng.permutation(np.arange(1, total))[: parts - 1])
    return np.diff([0, *cuts, total]).tolist()
