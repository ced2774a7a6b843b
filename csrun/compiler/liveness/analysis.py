"""The two passes over a split graph: forward for what may be nonzero, then backward for what is needed."""

from collections import Counter
from dataclasses import replace

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.compiler.ir.op_costs import count_flops, match_kernel
from csrun.compiler.liveness.attention_masks import track_attention_masks
from csrun.compiler.liveness.diagnostics import find_obstacle
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules import rule_for
from csrun.compiler.liveness.rules.base import Rule
from csrun.compiler.liveness.state import LivenessState
from csrun.runtime.ops import masked


def skip_dead_tokens(graph: Graph, batch_size: int, num_micro_batches: int) -> Graph:
    """Return the graph with masks on its ops, and with the setup ops that compute those masks."""
    state = LivenessState(graph, num_micro_batches)
    track_attention_masks(graph, state)
    rules = [rule_for(op, state) for op in graph.ops if op.phase is not Phase.SETUP]
    for rule in rules:
        for buffer, nonzero in zip(rule.op.outputs, rule.nonzero(), strict=False):
            if not nonzero.is_full:
                state.nonzeros[buffer] = state.to_buffer(nonzero, buffer.whole)
    for buffer in graph.results():
        state.require(buffer.whole)
    ops = [_with_masks(rule, state) for rule in reversed(rules)][::-1]
    graph = replace(graph, skip_obstacle=find_obstacle(graph, state, batch_size))
    if all(mask.num_values <= batch_size for rule in rules for mask in rule.masks.values()):
        return graph  # only whole samples could be skipped, which seldom pays for the masks
    setup = [op for op in graph.ops if op.phase is Phase.SETUP]
    share = _skipped_share(ops, num_micro_batches)
    ops = [*setup, *state.builder.ops, share, *ops]
    return replace(graph, ops=ops, skipped_share=share.result.whole).pruned()


def _with_masks(rule: Rule, state: LivenessState) -> Op:
    """Pass the needs of an op's results on to its operands, and return the op with its masks."""
    op = rule.op
    if not op.is_static:
        for buffer in op.inputs:
            if not buffer.shape:  # a number that a shape may depend on
                state.require(buffer.whole)
    needs = []
    if op.is_static and type(rule) is not Rule:  # the default rule does not look at them
        needs = [state.needed(buffer) for buffer in op.outputs]
    clears = {}
    for buffer, computed in zip(op.outputs, rule.propagate(needs), strict=False):
        if buffer in state.reads:
            read, filled = state.reads[buffer], state.to_buffer(computed, buffer.whole)
            if not read.implies(filled):
                clears[op.results.index(buffer)] = _by_row(read & ~filled).operand()
    masks = {name: mask.operand() for name, mask in rule.masks.items() if not mask.is_full}
    return replace(op, masks=masks, clears=clears)


def _by_row(mask: Mask) -> Mask:
    """Shrink a flat mask to one element for each run of memory in which it does not vary."""
    count, size = mask.shape
    length, stride = mask.layout[-1] if mask.layout else (1, 1)
    row = 1 if stride else min(length, size)
    return mask.reshape(count, size // row, row).any(-1).flat()


def _skipped_share(ops: list[Op], num_micro_batches: int) -> Op:
    """Return the op that computes which fraction of a batch's matmul and attention FLOPs is skipped."""
    flops: Counter[View | None] = Counter()
    for op in ops:
        if match_kernel(op) in ("matmul", "attention", "convolution"):
            mask = next((op.masks[name] for name in ("rows", "inner", "queries") if name in op.masks), None)
            if mask:
                mask = View(mask.buffer, (num_micro_batches, mask.size), (mask.step, 1), mask.offset)
            flops[mask] += int(count_flops(op))
    masks = [mask for mask in flops if mask]
    args = {"masks": masks, "weights": [flops[mask] / flops.total() for mask in masks]}
    return Op(masked.dead_share, args, (Buffer((), (), torch.float32),), ops[0].origin, Phase.SETUP)
