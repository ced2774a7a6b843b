"""The order of the passes, from the traced graph to the one that a plan's stages run."""

import math
from collections.abc import Sequence

from csrun.compiler.ir.graph import Graph
from csrun.compiler.liveness.analysis import skip_dead_tokens
from csrun.compiler.microbatching.split import split_batch
from csrun.compiler.passes.chunked_logits import chunk_large_logits
from csrun.compiler.passes.fused_loss import fuse_cross_entropy
from csrun.compiler.passes.keyed_dropout import use_keyed_dropout
from csrun.compiler.passes.reordering import delay_weight_gradients, recompute_activations
from csrun.compiler.passes.sparing import add_embedding_rows, drop_plain_copies, drop_repeated_setup
from csrun.compiler.passes.streaming import layer_starts
from csrun.plan.cuts import balanced_cuts
from csrun.plan.plan import Region


def lower(graph: Graph, batch_size: int, parts: int, *, skips_dead_tokens: bool = True) -> Graph:
    """Raises CannotSplit."""
    graph = split_batch(use_keyed_dropout(graph), batch_size, parts)
    graph = fuse_cross_entropy(drop_repeated_setup(drop_plain_copies(graph)))
    if skips_dead_tokens:
        graph = skip_dead_tokens(graph, batch_size, parts)
    return add_embedding_rows(chunk_large_logits(graph, parts))


def reorder(graph: Graph, regions: Sequence[Region], stage_starts: list[int], *, recomputes: bool) -> Graph:
    """For a pipeline. `stage_starts` holds each stage's first region."""
    if recomputes:  # runs of about the square root of the regions keep the least
        runs = balanced_cuts([r.activation_bytes for r in regions], math.isqrt(len(regions) - 1) + 1)
        return recompute_activations(graph, sorted({*stage_starts, *runs}))
    return delay_weight_gradients(graph) if len(stage_starts) > 1 else graph


def reorder_for_streaming(graph: Graph) -> tuple[Graph, list[int]]:
    """Also returns each layer's first region."""
    starts = layer_starts(graph)
    return recompute_activations(graph, starts), starts
