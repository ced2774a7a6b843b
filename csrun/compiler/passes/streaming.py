"""Weight streaming: a system works on one layer at a time, and tensors needed later wait in the store.

A layer pass is the forward or the backward pass of one layer. The setup and the finish are grouped alike.

    pass    setup  F0  F1  F2  B2  B1  B0  finish
    stored         `---|---------------'            F0's input, from which B0 recomputes the rest
                               `-----------'        B2's weight gradients
"""

import bisect
import itertools
from collections.abc import Iterable

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op, Phase

MAX_REGIONS_PER_LAYER = 8


def layer_starts(graph: Graph) -> list[int]:
    """Return each layer's first region. A layer ends where few bytes cross, as after a residual block."""
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    last_read = {buffer: op.region for op in forward for buffer in op.inputs}
    changes = [0] * (max(op.region for op in graph.ops) + 2)
    for op in forward:
        for buffer in op.outputs:
            changes[op.region + 1] += buffer.nbytes
            changes[max(last_read.get(buffer, 0), op.region) + 1] -= buffer.nbytes
    entering_bytes = list(itertools.accumulate(changes))[:-1]
    starts = [0]
    for region in range(1, len(entering_bytes)):
        is_local_minimum = entering_bytes[region] == min(entering_bytes[max(region - 1, 1) : region + 2])
        if is_local_minimum or region - starts[-1] == MAX_REGIONS_PER_LAYER:
            starts.append(region)
    return starts


def split_into_layer_passes(ops: Iterable[Op], starts: list[int]) -> list[list[Op]]:
    """Return the ops in execution order, grouped by phase and layer."""
    ordered = sorted(ops, key=lambda op: op.phase)
    groups = itertools.groupby(ordered, lambda op: (op.phase, bisect.bisect(starts, op.region)))
    return [list(group) for _, group in groups]


def stored_buffers(layer_passes: list[list[Op]], results: Iterable[Buffer]) -> list[Buffer]:
    """Return the buffers that go to the store: those that are still needed after the next layer pass."""
    numbered = [(number, op) for number, ops in enumerate(layer_passes) for op in ops]
    last_use = {buffer: number for number, op in numbered for buffer in op.inputs}
    last_use |= dict.fromkeys(results, len(layer_passes) + 1)
    lasting = (
        buffer
        for number, op in numbered
        for buffer in filter(None, op.results)
        if op.accumulates or last_use.get(buffer, 0) > number + 1
    )
    return [buffer for buffer in dict.fromkeys(lasting) if buffer.whole.is_static and buffer.size]
