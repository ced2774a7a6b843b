"""The two passes over a split graph: forward for what may be nonzero, then backward for what is needed."""

from collections import Counter
from dataclasses import replace

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.compiler.ir.op_costs import count_flops, match_kernel
from csrun.compiler.liveness.facts import Facts
from csrun.compiler.liveness.hiding import find_hidden_scores
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.obstacle import find_obstacle
from csrun.compiler.liveness.rules import Rule, rule_for
from csrun.runtime.ops import masked


def skip_dead_tokens(graph: Graph, batch_size: int, parts: int) -> Graph:
    facts = Facts(graph, parts)
    find_hidden_scores(graph, facts)
    rules = [
        Rule(op, facts) if op.phase is Phase.FINISH else rule_for(op, facts)
        for op in graph.ops
        if op.phase is not Phase.SETUP
    ]
    for rule in rules:
        for buffer, nonzero in zip(rule.op.outputs, rule.nonzero(), strict=False):
            if not nonzero.is_full:
                facts.nonzeros[buffer] = facts.in_memory(nonzero, buffer.whole)
    for buffer in graph.results():
        facts.demand(buffer.whole)
    ops = [_with_masks(rule, facts) for rule in reversed(rules)][::-1]
    graph = replace(graph, skip_obstacle=find_obstacle(graph, facts, batch_size))
    if all(mask.distinct <= batch_size for rule in rules for mask in rule.masks.values()):
        return graph  # it tells only samples apart, which seldom pays for the masks
    setup = [op for op in graph.ops if op.phase is Phase.SETUP]
    share = _skipped_share(ops, parts)
    return replace(
        graph, ops=[*setup, *facts.ops.ops, share, *ops], skipped_share=share.result.whole
    ).pruned()


def _with_masks(rule: Rule, facts: Facts) -> Op:
    op = rule.op
    if not op.is_static:
        for buffer in op.inputs:
            if not buffer.shape:  # a number that a shape may depend on
                facts.demand(buffer.whole)
    needs = [
        facts.through(facts.needs[b], b.whole) if b in facts.needs else facts.full(b, False)
        for b in op.outputs
        if op.is_static and type(rule) is not Rule
    ]
    clears = {}
    for buffer, computed in zip(op.outputs, rule.compute(needs), strict=False):
        if buffer in facts.reads:
            read, filled = facts.reads[buffer], facts.in_memory(computed, buffer.whole)
            if not read.implies(filled):
                clears[op.results.index(buffer)] = _by_row(read & ~filled).operand()
    masks = {name: mask.operand() for name, mask in rule.masks.items() if not mask.is_full}
    return replace(op, masks=masks, clears=clears)


def _by_row(mask: Mask) -> Mask:
    """With one element for each run of memory in which it does not vary."""
    parts, size = mask.shape
    length, stride = mask.digits[-1] if mask.digits else (1, 1)
    row = 1 if stride else min(length, size)
    return mask.reshape(parts, size // row, row).any(-1).reshape(parts, size // row)


def _skipped_share(ops: list[Op], parts: int) -> Op:
    """The op that tells, for each batch, what share of the matmuls' and attention's arithmetic is skipped."""
    flops: Counter[View | None] = Counter()
    for op in ops:
        if match_kernel(op) in ("matmul", "attention", "convolution"):
            mask = next((op.masks[name] for name in ("rows", "inner", "queries") if name in op.masks), None)
            flops[mask and View(mask.buffer, (parts, mask.size), (mask.step, 1), mask.offset)] += int(
                count_flops(op)
            )
    masks = [mask for mask in flops if mask]
    args = {"masks": masks, "weights": [flops[mask] / flops.total() for mask in masks]}
    return Op(masked.dead_share, args, (Buffer((), (), torch.float32),), ops[0].origin, Phase.SETUP)
