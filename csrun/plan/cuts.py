"""Groups consecutive regions into stages."""

import itertools
from collections.abc import Sequence

import numpy as np


def balanced_cuts(costs: Sequence[float], num_stages: int) -> list[int]:
    """The first region of each stage, such that the slowest stage is as fast as it can be."""
    assert 1 <= num_stages <= len(costs)
    if num_stages == 1:
        return [0]
    ends = np.array([0.0, *itertools.accumulate(costs)])
    load = np.where(np.tri(len(ends), dtype=bool), np.inf, ends[None, :] - ends[:, None])  # [first, end]
    # Sums of a high power rank by the slowest stage first, and still even out the others.
    penalty = (load / (ends[-1] or 1.0) * num_stages) ** 32
    best, choices = penalty[0], []
    for _ in range(num_stages - 1):
        totals = best[:, None] + penalty
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    stage_starts = [len(costs)]
    for choice in reversed(choices):
        stage_starts.append(int(choice[stage_starts[-1]]))
    return [0, *reversed(stage_starts[1:])]
