"""Liveness rules for matmuls and sums. Neither needs a term that is zero."""

import math

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Phase
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules.base import Rule, negative_axis


class Matmul(Rule):
    def nonzero(self) -> list[Mask]:
        has_bias = len(self.op.operands) > 2
        if has_bias or self.op.accumulates or self.op.phase is Phase.FORWARD:
            return []
        left, right = map(self._nonzero, self.op.operands)
        rows = _rows(left & _rows(right).transposed)
        columns = _columns(right & _columns(left).transposed)
        return [rows & columns]

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        op, state = self.op, self.state
        *biases, left, right = op.operands
        live = state.full(op.result) if op.accumulates else needs[0] & state.nonzero(op.result.whole)
        rows, columns = _rows(live), _columns(live)
        in_left, in_right = self._nonzero(left), self._nonzero(right)
        inner = _columns(in_left & rows) & _rows(in_right & columns).transposed
        state.require(left, _block(rows, inner, left))
        state.require(right, _block(inner.transposed, columns, right))
        for bias in biases:
            state.require(bias.expanded(op.result.shape), live)
        self.masks = {"rows": rows.flat(), "columns": columns.flat(), "inner": inner.flat()}
        if biases or not (rows.is_full or columns.is_full):
            return [live]
        return [rows & columns]  # more than is needed, so that less is cleared

    def _nonzero(self, matrix: View) -> Mask:
        """Check the values of a single row or column, since it may be a mask that pools the tokens."""
        if 1 in matrix.shape[-2:] and self.state.is_known_from_batch(matrix):
            return self.state.differs(matrix)
        return self.state.nonzero(matrix)


def _rows(matrix: Mask) -> Mask:
    """Return the rows that have a true element, as a column vector."""
    return matrix.any(-1).if_varying(-2)


def _columns(matrix: Mask) -> Mask:
    """Return the columns that have a true element, as a row vector."""
    return matrix.any(-2).if_varying(-1)


def _block(rows: Mask, columns: Mask, matrix: View) -> Mask:
    """Return a mask that covers `rows & columns`. The contiguous axis is never skipped, so it is left out."""
    if rows.is_full or columns.is_full:
        return rows & columns
    return columns if matrix.innermost_axis == -2 else rows


class Sum(Rule):
    def applies(self) -> bool:
        return self.op.operands[0].rank > 0 and self.op.result.dtype.is_floating_point

    def nonzero(self) -> list[Mask]:
        if self.op.phase is Phase.FORWARD:
            return []
        nonzero = self.state.nonzero(self.op.operands[0]).any(*self._reduced_axes())
        nonzero = nonzero.reshape(self.state.num_micro_batches, *self.op.result.shape)
        return [nonzero] if nonzero.num_values > self.state.num_micro_batches else []

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        state, source, reduced = self.state, self.op.operands[0], self._reduced_axes()
        nonzero = state.nonzero(source)
        live = needs[0] & state.nonzero(self.op.result.whole)
        sums = live.reshape(*nonzero.any(*reduced).shape)
        terms, trailing = sums.expand(nonzero.shape), range(reduced[-1] + 1, 0)
        # The kernels take a mask only for a sum over adjacent axes of a contiguous tensor.
        is_block = source.is_contiguous and reduced == list(range(reduced[0], reduced[-1] + 1))
        if is_block and math.prod(source.shape[axis] for axis in reduced) > 1:
            if all(source.shape[axis] == 1 for axis in trailing):
                self.masks["rows"] = sums.flat()
            elif not any((terms & nonzero).varies(axis) for axis in trailing):
                terms &= nonzero
                self.masks["inner"] = terms.any(*trailing).flat()
        state.require(source, terms)
        return [live]

    def _reduced_axes(self) -> list[int]:
        rank = self.op.operands[0].rank
        return sorted({negative_axis(dim, rank) for dim in self.op.args["dim"] or range(rank)})
