"""Runs the passes in order, from the traced graph to the lowered graph that plans are made from."""

from csrun.compiler.ir.graph import Graph
from csrun.compiler.liveness.analysis import skip_dead_tokens
from csrun.compiler.microbatching.split import split_batch
from csrun.compiler.passes.chunked_logits import chunk_large_logits
from csrun.compiler.passes.copy_elimination import drop_plain_copies, drop_repeated_setup
from csrun.compiler.passes.embedding_gradients import fuse_embedding_gradients
from csrun.compiler.passes.fused_loss import fuse_cross_entropy
from csrun.compiler.passes.keyed_dropout import use_keyed_dropout
from csrun.compiler.passes.token_sort import drop_token_sorts


def lower(graph: Graph, batch_size: int, num_micro_batches: int, *, skips_dead_tokens: bool = True) -> Graph:
    """Split the graph into micro-batches and optimise it. Raises CannotSplit if that would be inexact."""
    graph = use_keyed_dropout(graph)
    if num_micro_batches > 1:
        graph = drop_token_sorts(graph)
    graph = split_batch(graph, batch_size, num_micro_batches)
    graph = drop_plain_copies(graph)
    graph = drop_repeated_setup(graph)
    graph = fuse_cross_entropy(graph)
    if skips_dead_tokens:
        graph = skip_dead_tokens(graph, batch_size, num_micro_batches)
    graph = chunk_large_logits(graph, num_micro_batches)
    return fuse_embedding_gradients(graph)
