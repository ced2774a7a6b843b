"""Weight streaming: a system works on one layer at a time, and what it needs later waits in the store.

turn    setup  F0  F1  F2  B2  B1  B0  finish
stored         `---|---------------'            F0's input, from which B0 computes the rest again
                           `-----------'        B2's weight gradients
"""

import bisect
import itertools
from collections.abc import Iterable

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op, Phase

MAX_REGIONS_PER_LAYER = 8


def layer_starts(graph: Graph) -> list[int]:
    """The first region of each layer. A layer ends where little passes on, as after a residual block."""
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    last_read = {buffer: op.region for op in forward for buffer in op.inputs}
    changes = [0] * (max(op.region for op in graph.ops) + 2)
    for op in forward:
        for buffer in op.outputs:
            changes[op.region + 1] += buffer.nbytes
            changes[max(last_read.get(buffer, 0), op.region) + 1] -= buffer.nbytes
    entering = list(itertools.accumulate(changes))[:-1]
    starts = [0]
    for region in range(1, len(entering)):
        is_narrow = entering[region] == min(entering[max(region - 1, 1) : region + 2])
        if is_narrow or region - starts[-1] == MAX_REGIONS_PER_LAYER:
            starts.append(region)
    return starts


def turns(ops: Iterable[Op], starts: list[int]) -> list[list[Op]]:
    """The ops in the order in which they run, grouped by their phase and layer."""
    ordered = sorted(ops, key=lambda op: op.phase)
    groups = itertools.groupby(ordered, lambda op: (op.phase, bisect.bisect(starts, op.region)))
    return [list(group) for _, group in groups]


def stored_buffers(turns: list[list[Op]], results: Iterable[Buffer]) -> list[Buffer]:
    """Those that outlast the turn after their own."""
    last_use = {buffer: number for number, turn in enumerate(turns) for op in turn for buffer in op.inputs}
    last_use |= dict.fromkeys(results, len(turns) + 1)
    lasting = (
        buffer
        for number, turn in enumerate(turns)
        for op in turn
        for buffer in filter(None, op.results)
        if op.accumulates or last_use.get(buffer, 0) > number + 1
    )
    return [buffer for buffer in dict.fromkeys(lasting) if buffer.whole.is_static and buffer.size]
