"""Computes a graph's masks for the first few batches, so that the planner counts live tokens."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from csrun.compiler.buffers import Buffer, View
from csrun.compiler.graph import Graph, SourceKind, ops_behind
from csrun.compiler.liveness.obstacle import attention_biases, describe_weak_mask
from csrun.compiler.planning.running import run_ops, value_of
from csrun.compiler.support import storage

Sample = Mapping[Buffer, Tensor]  # the sources of a graph, for one batch


class TypicalMasks(NamedTuple):
    """A mask that is missing counts as true everywhere."""

    values: dict[View, Tensor]  # of the micro-batch in which each has the nearest to its mean live share
    skipped_share: float | None = None


def samples_of(
    graph: Graph,
    batches: Sequence[Sequence[Tensor]],
    constants: Mapping[int, Tensor],
    state: Mapping[str, Tensor],
) -> list[Sample]:
    stored: dict[Any, Tensor] = {**constants, **state}
    keys = {b: graph.sources[b].key for b in graph.sources_of(SourceKind.CONSTANT, SourceKind.BUFFER)}
    shared = {buffer: storage(stored[key]) for buffer, key in keys.items() if key in stored}
    inputs = graph.sources_of(SourceKind.BATCH)
    return [shared | dict(zip(inputs, map(Tensor.contiguous, batch), strict=True)) for batch in batches]


def typical_masks(graph: Graph, parts: int, samples: Sequence[Sample]) -> TypicalMasks:
    masks = list(dict.fromkeys(m for op in graph.ops for m in (*op.masks.values(), *op.clears.values())))
    if not graph.skipped_share:
        return TypicalMasks({})
    setup = ops_behind([view.buffer for view in (*masks, graph.skipped_share)], graph.ops)
    seen: dict[View, list[Tensor]] = {mask: [] for mask in masks}
    shares = []
    for sample in samples:
        with _trying():
            run_ops(setup, tensors := dict(sample))
            shares.append(tensors[graph.skipped_share.buffer].item())
            for mask in masks:
                by_part = replace(mask, shape=(parts, *mask.shape), strides=(mask.step, *mask.strides))
                seen[mask].append(value_of(tensors, by_part))
    if not shares:
        return TypicalMasks({})
    return TypicalMasks(
        {mask: _most_typical(torch.cat(seen[mask])) for mask in masks}, statistics.fmean(shares)
    )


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
    with suppress(RuntimeError, LookupError, TypeError, ValueError), torch.random.fork_rng(devices=[]):
        yield


def _most_typical(masks: Tensor) -> Tensor:
    counts = masks.flatten(1).numpy().sum(1)
    return masks[abs(counts - counts.mean()).argmin()].clone()
