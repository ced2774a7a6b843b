"""The order in which each stage takes a batch's micro-batches."""

from typing import NamedTuple


class Action(NamedTuple):
    backward: bool
    micro_batch: int


def schedule(stage: int, num_stages: int, num_micro_batches: int, *, training: bool) -> list[Action]:
    """One forward, one backward (1F1B): a stage holds no more micro-batches than there are stages after it.

    stage 0   F0 F1 F2       B0 F3 B1    B2    B3
    stage 1      F0 F1    B0 F2 B1 F3 B2    B3
    stage 2         F0 B0 F1 B1 F2 B2 F3 B3
    """
    forwards = [Action(False, index) for index in range(num_micro_batches)]
    if not training:
        return forwards
    lead = num_stages - stage
    actions = forwards[:lead]
    for index in range(num_micro_batches):
        actions += [Action(True, index), *forwards[lead + index : lead + index + 1]]
    return actions
