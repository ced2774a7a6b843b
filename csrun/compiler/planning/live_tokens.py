"""Evaluates a graph's liveness masks on the first few batches, so that the planner can count live tokens."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy
import torch
from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, InputKind, ops_needed_for
from csrun.compiler.ir.interpreter import run_ops, using_threads, value_of
from csrun.compiler.liveness.diagnostics import attention_biases, describe_weak_mask
from csrun.runtime.ops.basic import storage

BatchTensors = Mapping[Buffer, Tensor]  # the graph's inputs for one batch, except the weights


def batch_tensors(
    graph: Graph, batches: Sequence[Sequence[Tensor]], constants: dict[int, Tensor], state: dict[str, Tensor]
) -> list[BatchTensors]:
    """Map the graph's input buffers to their tensors, for each batch."""
    stored: dict[Any, Tensor] = {**constants, **state}
    keys = {b: graph.sources[b].key for b in graph.inputs_of(InputKind.CONSTANT, InputKind.BUFFER)}
    shared = {buffer: storage(stored[key]) for buffer, key in keys.items() if key in stored}
    inputs = graph.inputs_of(InputKind.BATCH)
    return [shared | dict(zip(inputs, map(Tensor.contiguous, batch), strict=True)) for batch in batches]


def typical_batch(graph: Graph, batches: Sequence[BatchTensors]) -> tuple[BatchTensors, float] | None:
    """Return the batch whose skipped fraction is nearest to the mean, and that mean."""
    if not graph.skipped_share:
        return None
    setup, fractions = ops_needed_for([graph.skipped_share.buffer], graph.ops), []
    for batch in batches:
        with _ignoring_bad_batches():
            run_ops(setup, tensors := dict(batch))
            fractions.append((batch, tensors[graph.skipped_share.buffer].item()))
    if not fractions:
        return None
    mean = statistics.fmean(fraction for _, fraction in fractions)
    return min(fractions, key=lambda pair: abs(pair[1] - mean))[0], mean


def typical_masks(graph: Graph, num_micro_batches: int, batch: BatchTensors) -> dict[View, Tensor]:
    """Return each mask's value in the micro-batch whose number of live rows is nearest to the mean."""
    masks = list(dict.fromkeys(m for op in graph.ops for m in op.all_masks))
    values = {}
    with _ignoring_bad_batches():
        run_ops(ops_needed_for([mask.buffer for mask in masks], graph.ops), tensors := dict(batch))
        for mask in masks:
            by_micro_batch = value_of(tensors, mask.spread(num_micro_batches))
            counts = numpy.array([numpy.count_nonzero(row) for row in by_micro_batch.numpy()])
            values[mask] = by_micro_batch[abs(counts - counts.mean()).argmin()].clone()
    return values


def find_weak_mask(graph: Graph, batches: Sequence[BatchTensors]) -> str | None:
    """Describe an attention mask, such as -10,000, that is too small to prove that padding is hidden."""
    biases = {view: op for op, view in attention_biases(graph)}
    setup = ops_needed_for([view.buffer for view in biases], graph.ops)
    for batch in batches[:1]:
        with _ignoring_bad_batches():
            run_ops(setup, tensors := dict(batch))
            for view, op in biases.items():
                if description := describe_weak_mask(op, value_of(tensors, view)):
                    return description
    return None


@contextmanager
def _ignoring_bad_batches() -> Iterator[None]:
    """Ignore errors from a bad batch, which the run reports when it gets there, and leave the RNG as is."""
    with (
        suppress(RuntimeError, LookupError, TypeError, ValueError),
        torch.random.fork_rng(devices=[]),
        using_threads(1),
    ):
        yield
