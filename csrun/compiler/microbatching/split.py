"""Sorts a batch's ops into phases, so that micro-batches give exactly the whole batch's result.

- What needs only the data or only the weights, such as a mask or a loss's denominator, is computed whole,
  in the setup. Any op may do that.
- An op on rows runs for each micro-batch, if its rule says that it keeps them apart or only sums them.
- What needs a finished sum, or rows that it would mix, waits for the finish: the loss's value, a metric,
  the sum of a tied weight's gradients.

The backward pass is in the graph, so no property of the loss is assumed. If the rows' gradients need
something from the finish, as they do when the loss is not linear in its sums, the batch cannot be split.
"""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase
from csrun.compiler.microbatching.division import Division, divisions, is_range
from csrun.compiler.microbatching.geometry import by_part, divided, find_cut, part_of_buffer, part_of_view
from csrun.runtime.ops import basic


class CannotSplit(Exception):
    """Its text says which line of the model is in the way."""


def whole_batch(graph: Graph) -> Graph:
    flowing = graph.flowing()
    ops = [op if op.result in flowing else replace(op, phase=Phase.SETUP) for op in graph.ops]
    return replace(graph, ops=ops)


def split_batch(graph: Graph, batch_size: int, parts: int) -> Graph:
    return whole_batch(graph) if parts == 1 else _Splitter(graph, batch_size, parts).run()


class _Rows(NamedTuple):
    part: Buffer
    maker: Op


