"""Runs the passes in order, from the traced graph to the graph that the stages execute."""

import math
from collections.abc import Sequence

from csrun.compiler.ir.graph import Graph
from csrun.compiler.liveness.analysis import skip_dead_tokens
from csrun.compiler.microbatching.split import split_batch
from csrun.compiler.passes.chunked_logits import chunk_large_logits
from csrun.compiler.passes.copy_elimination import drop_plain_copies, drop_repeated_setup
from csrun.compiler.passes.embedding_gradients import fuse_embedding_gradients
from csrun.compiler.passes.fused_loss import fuse_cross_entropy
from csrun.compiler.passes.keyed_dropout import use_keyed_dropout
from csrun.compiler.passes.reordering import delay_weight_gradients, recompute_activations
from csrun.compiler.passes.streaming import layer_starts
from csrun.plan.cuts import balanced_cuts
from csrun.plan.plan import Region


def lower(graph: Graph, batch_size: int, num_micro_batches: int, *, skips_dead_tokens: bool = True) -> Graph:
    """Split the graph into micro-batches and optimise it. Raises CannotSplit if that would be inexact."""
    graph = use_keyed_dropout(graph)
    graph = split_batch(graph, batch_size, num_micro_batches)
    graph = drop_plain_copies(graph)
    graph = drop_repeated_setup(graph)
    graph = fuse_cross_entropy(graph)
    if skips_dead_tokens:
        graph = skip_dead_tokens(graph, batch_size, num_micro_batches)
    graph = chunk_large_logits(graph, num_micro_batches)
    return fuse_embedding_gradients(graph)


def reorder(graph: Graph, regions: Sequence[Region], stage_starts: list[int], *, recomputes: bool) -> Graph:
    """Reorder a lowered graph for a pipeline. `stage_starts` holds each stage's first region."""
    if recomputes:  # recomputing in sqrt(n) blocks of regions needs the least memory
        blocks = balanced_cuts([r.activation_bytes for r in regions], math.isqrt(len(regions) - 1) + 1)
        return recompute_activations(graph, sorted({*stage_starts, *blocks}))
    return delay_weight_gradients(graph) if len(stage_starts) > 1 else graph


def reorder_for_streaming(graph: Graph) -> tuple[Graph, list[int]]:
    """Reorder a lowered graph for weight streaming. Also return each layer's first region."""
    starts = layer_starts(graph)
    return recompute_activations(graph, starts), starts
