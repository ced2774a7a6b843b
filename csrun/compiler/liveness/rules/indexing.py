"""Liveness rules for ops that only move elements: indexing, concatenation and writes to a view."""

from dataclasses import replace

import torch

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.pieces import pieces_of
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules.base import Rule, negative_axis
from csrun.compiler.liveness.rules.row_wise import RowWise
from csrun.runtime.ops import masked

_READS = ("gather", "index", "index_select")


class Indexing(RowWise):
    """Reads or adds to rows by indices from the batch, such as the positions that a loss predicts."""

    def applies(self) -> bool:
        return True

    def nonzero(self) -> list[Mask]:
        if self.op.name in _READS:
            return []
        changed, axes = self._indexed_rows(), self._operand_axes(-1)
        if self.op.name == "scatter_add" and axes:
            added = self._to_rows(self.state.nonzero(self.op.args["src"]), axes)
            changed &= self._rows_to_results(added)[0]
        return [self.state.nonzero(self.op.args["self"]) | changed]

    def _require(self, index: int, view: View, rows: Mask) -> None:
        is_table = index == 0 and self.op.name in _READS
        self.state.require(view, rows & self._indexed_rows() if is_table else rows)

    def _indexed_rows(self) -> Mask:
        """Return the rows of `self` that the indices name, or all of them if that is not known."""
        op, state, table, count = self.op, self.state, self.op.args["self"], self.state.num_micro_batches
        if "indices" in op.args:
            by_axis = {axis: index for axis, index in enumerate(op.args["indices"]) if index}
        else:
            by_axis = {op.args["dim"] % max(table.rank, 1): op.args["index"]}
        indices = list(by_axis.values())
        are_positions = all(state.is_known(index) and index.dtype.itemsize > 1 for index in indices)
        if not are_positions or max(by_axis) >= table.rank - 1:
            return state.full(table)
        positions: list[View | None]
        if op.name in ("gather", "scatter_add"):
            (index,) = indices
            if index.expanded(index.shape).strides[-1]:  # each column has its own index
                return state.full(table)
            per_row = replace(index, shape=index.shape[:-1], strides=index.strides[:-1]).spread(count)
            axes = list(range(table.rank - 1))
            positions = [per_row if axis in by_axis else None for axis in axes]
        else:
            shape = tuple(torch.broadcast_shapes(*(index.shape for index in indices)))
            axes, positions = list(by_axis), [index.expanded(shape).spread(count) for index in indices]
        lengths = (count, *(table.shape[axis] for axis in axes))
        marks = state.builder.add_op(masked.mark, lengths, shape=lengths, indices=(None, *positions))
        broadcast = (length if axis in axes else 1 for axis, length in enumerate(table.shape))
        return state.builder.from_view(marks.whole).reshape(count, *broadcast)


class BooleanIndexing(Rule):
    """`x[mask]` and its backward op, whose other tensors have shapes that depend on the batch."""

    def applies(self) -> bool:
        if self.op.name not in ("index", "index_put") or len(self.op.args["indices"]) != 1:
            return False
        table, (mask,) = self.op.args["self"], self.op.args["indices"]
        return table.is_static and table.size > 0 and mask.dtype == torch.bool and self.state.is_known(mask)

    def nonzero(self) -> list[Mask]:
        if self.op.name == "index":
            return []
        return [self.state.nonzero(self.op.args["self"]) | self._selected()]

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        if self.op.name == "index_put":
            return super().propagate(needs)
        self.state.require(self.op.args["self"], self._selected())
        return []

    def _selected(self) -> Mask:
        table, (mask,) = self.op.args["self"], self.op.args["indices"]
        selected = self.state.differs(mask)
        return selected.reshape(*selected.shape, *[1] * (table.rank - mask.rank))


class Concatenation(Rule):
    """`cat`, and `slice_backward`, which puts its operand between zeros."""

    def applies(self) -> bool:
        return bool(self._copies())

    def nonzero(self) -> list[Mask]:
        state, whole = self.state, self.op.result.whole
        sources = [(place, state.nonzero(source)) for place, source in self._copies()]
        if self.op.name == "cat" and all(mask.is_full for _, mask in sources):
            return []
        total = state.to_buffer(state.full(whole, False), whole)
        for place, mask in sources:
            total |= state.to_buffer(mask, place)
        return [state.to_view(total, whole)]

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        state, whole = self.state, self.op.result.whole
        live = needs[0] & state.nonzero(whole)
        for place, source in self._copies():
            state.require(source, state.to_view(state.to_buffer(live, whole), place))
        self._set_rows_mask(live)
        axis = negative_axis(self.op.args["dim"], whole.rank)
        if "rows" in self.masks and self.masks["rows"].shape[axis] > 1:
            del self.masks["rows"]  # the kernel uses one mask for all the pieces
        return [live]

    def _copies(self) -> list[tuple[View, View]]:
        return [(place, source) for place, source in pieces_of(self.op) or () if source]


class Overwrite(Rule):
    """An in-place write to a view: a copy of `base` with `value` in a part of it."""

    def nonzero(self) -> list[Mask]:
        state, args = self.state, self.op.args
        written = state.to_buffer(state.nonzero(args["value"]), self._place())
        return [state.nonzero(args["base"]) | state.to_view(written, self.op.result.whole)]

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        state, args = self.state, self.op.args
        state.require(args["base"], needs[0])
        needed = state.to_buffer(needs[0], self.op.result.whole)
        state.require(args["value"], state.to_view(needed, self._place()))
        return needs

    def _place(self) -> View:
        return View(self.op.result, self.op.args["shape"], self.op.args["strides"], self.op.args["offset"])
