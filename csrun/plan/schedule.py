"""The order in which each stage takes a batch's micro-batches."""

from collections.abc import Sequence
from typing import NamedTuple


class Action(NamedTuple):
    backward: bool
    micro_batch: int


class StageTimes(NamedTuple):
    """Seconds. The first three are for each micro-batch."""

    forward: float
    backward: float
    weights: float  # the part of the backward pass that can wait
    fixed: float  # for each batch

    def busy(self, num_micro_batches: int) -> float:
        return num_micro_batches * (self.forward + self.backward + self.weights) + self.fixed


def lead(stage: int, num_stages: int) -> int:
    """How many forward passes a stage makes before its first backward: enough to cover the round trip."""
    later = num_stages - 1 - stage
    return 1 + min(3 * later, later + 2)


def backlog(stage: int) -> int:
    """How many micro-batches' weight gradients may wait. They fill the time while the pipeline drains."""
    return min(1 + 2 * stage, 4)


def schedule(stage: int, num_stages: int, num_micro_batches: int, *, training: bool) -> list[Action]:
    """One forward, one backward (1F1B). The engine fits weight gradients (w) into the waits that are left.

    stage 0   F0 F1 F2 F3 B0 w  B1 w  B2 w  B3 w  F0 ...
    stage 1      F0 B0 F1 B1 F2 B2 F3 B3 w  w  w  w  F0 ...
    """
    forwards = [Action(False, index) for index in range(num_micro_batches)]
    if not training:
        return forwards
    ahead = lead(stage, num_stages)
    actions = forwards[:ahead]
    for index in range(num_micro_batches):
        actions += [Action(True, index), *forwards[ahead + index : ahead + index + 1]]
    return actions


def share_of(system: int, num_systems: int, num_micro_batches: int) -> range:
    """The micro-batches that a system takes. The first system's share is never the smaller."""
    return range(*(-(-n * num_micro_batches // num_systems) for n in (system, system + 1)))


def batch_seconds(stages: Sequence[StageTimes], count: int, *, training: bool, joins: bool) -> float:
    """The time from one batch to the next with a core for every thread.

    `joins` says that the first stage ends a batch only after the others, as with a tied weight.
    """
    longest = max(stage.busy(count) for stage in stages)
    for index, stage in enumerate(stages if training else []):
        before, after = stages[:index], stages[index + 1 :]
        round_trip = sum(later.forward + later.backward for later in after)
        stall = max(0.0, round_trip - (min(lead(index, len(stages)), count) - 1) * stage.forward)
        # Work that a later stage puts off overlaps with the first stage's next batch.
        put_off = min(backlog(index), count) * stage.weights + stage.fixed if index and not joins else 0.0
        way_in = sum(earlier.forward for earlier in before)
        way_out = sum(earlier.backward for earlier in before) + (stages[0].weights if index else 0.0)
        if joins:
            way_out = max(0.0, way_out - min(backlog(index), count) * stage.weights)
        own = stage.busy(count) - put_off + stall + (stages[0].fixed if index else 0.0)
        longest = max(longest, way_in + own + way_out)
    return longest
