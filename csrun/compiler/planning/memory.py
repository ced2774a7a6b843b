"""Estimates the peak memory of the tensors in a pipeline stage, or under weight streaming."""

import bisect
from collections.abc import Sequence

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.compiler.passes.streaming import split_into_layer_passes, stored_buffers
from csrun.plan.plan import Region
from csrun.plan.schedule import backlog, warmup_forwards

UPDATE_COPIES = 6  # a weight, its gradient, two moments and the optimizer's own temporaries


def stage_bytes(
    graph: Graph, regions: Sequence[Region], stage_starts: list[int], num_micro_batches: int
) -> list[int]:
    """Return each stage's peak bytes: its state, its messages, and the micro-batches in flight."""
    totals = [0] * len(stage_starts)
    per_micro_batch: list[list[Op]] = [[] for _ in stage_starts]
    for index, region in enumerate(regions):
        totals[bisect.bisect(stage_starts, index) - 1] += region.state_bytes
    gradients = {view.buffer for view in graph.gradients.values()}  # already in `Region.state_bytes`
    producing_stage: dict[Buffer, int] = {}
    for op in sorted(graph.ops, key=lambda op: op.phase):
        stage = bisect.bisect(stage_starts, op.region) - 1
        is_per_batch = op.phase in (Phase.SETUP, Phase.FINISH)
        if not is_per_batch:
            per_micro_batch[stage].append(op)
        if is_per_batch or op.accumulates:
            totals[stage] += sum(buffer.nbytes for buffer in op.outputs if buffer not in gradients)
        else:
            producing_stage |= dict.fromkeys(op.outputs, stage)
    for stage, ops in enumerate(per_micro_batch):
        peak, held = _footprint(ops, gradients)
        received = {b for op in ops for b in op.inputs if producing_stage.get(b, stage) != stage}
        totals[stage] += peak + 2 * num_micro_batches * sum(buffer.nbytes for buffer in received)
        in_flight = min(warmup_forwards(stage, len(stage_starts)), num_micro_batches)
        totals[stage] += (in_flight - 1) * held.get(Phase.BACKWARD, 0)
        totals[stage] += min(backlog(stage), num_micro_batches - 1) * held.get(Phase.WEIGHTS, 0)
    return totals


def streamed_bytes(graph: Graph, layer_starts: list[int]) -> int:
    """Return one system's peak bytes: its temporaries, plus the stored tensors of two layer passes."""
    layer_passes = split_into_layer_passes(graph.ops, layer_starts)
    stored = {*stored_buffers(layer_passes, graph.results()), *graph.sources}
    peak, _ = _footprint([op for ops in layer_passes for op in ops], stored)
    touched = [{b for op in ops for b in (*op.inputs, *op.outputs)} & stored for ops in layer_passes]
    window = 2 * max(sum(buffer.nbytes for buffer in buffers) for buffers in touched)
    largest = max((view.buffer.nbytes for view in graph.gradients.values()), default=0)
    return peak + max(window, UPDATE_COPIES * largest)


def _footprint(ops: list[Op], ignored: set[Buffer]) -> tuple[int, dict[Phase, int]]:
    """Return the peak bytes of one micro-batch, and its live bytes at the start of each phase."""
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
