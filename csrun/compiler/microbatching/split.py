"""Sorts a batch's ops into phases, so that micro-batches give exactly the whole batch's result.

- What needs only the data or only the weights, such as a mask or a loss's denominator, is computed whole,
  in the setup. Any op may do that.
- An op on rows runs for each micro-batch, if its rule says that it keeps them independent or only sums them.
- What needs a finished sum, or rows that it would mix, waits for the finish: the loss's value, a metric,
  the sum of a tied weight's gradients.

The backward pass is in the graph, so no property of the loss is assumed. If the rows' gradients need
something from the finish, as they do when the loss is not linear in its sums, the batch cannot be split.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, View, contiguous_strides
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase
from csrun.compiler.microbatching import geometry
from csrun.compiler.microbatching.op_split import OpSplit, find_splits
from csrun.compiler.microbatching.rules import RULES
from csrun.plan.plan import NO_RULE
from csrun.runtime.ops import basic

aten = torch.ops.aten


class CannotSplit(Exception):
    """Micro-batches would change the result. The message names the line of the model that is the cause."""


def split_batch(graph: Graph, batch_size: int, num_micro_batches: int) -> Graph:
    """Return the graph with every op in its phase, and micro-batch shapes in the forward and backward ops."""
    if num_micro_batches > 1:
        return _Splitter(graph, batch_size, num_micro_batches).run()
    activations = graph.activations()
    ops = [op if op.result in activations else replace(op, phase=Phase.SETUP) for op in graph.ops]
    return replace(graph, ops=ops)


class _Splitter:
    def __init__(self, graph: Graph, batch_size: int, num_micro_batches: int) -> None:
        self.graph, self.batch_size, self.num_micro_batches = graph, batch_size, num_micro_batches
        self.ops: list[Op] = []
        self.from_data, self.activations = graph.from_data(), graph.activations()
        self.aranges = {op.result for op in graph.ops if _counts_from_zero(op)}
        self.chunks: dict[Buffer, int] = {}  # of each buffer that has the batch's rows; see `geometry`
        self.parts: dict[Buffer, tuple[Buffer, Op]] = {}  # a split buffer's micro-batch part, and its op
        # The buffers that only the finish has. Each maps to the reason, or to None if it is a plain sum.
        self.late: dict[Buffer, str | None] = {}
        self.late_in_forward: set[Buffer] = set()
        self.collected: set[Buffer] = set()

    def run(self) -> Graph:
        graph = self.graph
        for buffer in graph.inputs_of(InputKind.BATCH):
            self._guess_chunk(buffer)
        for op in graph.ops:
            self._add(op)
        self._collect(graph.results())
        loss = graph.outputs[0].buffer
        if reason := self.late.get(loss, "the loss is not a sum over the batch's first axis"):
            raise CannotSplit(reason)
        return replace(graph, ops=self.ops).pruned()

    def _add(self, op: Op) -> None:
        has_rows = any(buffer in self.chunks for buffer in op.inputs)
        if late := [buffer for buffer in op.inputs if buffer in self.late]:
            reason = next((self.late[buffer] for buffer in late if self.late[buffer]), None)
            if op.phase is Phase.BACKWARD:
                if not reason and not self.late_in_forward.isdisjoint(late):
                    reason = f"{_describe(op)} is not linear in a sum over the batch"
                if has_rows:
                    raise CannotSplit(reason or f"{_describe(op)} needs a sum over the whole batch")
            elif has_rows:
                reason = reason or f"{_describe(op)} combines rows with a sum over the whole batch"
            self._add_to_finish(op, reason)
        elif op.result not in self.activations or not has_rows:
            self._add_to_setup(op)
        elif split := self._find_split(op):
            self._add_to_micro_batch(op, split)
        elif op.name in RULES and op.is_static:
            self._add_to_finish(op, f"{_describe(op, op.name)} mixes the batch's rows")
        else:
            self._add_to_finish(op, f"{NO_RULE} {_describe(op, op.name)}")

    def _add_to_setup(self, op: Op) -> None:
        self.ops.append(replace(op, phase=Phase.SETUP))
        split = self._find_split(op)
        for index, result in enumerate(op.results):
            if result and split and (batch := split.results[index]):
                self.chunks[result] = batch.run * result.strides[batch.axis]
            elif result and not split and result in self.from_data:
                self._guess_chunk(result)

    def _guess_chunk(self, buffer: Buffer) -> None:
        """Assume that a setup buffer has its rows on the first axis that is as long as the batch.

        A wrong guess can only prevent the split: the buffer is computed whole, so any slice of it is right.
        """
        if buffer.whole.is_static and self.batch_size in buffer.shape:
            stride = buffer.strides[buffer.shape.index(self.batch_size)]
            self.chunks[buffer] = stride * self.batch_size // self.num_micro_batches

    def _add_to_finish(self, op: Op, reason: str | None) -> None:
        self._collect(op.inputs)
        self.ops.append(replace(op, phase=Phase.FINISH))
        self._mark_late(op, op.outputs, reason)

    def _mark_late(self, op: Op, buffers: list[Buffer], reason: str | None) -> None:
        self.late |= dict.fromkeys(buffers, reason)
        if op.phase is Phase.FORWARD:
            self.late_in_forward.update(buffers)

    def _collect(self, buffers: list[Buffer]) -> None:
        """Have each micro-batch copy its rows into those of `buffers` that are split, for the finish."""
        for buffer in buffers:
            if buffer in self.parts and buffer not in self.collected:
                self.collected.add(buffer)
                part, op = self.parts[buffer]
                self._add_beside(op, basic.collect, buffer, part=part.whole, chunk=self.chunks[buffer])

    def _add_beside(self, op: Op, target: Any, result: Buffer, **args: Any) -> None:
        """Add a new op with the origin, phase and region of `op`."""
        self.ops.append(Op(target, args, (result,), op.origin, op.phase, region=op.region))

    def _find_split(self, op: Op) -> OpSplit | None:
        """Return a way to split the op that agrees with its operands that are split already."""
        axes = {
            position: geometry.find_batch_axis(view, self.chunks[view.buffer], self.num_micro_batches)
            for position, view in enumerate(op.operands)
            if view.buffer in self.chunks
        }
        already_split = [position for position in axes if op.operands[position].buffer in self.parts]
        for position in already_split[:1] or axes:
            if batch := axes[position]:
                for split in find_splits(op, position, batch, self.num_micro_batches, self.aranges):
                    if all(axes[other] and axes[other] == split.operands[other] for other in already_split):
                        return split
        return None

    def _add_to_micro_batch(self, op: Op, split: OpSplit) -> None:
        results: list[Buffer | None] = []
        for whole, batch in zip(op.results, split.results, strict=True):
            if whole and batch:
                results.append(geometry.part_of_buffer(whole, batch, self.num_micro_batches))
            else:  # one term of a sum has the shape of the sum
                results.append(whole and replace(whole))
        positions = itertools.count()
        micro_op = op.with_operands(
            lambda _: self._part_of_operand(op, split, next(positions)), results=tuple(results)
        )
        micro_op.args |= split.changed_args
        self.ops.append(micro_op)
        for whole, part, batch in zip(op.results, results, split.results, strict=True):
            if whole and part and batch:
                self.parts[whole] = part, op
                self.chunks[whole] = batch.run * whole.strides[batch.axis]
            elif whole and part:
                self._accumulate(micro_op, part, whole)
                self._mark_late(op, [whole], None)

    def _accumulate(self, op: Op, part: Buffer, whole: Buffer) -> None:
        """Sum the micro-batches' results into `whole`."""
        is_half = whole.dtype in (torch.bfloat16, torch.float16)
        total = replace(whole, dtype=torch.float32) if is_half else whole
        if op.name == "mm":
            left, right = op.operands
            self._add_beside(op, basic.accumulate_matmul, total, left=left, right=right, continues=False)
        else:
            self._add_beside(op, basic.accumulate, total, part=part.whole)
        if is_half:  # round only at the end, as a single kernel would
            args = {"self": total.whole, "dtype": whole.dtype}
            self.ops.append(Op(aten._to_copy.default, args, (whole,), op.origin, Phase.FINISH))

    def _part_of_operand(self, op: Op, split: OpSplit, position: int) -> View:
        view, batch = op.operands[position], split.operands[position]
        if batch is None:
            return view
        if view.buffer in self.parts:
            part, _ = self.parts[view.buffer]
            return geometry.part_of_view(view, batch, self.num_micro_batches, part)
        # It comes whole from the setup, and each micro-batch reads a slice.
        shape = geometry.divided(view.shape, batch.axis, self.num_micro_batches)
        if position == split.arange_operand:
            return replace(view, shape=shape)
        if shape[batch.axis] == batch.run or view.strides[batch.axis] == 0:
            return replace(view, shape=shape, step=batch.run * view.strides[batch.axis])
        # Its rows are interleaved, so the setup sorts them by micro-batch.
        grouped = geometry.by_micro_batch(view, batch, self.num_micro_batches)
        copy = Buffer.contiguous(grouped.shape, view.dtype)
        self.ops.append(Op(aten.clone.default, {"self": grouped}, (copy,), op.origin, Phase.SETUP))
        return View(copy, shape, contiguous_strides(shape), step=copy.strides[0])


def _counts_from_zero(op: Op) -> bool:
    return op.name == "arange" and op.args.get("start", 0) == 0 and op.args.get("step", 1) == 1


def _describe(op: Op, name: str | None = None) -> str:
    cause = op.forward or op
    return f"`{name or cause.name}` in {cause.origin.layer} at {cause.origin.place}"
