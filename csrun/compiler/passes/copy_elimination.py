"""Removes ops whose result equals a tensor that already exists."""

from collections.abc import Callable
from dataclasses import replace

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Op, Phase


def drop_plain_copies(graph: Graph) -> Graph:
    """Remove copies that keep the dtype and layout. This is safe because buffers are never mutated."""
    readers = graph.readers()

    def original(op: Op) -> list[Buffer] | None:
        if op.name not in ("clone", "_to_copy", "cat") or len(op.operands) != 1 or not op.is_static:
            return None
        (source,), copy = op.operands, op.result
        if not copy.shape or (source.dtype, source.shape, source.step) != (copy.dtype, copy.shape, 0):
            return None
        is_identical = source.covers_buffer and source.has_strides(copy.strides)
        return [source.buffer] if is_identical and None not in readers[copy] else None

    return _drop_ops(graph, original)


def drop_repeated_setup(graph: Graph) -> Graph:
    """Compute identical setup ops only once. For example, every layer may convert the same attention mask."""
    first: dict[tuple, Op] = {}
    # Symbolic shapes refer to scalars outside the operands, where `_drop_ops` would not replace them.
    sizes = (buffer for op in graph.ops if not op.is_static for buffer in op.inputs)
    kept = {*graph.results(), *graph.from_weights(), *sizes}

    def earlier_outputs(op: Op) -> list[Buffer] | None:
        is_pure = op.phase is Phase.SETUP and op.is_static and op.rng_id is None and not op.written
        if not (is_pure and op.schema and op.target.namespace == "aten" and kept.isdisjoint(op.outputs)):
            return None
        layouts = [(b.shape, b.strides, b.dtype) for b in op.outputs]
        key = (op.target, repr([*op.args.values(), layouts]), *(view.buffer for view in op.operands))
        earlier = first.setdefault(key, op)
        return None if earlier is op else earlier.outputs

    return _drop_ops(graph, earlier_outputs)


def _drop_ops(graph: Graph, find_equal: Callable[[Op], list[Buffer] | None]) -> Graph:
    """Drop each op for which `find_equal` returns existing buffers, and make later ops read those instead."""
    substitutes: dict[Buffer, Buffer] = {}
    ops = []
    for op in graph.ops:
        if not substitutes.keys().isdisjoint(op.inputs):
            op = op.with_buffers(substitutes)
        if (equal := find_equal(op)) is None:
            ops.append(op)
        else:
            substitutes.update(zip(op.outputs, equal, strict=True))
    return replace(graph, ops=ops)
