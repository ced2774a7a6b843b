"""T5's objective: spans of a text give way to sentinels, and the target says what each one stands for.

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
    """How many of a text's tokens are hidden, and in how many spans."""
    hidden = max(round(length * NOISE_DENSITY), 1)
    return hidden, max(round(hidden / MEAN_SPAN_LENGTH), 1)


def corrupted_lengths(length: int) -> tuple[int, int]:
    """The lengths of a text's source and target."""
    hidden, spans = noise_counts(length)
    return length - hidden + spans, hidden + spans


def longest_text(source_length: int, target_length: int, sentinels: int) -> int:
    """The most tokens that a text can have if it is to fit these limits; 0 if none does."""

    def is_too_long(length: int) -> bool:
        source, target = corrupted_lengths(length)
        return source > source_length or target > target_length or noise_counts(length)[1] > sentinels

    return bisect_right(range(1, 2 * source_length + 1), False, key=is_too_long)


def corrupt(
    tokens: Sequence[int], first_sentinel: int, generator: np.random.Generator
) -> tuple[list[int], list[int]]:
    """The source and the target. Kept and hidden spans alternate, and sentinels count down."""
    hidden, spans = noise_counts(len(tokens))
    kept_lengths = _random_parts(len(tokens) - hidden, spans, generator)
    hidden_lengths = _random_parts(hidden, spans, generator)
    source: list[int] = []
    target: list[int] = []
    end = 0
    for number, (kept, dropped) in enumerate(zip(kept_lengths, hidden_lengths, strict=True)):
        start, middle, end = end, end + kept, end + kept + dropped
        source += [*tokens[start:middle], first_sentinel - number]
        target += [first_sentinel - number, *tokens[middle:end]]
    return source, target


def _random_parts(total: int, parts: int, generator: np.random.Generator) -> list[int]:
    """Numbers that add up to `total`, positive unless it is 0. Every such list is as likely."""
    cuts = np.sort(generator.permutation(np.arange(1, total))[: parts - 1])
    return np.diff([0, *cuts, total]).tolist()
