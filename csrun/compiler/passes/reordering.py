"""Moves work in time: weight gradients to when a stage would wait, activations to when they are needed."""

import bisect
from dataclasses import replace

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op, Phase, ops_behind
from csrun.compiler.ir.op_costs import count_flops

WORTH_DELAYING_FLOPS = 8e6


def delay_weight_gradients(graph: Graph) -> Graph:
    """Large backward ops that no earlier region waits for go into the WEIGHTS phase."""
    backward = [op for op in graph.ops if op.phase is Phase.BACKWARD]
    made_in = {buffer: op.region for op in backward for buffer in op.outputs}
    awaited = [b for op in backward for b in op.inputs if made_in.get(b, op.region) != op.region]
    urgent = set(ops_behind(awaited, backward))
    delayed: set[Buffer] = set()
    ops = []
    for op in graph.ops:
        can_wait = op.phase is Phase.BACKWARD and op not in urgent
        if can_wait and (count_flops(op) >= WORTH_DELAYING_FLOPS or not delayed.isdisjoint(op.inputs)):
            op = replace(op, phase=Phase.WEIGHTS)
            delayed.update(op.outputs)
        ops.append(op)
    return replace(graph, ops=ops)


def recompute_activations(graph: Graph, stage_starts: list[int]) -> Graph:
    """Keep only what enters each run of regions, given by its first; the backward pass makes the rest again.

    A random op keeps its number, so it draws the same mask.
    """
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    runs = {op: bisect.bisect(stage_starts, op.region) for op in graph.ops}
    made_in = {buffer: runs[op] for op in forward for buffer in op.outputs}
    kept = {b for op in forward for b in op.inputs if made_in.get(b, runs[op]) != runs[op]}
    repeatable: dict[int, list[Op]] = {}
    for op in forward:
        if op.is_static and kept.isdisjoint(op.outputs) and not op.accumulates and op.name != "cross_entropy":
            repeatable.setdefault(runs[op], []).append(op)
    again: dict[Buffer, Buffer] = {}

    def repeated(view: View) -> View:
        return replace(view, buffer=again[view.buffer]) if view.buffer in again else view

    ops, run = [], None
    for op in graph.ops:
        if op.phase is Phase.BACKWARD:
            if runs[op] != run:
                run, waiting = runs[op], repeatable.get(runs[op], [])
                again.clear()
            for source in (needed := ops_behind(op.inputs, waiting)):
                results = tuple(result and replace(result) for result in source.results)
                ops.append(source.with_operands(repeated, results=results, phase=op.phase, region=op.region))
                again |= zip(source.outputs, ops[-1].outputs, strict=True)
            waiting = [source for source in waiting if source not in needed]
            op = op.with_operands(repeated)
        ops.append(op)
    return replace(graph, ops=ops).pruned()
