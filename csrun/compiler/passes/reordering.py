"""Passes that change when work runs: delayed weight gradients, and recomputed activations."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op, Phase, ops_needed_for
from csrun.compiler.ir.op_costs import count_flops
from csrun.compiler.passes.streaming import layer_starts
from csrun.plan.cuts import balanced_cuts
from csrun.plan.plan import Region

WORTH_DELAYING_FLOPS = 8e6


def reorder(
    graph: Graph, regions: Sequence[Region], stage_starts: list[int], *, recomputes: bool, streams: bool
) -> Graph:
    """Reorder a lowered graph for a pipeline, or for weight streaming if `streams` is true."""
    if streams:
        return _recompute_activations(graph, layer_starts(graph))
    if recomputes:  # recomputing in sqrt(n) blocks of regions needs the least memory
        blocks = balanced_cuts([r.activation_bytes for r in regions], math.isqrt(len(regions) - 1) + 1)
        return _recompute_activations(graph, sorted({*stage_starts, *blocks}))
    return _delay_weight_gradients(graph) if len(stage_starts) > 1 else graph


def _delay_weight_gradients(graph: Graph) -> Graph:
    """Move large backward ops that no earlier region waits for into the WEIGHTS phase.

    A stage can then send its input gradients sooner, and compute weight gradients while it would be idle.
    """
    backward = [op for op in graph.ops if op.phase is Phase.BACKWARD]
    made_in = {buffer: op.region for op in backward for buffer in op.outputs}
    awaited = [b for op in backward for b in op.inputs if made_in.get(b, op.region) != op.region]
    urgent = set(ops_needed_for(awaited, backward))
    delayed: set[Buffer] = set()
    ops = []
    for op in graph.ops:
        can_wait = op.phase is Phase.BACKWARD and op not in urgent
        if can_wait and (count_flops(op) >= WORTH_DELAYING_FLOPS or not delayed.isdisjoint(op.inputs)):
            op = replace(op, phase=Phase.WEIGHTS)
            delayed.update(op.outputs)
        ops.append(op)
    return replace(graph, ops=ops)


def _recompute_activations(graph: Graph, block_starts: list[int]) -> Graph:
    """Apply activation checkpointing to blocks of regions. `block_starts` holds each block's first region.

    Only the inputs of each block are kept, and the backward pass recomputes the rest. A recomputed random op
    keeps its `rng_id`, so it draws the same numbers.
    """
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    block_of = {op: bisect.bisect(block_starts, op.region) for op in graph.ops}
    made_in = {buffer: block_of[op] for op in forward for buffer in op.outputs}
    kept = {b for op in forward for b in op.inputs if made_in.get(b, block_of[op]) != block_of[op]}
    repeatable: dict[int, list[Op]] = {}
    for op in forward:
        if op.is_static and kept.isdisjoint(op.outputs) and not op.accumulates and op.name != "cross_entropy":
            repeatable.setdefault(block_of[op], []).append(op)
    recomputed: dict[Buffer, Buffer] = {}
    ops, block = [], None
    for op in graph.ops:
        if op.phase is Phase.BACKWARD:
            if block_of[op] != block:
                block, remaining = block_of[op], repeatable.get(block_of[op], [])
                recomputed.clear()
            needed = ops_needed_for(op.inputs, remaining)
            for source in needed:
                results = tuple(replace(result) if result else None for result in source.results)
                ops.append(source.with_buffers(recomputed, results=results, phase=op.phase, region=op.region))
                recomputed |= zip(source.outputs, ops[-1].outputs, strict=True)
            remaining = [source for source in remaining if source not in needed]
            op = op.with_buffers(recomputed)
        ops.append(op)
    return replace(graph, ops=ops).pruned()
