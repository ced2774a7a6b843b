"""Liveness rules for ops that work row by row, such as norms and losses."""

import math

from csrun.compiler.ir.buffers import View, contiguous_strides
from csrun.compiler.ir.graph import Op
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules.base import Rule
from csrun.compiler.liveness.state import LivenessState
from csrun.compiler.microbatching.rules import SUM, OpAxes, splittable_axes

_LINEAR = ("cumsum", "flip", "roll", "tril", "triu")
_KERNELS_THAT_SKIP_ROWS = """
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data native_layer_norm
""".split()  # noqa: SIM905


class RowWise(Rule):
    """Any op whose micro-batching rule gives it independent axes. It may run on garbage in the dead rows.

    A row is one index along each of those axes. A mask of rows has only them, after the micro-batch.
    """

    def __init__(self, op: Op, state: LivenessState) -> None:
        super().__init__(op, state)
        independent = {axes.results[0]: axes for axes in splittable_axes(op) if self._is_independent(axes)}
        self._independent = list(independent.values())
        self._rows_shape = (state.num_micro_batches, *(op.result.shape[axis] for axis in independent))

    def applies(self) -> bool:
        return bool(self._independent)

    def nonzero(self) -> list[Mask]:
        return self._rows_to_results(self._nonzero_rows())

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        op, rows = self.op, self._to_rows(needs[0], self._result_axes(0))
        for index in range(1, len(needs)):
            rows |= self._to_rows(needs[index], self._result_axes(index))
        rows &= self._nonzero_rows()
        for index, view in enumerate(op.operands):
            if not self.state.is_in_setup(view):
                self._require(index, view, self._from_rows(rows, view.shape, self._operand_axes(index)))
        if op.name in _KERNELS_THAT_SKIP_ROWS and self._result_axes(0) == [*range(len(op.result.shape) - 1)]:
            self.masks["rows"] = rows.flat()
        return self._rows_to_results(rows)

    def _require(self, index: int, view: View, rows: Mask) -> None:
        """Require the live rows of the operand at `index`. A subclass may need less."""
        self.state.require(view, rows)

    def _is_independent(self, axes: OpAxes) -> bool:
        if axes.arange_operand is not None or SUM in axes.results or not all(self.op.results):
            return False
        tensors = [*self.op.operands, *(result.whole for result in self.op.outputs)]
        pairs = zip(tensors, axes.operands + axes.results, strict=True)
        return len({view.shape[axis : axis + 1] for view, axis in pairs if axis is not None}) == 1

    def _nonzero_rows(self) -> Mask:
        op, axes = self.op, self._operand_axes(0)
        is_backward = next(iter(op.args)) in ("grad", "grad_in", "grad_output")
        pads_with_zeros = op.name == "constant_pad_nd" and not op.args.get("value")
        if (op.name in _LINEAR or is_backward or pads_with_zeros) and None not in axes:
            return self._to_rows(self.state.nonzero(op.operands[0]), axes)  # a row of zeros gives zeros
        return self.state.builder.full(self._rows_shape, True)

    def _operand_axes(self, index: int) -> list[int | None]:
        return [axes.operands[index] for axes in self._independent]

    def _result_axes(self, index: int) -> list[int | None]:
        return [axes.results[index] for axes in self._independent]

    def _row_strides(self, rank: int, axes: list[int | None]) -> tuple[int, ...]:
        """Return the strides that view a mask of rows as a tensor whose independent axes are `axes`."""
        first, *own = contiguous_strides(self._rows_shape)
        by_axis = dict(zip(axes, own, strict=True))
        return (first, *(by_axis.get(axis, 0) for axis in range(rank)))

    def _to_rows(self, mask: Mask, axes: list[int | None]) -> Mask:
        strides = self._row_strides(len(mask.shape) - 1, axes)
        return mask.scatter(strides, 0, math.prod(self._rows_shape)).reshape(*self._rows_shape)

    def _from_rows(self, rows: Mask, shape: tuple[int, ...], axes: list[int | None]) -> Mask:
        rows = rows.any(*(1 + index for index, axis in enumerate(axes) if axis is None)).expand(rows.shape)
        return rows.as_strided((self.state.num_micro_batches, *shape), self._row_strides(len(shape), axes))

    def _rows_to_results(self, rows: Mask) -> list[Mask]:
        return [self._from_rows(rows, b.shape, self._result_axes(n)) for n, b in enumerate(self.op.outputs)]


class LayerNormBackward(Rule):
    """The weight's gradient is a sum over the rows, so every row with a nonzero gradient is computed."""

    def nonzero(self) -> list[Mask]:
        return [self._rows()] if self.op.results[0] else []

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        rows = self._rows()
        for name, view in self.op.args.items():
            if isinstance(view, View):
                self.state.require(view, None if name in ("weight", "bias") else rows)
        self.masks["inner"] = rows.flat()
        return self.nonzero()

    def _rows(self) -> Mask:
        axes = range(-len(self.op.args["normalized_shape"]), 0)
        return self.state.nonzero(self.op.args["grad_out"]).any(*axes)


class Loss(Rule):
    """`cross_entropy` and unreduced `nll_loss`. A row whose target is ignored has no loss or gradient."""

    def applies(self) -> bool:
        return self.op.args["target"].rank == 1 and not self.op.args.get("reduction")

    def nonzero(self) -> list[Mask]:
        state, args = self.state, self.op.args
        is_fused = self.op.name == "cross_entropy"  # it returns both the losses and the logits' gradient
        counted = state.differs(args["target"], args["ignored" if is_fused else "ignore_index"])
        if self.op.name == "nll_loss_forward":
            return [counted]
        grad = args["grad" if is_fused else "grad_output"].expanded(args["target"].shape)
        with_gradient = (counted & state.nonzero_factor(grad)).reshape(*counted.shape, 1)
        return [counted, with_gradient] if is_fused else [with_gradient]

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        op, state, target = self.op, self.state, self.op.args["target"]
        nonzeros, rows = self.nonzero(), state.full(target, False)
        for need, nonzero in zip(needs, nonzeros, strict=False):
            rows |= (need & nonzero).any(*range(2, len(need.shape))).flat()
        for name, view in op.args.items():
            if name in ("grad", "grad_output"):
                state.require(view.expanded(target.shape), rows)
            elif name == "logits" or (name == "self" and op.name == "nll_loss_forward"):
                state.require(view, rows.reshape(*rows.shape, 1))
            elif isinstance(view, View) and name != "self":  # the backward op uses only the shape of `self`
                state.require(view)
        if op.name == "cross_entropy":
            self.masks["rows"] = rows
        return [rows.reshape(*nonzero.shape) for nonzero in nonzeros]
