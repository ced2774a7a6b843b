"""Decides which stage sums a tied weight's gradient, and which stage updates each weight.

A tied weight is one tensor that several layers use, such as an embedding table that is also the output
layer. It exists once, in memory that all stages can read. Its gradient is summed as follows:

1. Tracing records one gradient for each use, and autograd's `add` ops that sum them.
2. Each stage accumulates the gradients of its own uses over the micro-batches. The `add` ops need these
   totals, so microbatching/split.py moves them to the finish phase.
3. `stage_that_sums` puts each `add` on the earliest stage that holds one of its terms. partition.py routes
   the other terms back to that stage, as it does any tensor that crosses stages.
4. `assign_owners` makes one stage the weight's owner. Only the owner clips and updates it.

If the batch is not split, the `add` ops stay in the backward pass, and the terms travel back with the
activation gradients. passes/embedding_gradients.py fuses the `add` for an embedding table.

Untied weights and mutable buffers, such as BatchNorm's statistics, get their owners by the same rule.
"""

import json

from csrun.compiler.cache import digest
from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, InputKind, Phase, ops_needed_for
from csrun.compiler.ir.stage_graph import Locations, StageGraph
from csrun.errors import CannotCompile


def stage_that_sums(terms: list[Buffer], locations: Locations) -> int:
    """Return the stage that runs a finish op on `terms`, such as the sum of a tied weight's gradients.

    It is the earliest stage that computes one of them, because that stage ends its backward passes last.
    """
    return min((locations[buffer][0] for buffer in terms if buffer in locations), default=0)


def assign_owners(
    graph: Graph, stages: list[StageGraph], locations: Locations, fixed_owners: dict[str, int]
) -> None:
    """Give each weight's gradient and each buffer's update to one stage, and give each stage its setup ops.

    The owner is the earliest stage that uses the tensor, so that it can wait until all the others have read
    the old value. `fixed_owners` holds the owners for the first batch shape, which must not change.
    """
    weights = {name: view.buffer for name, view in graph.parameters.items()}
    updates = [(weights[name], view.buffer) for name, view in graph.gradients.items()]
    fixed = {weights[name]: index for name, index in fixed_owners.items()}
    owner = dict(fixed)
    for state, update in [*updates, *graph.writes.items()]:
        owner[state] = min(owner.get(state, len(stages) - 1), stage_that_sums([update], locations))
    setup = [op for op in graph.ops if op.phase is Phase.SETUP]
    # Owning a weight can give a stage setup ops that read another weight, so repeat until nothing moves.
    while True:
        for index, stage in enumerate(stages):
            stage.gradients = {n: g for n, g in graph.gradients.items() if owner[weights[n]] == index}
            stage.writes = {state: new for state, new in graph.writes.items() if owner[state] == index}
            stage.ops[Phase.SETUP] = []  # so that `inputs` leaves out what the last round's setup ops read
            stage.ops[Phase.SETUP] = ops_needed_for(stage.inputs, setup)
        reads = [(index, b) for index, stage in enumerate(stages) for b in stage.inputs if b in owner]
        earlier_readers = {state: index for index, state in reversed(reads) if index < owner[state]}
        if not earlier_readers:
            break
        owner |= earlier_readers
    if moved := [graph.sources[state].key for state in fixed if owner[state] != fixed[state]]:
        raise CannotCompile(
            f"The model then uses `{moved[0]}` in an earlier stage. Set runconfig.num_stages to 1."
        )
    for reader, state in reads:
        for stage in stages[owner[state] : reader]:
            stage.waits_for_later_readers = True


def sharing_key(graph: Graph, stages: list[StageGraph]) -> int:
    """Return a digest of which stages read and update each weight and buffer.

    The runtime drains the pipeline between two batches whose programs have different digests.
    """
    names = {b: str(graph.sources[b].key) for b in graph.inputs_of(InputKind.PARAMETER, InputKind.BUFFER)}
    uses = []
    for stage in stages:
        uses.append(sorted(names[buffer] for buffer in names.keys() & stage.inputs))
        uses.append(sorted(names[buffer] for buffer in stage.writes))
        uses.append(sorted(stage.gradients))
    return digest(json.dumps(uses))
