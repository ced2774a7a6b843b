"""Computes a graph's masks for the first few batches, so that the planner counts live tokens."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy
import torch
from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, InputKind, ops_behind
from csrun.compiler.liveness.obstacle import attention_biases, describe_weak_mask
from csrun.compiler.planning.running import run_ops, using_threads, value_of
from csrun.runtime.ops.basic import storage

Sample = Mapping[Buffer, Tensor]  # the sources of a graph, for one batch


def samples_of(
    graph: Graph,
    batches: Sequence[Sequence[Tensor]],
    constants: Mapping[int, Tensor],
    state: Mapping[str, Tensor],
) -> list[Sample]:
    stored: dict[Any, Tensor] = {**constants, **state}
    keys = {b: graph.sources[b].key for b in graph.inputs_of(InputKind.CONSTANT, InputKind.BUFFER)}
    shared = {buffer: storage(stored[key]) for buffer, key in keys.items() if key in stored}
    inputs = graph.inputs_of(InputKind.BATCH)
    return [shared | dict(zip(inputs, map(Tensor.contiguous, batch), strict=True)) for batch in batches]


def typical_sample(graph: Graph, samples: Sequence[Sample]) -> tuple[Sample, float] | None:
    """The one whose skipped share is nearest to the mean, and that mean."""
    if not graph.skipped_share:
        return None
    setup, shares = ops_behind([graph.skipped_share.buffer], graph.ops), []
    for sample in samples:
        with _trying():
            run_ops(setup, tensors := dict(sample))
            shares.append((sample, tensors[graph.skipped_share.buffer].item()))
    if not shares:
        return None
    mean = statistics.fmean(share for _, share in shares)
    return min(shares, key=lambda pair: abs(pair[1] - mean))[0], mean


def typical_masks(graph: Graph, parts: int, sample: Sample) -> dict[View, Tensor]:
    """Each mask, in the micro-batch in which it is nearest to its mean."""
    masks = list(dict.fromkeys(m for op in graph.ops for m in (*op.masks.values(), *op.clears.values())))
    values = {}
    with _trying():
        run_ops(ops_behind([mask.buffer for mask in masks], graph.ops), tensors := dict(sample))
        for mask in masks:
            by_part = value_of(tensors, mask.spread(parts))
            counts = numpy.array([numpy.count_nonzero(part) for part in by_part.numpy()])
            values[mask] = by_part[abs(counts - counts.mean()).argmin()].clone()
    return values


def find_weak_mask(graph: Graph, samples: Sequence[Sample]) -> str | None:
    """Names an attention mask, such as one of -10,000, that keeps padding from being skipped."""
    biases = {view: op for op, view in attention_biases(graph)}
    setup = ops_behind([view.buffer for view in biases], graph.ops)
    for sample in samples[:1]:
        with _trying():
            run_ops(setup, tensors := dict(sample))
            return next(
                filter(None, (describe_weak_mask(op, value_of(tensors, v)) for v, op in biases.items())), None
            )
    return None


@contextmanager
def _trying() -> Iterator[None]:
    """What a bad batch raises is for the run to report, when it gets there."""
    with (
        suppress(RuntimeError, LookupError, TypeError, ValueError),
        torch.random.fork_rng(devices=[]),
        using_threads(1),
    ):
        yield