class _Splitter:
    def __init__(self, graph: Graph, batch_size: int, parts: int) -> None:
        self.graph, self.batch_size, self.parts = graph, batch_size, parts
        self.ops: list[Op] = []
        self.from_data, self.flowing = graph.from_data(), graph.flowing()
        self.ranges = {op.result for op in graph.ops if is_range(op)}
        self.chunks: dict[Buffer, int] = {}  # of rows; for a setup buffer, where its rows seem to be
        self.rows: dict[Buffer, _Rows] = {}
        self.late: dict[Buffer, str | None] = {}  # known only in the finish; why, unless it is a plain sum
        self.forward_sums: set[Buffer] = set()
        self.collected: set[Buffer] = set()

    def run(self) -> Graph:
        graph = self.graph
        for buffer in graph.inputs_of(InputKind.BATCH):
            self._guess_rows(buffer)
        for op in graph.ops:
            self._place(op)
        self._collect(graph.results())
        no_sum = "the loss is not a sum over the batch's first axis"
        if obstacle := self.late.get(graph.outputs[0].buffer, no_sum):
            raise CannotSplit(obstacle)
        return replace(graph, ops=self.ops).pruned()

    def _place(self, op: Op) -> None:
        has_rows = any(buffer in self.chunks for buffer in op.inputs)
        if late := [buffer for buffer in op.inputs if buffer in self.late]:
            obstacle = next(filter(None, (self.late[buffer] for buffer in late)), None)
            if op.phase is Phase.BACKWARD:
                if not obstacle and not self.forward_sums.isdisjoint(late):
                    obstacle = f"{_named(op)} is not linear in a sum over the batch"
                if has_rows:
                    raise CannotSplit(obstacle or f"{_named(op)} needs a sum over the whole batch")
            elif has_rows:
                obstacle = obstacle or f"{_named(op)} combines rows with a sum over the whole batch"
            self._finish(op, obstacle)
        elif op.result not in self.flowing or not has_rows:
            self._set_up(op)
        elif division := self._divide(op):
            self._run_on_rows(op, division)
        else:
            self._finish(op, f"{_named(op, op.name)} is not known to keep the batch's rows apart")

    def _set_up(self, op: Op) -> None:
        self.ops.append(replace(op, phase=Phase.SETUP))
        division = self._divide(op)
        for index, result in enumerate(op.results):
            if result and division and (cut := division.results[index]):
                self.chunks[result] = cut.run * result.strides[cut.axis]
            elif result and not division and result in self.from_data:
                self._guess_rows(result)

    def _guess_rows(self, buffer: Buffer) -> None:
        """A wrong guess can only prevent the split: a setup buffer is whole, and any slice of it is right."""
        if buffer.whole.is_static and self.batch_size in buffer.shape:
            stride = buffer.strides[buffer.shape.index(self.batch_size)]
            self.chunks[buffer] = stride * self.batch_size // self.parts

    def _finish(self, op: Op, obstacle: str | None) -> None:
        self._collect(op.inputs)
        self.ops.append(replace(op, phase=Phase.FINISH))
        self._mark_late(op, op.outputs, obstacle)

    def _mark_late(self, op: Op, buffers: list[Buffer], obstacle: str | None) -> None:
        self.late |= dict.fromkeys(buffers, obstacle)
        if op.phase is Phase.FORWARD:
            self.forward_sums.update(buffers)

    def _collect(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self.rows and buffer not in self.collected:
                self.collected.add(buffer)
                part, maker = self.rows[buffer]
                self._follow(maker, basic.collect, buffer, part=part.whole, chunk=self.chunks[buffer])

    def _follow(self, op: Op, target: Any, result: Buffer, phase: Phase | None = None, **args: Any) -> None:
        self.ops.append(
            Op(target, args, (result,), op.origin, op.phase if phase is None else phase, region=op.region)
        )

    def _divide(self, op: Op) -> Division | None:
        cuts = [
            find_cut(view, self.chunks[view.buffer], self.parts) if view.buffer in self.chunks else None
            for view in op.operands
        ]
        bound = [index for index, view in enumerate(op.operands) if view.buffer in self.rows]
        for leader in bound[:1] or range(len(cuts)):
            if cut := cuts[leader]:
                for division in divisions(op, leader, cut, self.parts, self.ranges):
                    if all(cuts[index] and cuts[index] == division.operands[index] for index in bound):
                        return division
        return None

    def _run_on_rows(self, op: Op, division: Division) -> None:
        positions = itertools.count()
        results = tuple(
            result and (part_of_buffer(result, cut, self.parts) if cut else replace(result))
            for result, cut in zip(op.results, division.results, strict=True)
        )
        on_rows = op.with_operands(lambda _: self._operand(op, division, next(positions)), results=results)
        on_rows.args |= division.args
        self.ops.append(on_rows)
        for whole, part, cut in zip(op.results, results, division.results, strict=True):
            if whole and part and cut:
                self.rows[whole] = _Rows(part, op)
                self.chunks[whole] = cut.run * whole.strides[cut.axis]
            elif whole and part:
                self._add_up(on_rows, part, whole)
                self._mark_late(op, [whole], None)

    def _add_up(self, op: Op, part: Buffer, whole: Buffer) -> None:
        is_narrow = whole.dtype in (torch.bfloat16, torch.float16)
        total = replace(whole, dtype=torch.float32) if is_narrow else whole
        if op.name == "mm":
            left, right = op.operands
            self._follow(op, basic.accumulate_matmul, total, left=left, right=right, continues=False)
        else:
            self._follow(op, basic.accumulate, total, part=part.whole)
        if is_narrow:  # as one kernel would, round only at the end
            rounding = {"self": total.whole, "dtype": whole.dtype}
            self.ops.append(Op(torch.ops.aten._to_copy.default, rounding, (whole,), op.origin, Phase.FINISH))

    def _operand(self, op: Op, division: Division, position: int) -> View:
        view, cut = op.operands[position], division.operands[position]
        if cut is None:
            return view
        if view.buffer in self.rows:
            return part_of_view(view, cut, self.parts, self.rows[view.buffer].part)
        shape = divided(view.shape, cut.axis, self.parts)
        if position == division.row_numbers:
            return replace(view, shape=shape)
        if shape[cut.axis] == cut.run or view.strides[cut.axis] == 0:
            return replace(view, shape=shape, step=cut.run * view.strides[cut.axis])
        # Its rows are interleaved, so the setup sorts them by micro-batch.
        spread = by_part(view, cut, self.parts)
        ordered = Buffer.contiguous(spread.shape, view.dtype)
        self.ops.append(
            Op(torch.ops.aten.clone.default, {"self": spread}, (ordered,), op.origin, Phase.SETUP)
        )
        return View(ordered, shape, Buffer.contiguous(shape, view.dtype).strides, step=ordered.strides[0])


def _named(op: Op, name: str | None = None) -> str:
    cause = op.forward or op
    return f"`{name or cause.name}` in {cause.origin.layer} at {cause.origin.place}"
