"""The 1F1B pipeline schedule, and an estimate of how long it takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Action(NamedTuple):
    backward: bool
    micro_batch: int


class StageTimes(NamedTuple):
    """A stage's work in seconds. The first three fields are per micro-batch."""

    forward: float
    backward: float
    weights: float  # weight gradients, which can be delayed
    fixed: float  # once per batch

    def busy(self, num_micro_batches: int) -> float:
        return num_micro_batches * (self.forward + self.backward + self.weights) + self.fixed


def warmup_forwards(stage: int, num_stages: int) -> int:
    """Return how many forward passes a stage runs before its first backward pass.

    Plain 1F1B runs one more for each later stage. Up to two extra ones cover the delays of the round trip.
    """
    later = num_stages - 1 - stage
    return 1 + min(3 * later, later + 2)


def backlog(stage: int) -> int:
    """Return how many micro-batches may delay their weight gradients, to fill the pipeline's drain."""
    return min(1 + 2 * stage, 4)


def schedule(stage: int, num_stages: int, num_micro_batches: int, *, training: bool) -> list[Action]:
    """Return a stage's passes in order: the warm-up forwards, then one backward, one forward (1F1B).

    The runtime fits the weight gradients (w) into the idle time that is left.

        stage 0   F0 F1 F2 F3 B0 w  B1 w  B2 w  B3 w  F0 ...
        stage 1      F0 B0 F1 B1 F2 B2 F3 B3 w  w  w  w  F0 ...
    """
    forwards = [Action(False, index) for index in range(num_micro_batches)]
    if not training:
        return forwards
    warmup = warmup_forwards(stage, num_stages)
    actions = forwards[:warmup]
    for index in range(num_micro_batches):
        actions += [Action(True, index), *forwards[warmup + index : warmup + index + 1]]
    return actions


def micro_batches_of(system: int, num_systems: int, num_micro_batches: int) -> range:
    """Return the micro-batches that a system runs. No system gets more than the first."""
    first = math.ceil(system * num_micro_batches / num_systems)
    end = math.ceil((system + 1) * num_micro_batches / num_systems)
    return range(first, end)


def batch_seconds(
    stages: Sequence[StageTimes], num_micro_batches: int, *, training: bool, has_tied_weights: bool
) -> float:
    """Estimate the time from one batch to the next, if every thread has its own core.

    With `has_tied_weights`, the first stage must wait for the others' gradients before it can end a batch.
    """
    longest = max(stage.busy(num_micro_batches) for stage in stages)
    if not training:
        return longest
    for index, stage in enumerate(stages):
        before, after = stages[:index], stages[index + 1 :]
        round_trip = sum(later.forward + later.backward for later in after)
        warmup = min(warmup_forwards(index, len(stages)), num_micro_batches)
        stall = max(0.0, round_trip - (warmup - 1) * stage.forward)
        delayed = min(backlog(index), num_micro_batches) * stage.weights
        # A later stage's delayed gradients and update overlap with the first stage's next batch.
        overlapped = delayed + stage.fixed if index and not has_tied_weights else 0.0
        fill = sum(earlier.forward for earlier in before)
        drain = sum(earlier.backward for earlier in before) + (stages[0].weights if index else 0.0)
        if has_tied_weights:
            drain = max(0.0, drain - delayed)
        own = stage.busy(num_micro_batches) - overlapped + stall + (stages[0].fixed if index else 0.0)
        longest = max(longest, fill + own + drain)
    return longest
