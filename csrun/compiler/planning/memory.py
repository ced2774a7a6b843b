"""How much memory a plan's stages need for their tensors."""

import bisect
from collections.abc import Sequence

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.compiler.passes.streaming import stored_buffers, turns
from csrun.plan.plan import Region
from csrun.plan.schedule import backlog, lead

UPDATE_COPIES = 6  # a weight, its gradient, two moments and the optimizer's own temporaries


def stage_bytes(graph: Graph, regions: Sequence[Region], stage_starts: list[int], parts: int) -> list[int]:
    totals = [0] * len(stage_starts)
    passes: list[list[Op]] = [[] for _ in stage_starts]
    for index, region in enumerate(regions):
        totals[bisect.bisect(stage_starts, index) - 1] += region.state_bytes
    gradients = {view.buffer for view in graph.gradients.values()}  # the regions have counted these
    for op in sorted(graph.ops, key=lambda op: op.phase):
        stage = bisect.bisect(stage_starts, op.region) - 1
        if op.phase in (Phase.SETUP, Phase.FINISH) or op.accumulates:
            totals[stage] += sum(buffer.nbytes for buffer in op.outputs if buffer not in gradients)
        if op.phase not in (Phase.SETUP, Phase.FINISH):
            passes[stage].append(op)
    makers = {
        buffer: stage
        for stage, ops in enumerate(passes)
        for op in ops
        if not op.accumulates
        for buffer in op.outputs
    }
    for stage, ops in enumerate(passes):
        peak, held = _footprint(ops, gradients)
        received = {buffer for op in ops for buffer in op.inputs if makers.get(buffer, stage) != stage}
        totals[stage] += peak + 2 * parts * sum(buffer.nbytes for buffer in received)
        totals[stage] += (min(lead(stage, len(stage_starts)), parts) - 1) * held.get(Phase.BACKWARD, 0)
        totals[stage] += min(backlog(stage), parts - 1) * held.get(Phase.WEIGHTS, 0)
    return totals


def streamed_bytes(graph: Graph, layer_starts: list[int]) -> int:
    """What one system holds under weight streaming: its work, and what two turns use of the store."""
    in_turns = turns(graph.ops, layer_starts)
    stored = {*stored_buffers(in_turns, graph.results()), *graph.sources}
    peak, _ = _footprint([op for turn in in_turns for op in turn], stored)
    touched = [{b for op in turn for b in (*op.inputs, *op.outputs)} & stored for turn in in_turns]
    window = 2 * max(sum(buffer.nbytes for buffer in buffers) for buffers in touched)
    largest = max((view.buffer.nbytes for view in graph.gradients.values()), default=0)
    return peak + max(window, UPDATE_COPIES * largest)


def _footprint(ops: list[Op], ignored: set[Buffer]) -> tuple[int, dict[Phase, int]]:
    """The most that one micro-batch holds, and what it holds when each phase begins."""
    last_use = {buffer: op for op in ops for buffer in (*op.outputs, *op.inputs)}
    live: set[Buffer] = set()
    size = peak = 0
    held: dict[Phase, int] = {}
    for op in ops:
        held.setdefault(op.phase, size)
        made = set() if op.accumulates else set(op.outputs) - ignored
        live |= made
        size += sum(buffer.nbytes for buffer in made)
        peak = max(peak, size)
        dead = {buffer for buffer in (*op.outputs, *op.inputs) if last_use[buffer] is op} & live
        live -= dead
        size -= sum(buffer.nbytes for buffer in dead)
    return peak, held
