"""Removes passes over memory that autograd makes and the result does not need."""

from dataclasses import replace

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.runtime.ops import basic


def drop_plain_copies(graph: Graph) -> Graph:
    """No buffer is ever changed, so a copy with the same type and layout can be the original."""
    same: dict[Buffer, Buffer] = {}
    readers = graph.readers()

    def original(view: View) -> View:
        return replace(view, buffer=same[view.buffer]) if view.buffer in same else view

    ops = []
    for op in graph.ops:
        if not same.keys().isdisjoint(op.inputs):
            op = op.with_operands(original)
        if (
            op.name in ("clone", "_to_copy", "cat")
            and len(op.operands) == 1
            and op.is_static
            and op.result.shape
        ):
            (source,), copy = op.operands, op.result
            alike = (source.dtype, source.shape, source.step) == (copy.dtype, copy.shape, 0)
            if (
                alike
                and source.covers_buffer
                and source.has_strides(copy.strides)
                and None not in readers[copy]
            ):
                same[copy] = source.buffer
                continue
        ops.append(op)
    return replace(graph, ops=ops)


def drop_repeated_setup(graph: Graph) -> Graph:
    """Each layer may convert the same attention mask for itself. One copy serves them all."""
    same: dict[Buffer, Buffer] = {}
    first: dict[tuple, Op] = {}
    # A number that a shape depends on is named in other places than operands.
    sizes = (buffer for op in graph.ops if not op.is_static for buffer in op.inputs)
    kept = {*graph.results(), *graph.from_weights(), *sizes}
    ops = []
    for op in graph.ops:
        if not same.keys().isdisjoint(op.inputs):
            op = op.with_operands(lambda view: replace(view, buffer=same.get(view.buffer, view.buffer)))
        is_pure = op.phase is Phase.SETUP and op.is_static and op.rng_id is None and not op.written
        if is_pure and op.schema and op.target.namespace == "aten" and kept.isdisjoint(op.outputs):
            layouts = [(b.shape, b.strides, b.dtype) for b in op.outputs]
            key = (op.target, repr([*op.args.values(), layouts]), *(view.buffer for view in op.operands))
            if (earlier := first.setdefault(key, op)) is not op:
                same.update(zip(op.outputs, earlier.outputs, strict=True))
                continue
        ops.append(op)
    return replace(graph, ops=ops)


def add_embedding_rows(graph: Graph) -> Graph:
    """Where a table has a gradient from elsewhere, as a tied one has, add the looked-up rows to that."""
    makers, readers = graph.makers(), graph.readers()

    def by_rows(op: Op) -> Op:
        if op.name != "add" or len(op.operands) != 2 or op.args["alpha"] != 1 or not op.is_static:
            return op
        for dense, other in (op.operands, op.operands[::-1]):
            lookup = makers.get(dense.buffer)
            if not lookup or lookup.name != "embedding_dense_backward" or readers[dense.buffer] != [op]:
                continue
            rows, indices = lookup.operands
            is_plain = lookup.args["padding_idx"] < 0 and not lookup.args["scale_grad_by_freq"]
            lines_up = (
                dense == dense.buffer.whole and other.shape == dense.shape and other.dtype == dense.dtype
            )
            if is_plain and lines_up and lookup.is_static and lookup.phase is op.phase is not Phase.SETUP:
                return replace(
                    op, target=basic.add_rows, args={"table": other, "indices": indices, "rows": rows}
                )
        return op

    return replace(graph, ops=list(map(by_rows, graph.ops))).pruned()
