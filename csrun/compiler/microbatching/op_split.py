"""Applies an op's rule to its actual shapes, to find how the op runs on one micro-batch."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Op
from csrun.compiler.microbatching import geometry
from csrun.compiler.microbatching.geometry import BatchAxis
from csrun.compiler.microbatching.rules import SUM, OpAxes, splittable_axes
from csrun.runtime.ops import basic


class OpSplit(NamedTuple):
    """One way to run an op on micro-batches."""

    operands: list[BatchAxis | None]  # None for one that every micro-batch needs whole
    results: list[BatchAxis | None]  # None for one that is summed over the micro-batches
    changed_args: dict[str, Any]
    arange_operand: int | None = None  # the operand that counts from 0 again in every micro-batch


def find_splits(
    op: Op, operand: int, batch: BatchAxis, num_micro_batches: int, aranges: Container[Buffer]
) -> Iterator[OpSplit]:
    """Yield the ways to run `op` if its operand at this position is split along `batch`.

    `aranges` are the buffers that are known to hold 0, 1, 2 and so on.
    """
    if op.target is basic.overwrite:
        yield from _split_overwrite(op, operand, batch, num_micro_batches)
    length, period = op.operands[operand].shape[batch.axis], batch.run * num_micro_batches
    for axes in splittable_axes(op):
        if axes.operands[operand] == batch.axis and _fits(op, axes, length, period, aranges):
            yield OpSplit(
                [None if axis is None else BatchAxis(axis, batch.run) for axis in axes.operands],
                [None if axis == SUM else BatchAxis(axis, batch.run) for axis in axes.results],
                _resized_args(op, axes, num_micro_batches),
                axes.arange_operand,
            )


def _fits(op: Op, axes: OpAxes, length: int, period: int, aranges: Container[Buffer]) -> bool:
    """Whether the axes divide evenly and have one length. `gather`, say, may take only the first rows."""
    for tensor, axis in zip([*op.operands, *op.results], axes.operands + axes.results, strict=True):
        if tensor is None or axis is None or axis == SUM:
            continue
        if 0 in tensor.shape or axis >= len(tensor.shape) or tensor.shape[axis] % period:
            return False
        if tensor.shape[axis] != length and not axes.lengths_may_differ:
            return False
    if axes.arange_operand is None:
        return True
    view, counted_axis = op.operands[axes.arange_operand], axes.operands[axes.arange_operand]
    strides = [1 if axis == counted_axis else 0 for axis in range(view.rank)]
    return view.buffer in aranges and view.offset == 0 and view.has_strides(strides)


def _resized_args(op: Op, axes: OpAxes, num_micro_batches: int) -> dict[str, Any]:
    if (name := axes.size_argument) is None:
        return {}
    if isinstance(op.args[name], int):
        return {name: op.args[name] // num_micro_batches}
    return {name: geometry.divided(op.args[name], axes.results[0], num_micro_batches)}


def _split_overwrite(op: Op, operand: int, batch: BatchAxis, num_micro_batches: int) -> Iterator[OpSplit]:
    """Split a write to a view. It has no rule, since its axes depend on the view's strides."""
    written = View(op.result, op.args["shape"], op.args["strides"], op.args["offset"])
    if not written.is_static:
        return
    views = (op.result.whole, written)  # where the two operands, `base` and `value`, go in the result
    chunk = batch.run * views[operand].strides[batch.axis]
    base_axis, value_axis = (geometry.find_batch_axis(view, chunk, num_micro_batches) for view in views)
    if base_axis and value_axis:
        result = geometry.part_of_buffer(op.result, base_axis, num_micro_batches)
        part = geometry.part_of_view(written, value_axis, num_micro_batches, result)
        args = {"layout": result.strides, "shape": part.shape, "strides": part.strides, "offset": part.offset}
        yield OpSplit([base_axis, value_axis], [base_axis], args)
