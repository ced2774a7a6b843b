"""Partitions the regions into pipeline stages of balanced cost, by dynamic programming."""

import itertools
from collections.abc import Sequence

import numpy as np


def balanced_cuts(costs: Sequence[float], num_stages: int) -> list[int]:
    """Return each stage's first region, chosen to minimise the cost of the slowest stage."""
    assert 1 <= num_stages <= len(costs)
    if num_stages == 1:
        return [0]
    ends = np.array([0.0, *itertools.accumulate(costs)])
    load = np.where(np.tri(len(ends), dtype=bool), np.inf, ends[None, :] - ends[:, None])  # [first, end]
    # Minimising a sum of high powers favours the slowest stage, but also balances the others.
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
