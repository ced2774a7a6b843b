"""Adds an embedding's gradient row by row to the table's other gradient, if it has one.

A table that is tied to the output layer has two gradients. Autograd scatters the embedding's rows into a
table of zeros, and then adds the two tables. This pass replaces both ops with one `index_add`.
codegen/tied_weights.py decides which stage runs that sum.
"""

from dataclasses import replace

from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.runtime.ops import basic


def fuse_embedding_gradients(graph: Graph) -> Graph:
    producers, readers = graph.producers(), graph.readers()

    def fused(op: Op) -> Op:
        if op.name != "add" or len(op.operands) != 2 or op.args["alpha"] != 1 or not op.is_static:
            return op
        for dense, other in (op.operands, op.operands[::-1]):
            scatter = producers.get(dense.buffer)
            if not scatter or scatter.name != "embedding_dense_backward" or readers[dense.buffer] != [op]:
                continue
            rows, indices = scatter.operands
            is_plain = scatter.args["padding_idx"] < 0 and not scatter.args["scale_grad_by_freq"]
            matches = dense == dense.buffer.whole and (other.shape, other.dtype) == (dense.shape, dense.dtype)
            in_same_phase = scatter.phase is op.phase and op.phase is not Phase.SETUP
            if is_plain and matches and scatter.is_static and in_same_phase:
                args = {"table": other, "indices": indices, "rows": rows}
                return replace(op, target=basic.add_rows, args=args)
        return op

    return replace(graph, ops=list(map(fused, graph.ops))).pruned()
