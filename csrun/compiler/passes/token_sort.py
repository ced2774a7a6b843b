"""Removes the token sort of mixture-of-experts layers, since it would keep a batch from being split.

Such a layer sorts the whole batch's tokens by expert, multiplies each group by its expert's weights, and puts
the rows back. If every op in between treats each row alone, the order does not matter:

    experts, order = sort(choices)
    y = grouped_mm(x[order // k], w, offsets)    becomes    y = expert_matmul(repeated x, w, choices)
    result = empty.index_copy(0, order, y)                  result = y
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op
from csrun.compiler.microbatching.rules import SUM, splittable_axes
from csrun.runtime.ops import experts as _  # noqa: F401 (it defines the operators)

aten, ours = torch.ops.aten, torch.ops.csrun
_GROUPED_MM = "transformers::grouped_mm_fallback"
_GATHERS, _SCATTERS = ("index", "index_select"), ("index_put", "index_copy", "index_add")


class _Order(NamedTuple):
    """What a buffer of indices holds: `order // k`, or the permutation that undoes the order."""

    k: int
    is_inverse: bool


class _OrderMatters(Exception):
    """An op uses the sorted rows in a way that may depend on their order."""


def drop_token_sorts(graph: Graph) -> Graph:
    for result in [op.outputs[1] for op in graph.ops if _could_sort_tokens(op)]:
        if result in graph.producers():  # a sort that inverts an order goes with that order
            with suppress(_OrderMatters):
                graph = _Unsorter(graph, result).run()
    return graph


def _could_sort_tokens(op: Op) -> bool:
    if op.name != "sort" or not op.is_static or op.args["descending"]:
        return False
    keys = op.operands[0]
    return keys.rank == 1 and keys.size > 0 and keys.dtype == torch.int64


class _Unsorter:
    """Rewrites the ops that follow one sort, as if that sort had left the rows in their order."""

    def __init__(self, graph: Graph, order: Buffer) -> None:
        self._graph, self._producers = graph, graph.producers()
        self._sort = sort = self._producers[order]
        self._choices = sort.operands[0]
        self._ops: list[Op] = []
        self._sorted = {sort.result}  # the buffers whose rows are in sorted order
        self._orders = {order: _Order(1, False)}
        self._moved: dict[Buffer, Buffer] = {}  # results whose new op gives the same elements another shape

    def run(self) -> Graph:
        for op in self._graph.ops:
            if op is self._sort:
                self._copy(op, self._choices, op.result)
            elif not self._moved.keys().isdisjoint(op.inputs) and not op.is_static:
                raise _OrderMatters
            elif not self._orders.keys().isdisjoint(op.inputs):
                self._replace_use_of_order(op)
            elif op.name.startswith(_GROUPED_MM) and op.args["input"].buffer in self._sorted:
                self._replace_grouped_mm(op)
            else:
                if not self._sorted.isdisjoint(op.inputs):
                    self._follow_rows(op)
                self._ops.append(op)
        graph = self._graph
        if any(buffer in self._sorted or buffer in self._orders for buffer in graph.results()):
            raise _OrderMatters
        if not self._moved.keys().isdisjoint([*graph.writes.values(), *(v.buffer for v in graph.outputs)]):
            raise _OrderMatters
        gradients = {name: self._follow_move(view) for name, view in graph.gradients.items()}
        ops = [op.with_buffers(self._moved) if self._moved.keys() & op.inputs else op for op in self._ops]
        return replace(graph, ops=ops, gradients=gradients).pruned()

    def _replace_use_of_order(self, op: Op) -> None:
        """Replace an op that reads the order or its inverse, which is usually to move rows."""
        if op.name not in (*_GATHERS, *_SCATTERS, "floor_divide", "sort") or not op.is_static:
            raise _OrderMatters
        index, *others = op.args.get("indices") or [op.args.get("index", op.args["self"])]
        uses = [view for view in op.operands if view.buffer in self._orders]
        if others or uses != [index] or index != index.buffer.whole or index.rank != 1:
            raise _OrderMatters
        k, is_inverse = order = self._orders[index.buffer]
        if op.name == "sort" and order == _Order(1, False) and not op.args["descending"]:
            self._orders[op.outputs[1]] = _Order(1, True)
            self._add(op, aten.arange.default, op.result, end=index.size, dtype=torch.int64)
        elif op.name == "floor_divide" and isinstance(divisor := op.args["other"], int):
            if is_inverse or divisor <= 0 or op.result.dtype != torch.int64:
                raise _OrderMatters
            self._orders[op.result] = _Order(k * divisor, False)
        elif op.args.get("dim", 0) != 0 or op.args["self"].shape[0] * k != self._choices.size:
            raise _OrderMatters
        elif op.name in _GATHERS:
            self._replace_gather(op, order)
        elif op.name in _SCATTERS:
            self._replace_scatter(op, order)
        else:
            raise _OrderMatters

    def _replace_gather(self, op: Op, order: _Order) -> None:
        """`x[order // k]` repeats each row k times, and `y[inverse]` copies the rows."""
        source = op.args["self"]
        self._require(source, is_sorted=order.is_inverse)
        if not op.result.whole.is_contiguous:
            raise _OrderMatters
        if order.k > 1:
            source = _with_copies(source, source.shape[0], order.k, source.strides[0], 0)
            self._moved[op.result] = Buffer.contiguous(source.shape, source.dtype)
        self._copy(op, source, self._moved.get(op.result, op.result))
        if not order.is_inverse:
            self._sorted.add(op.result)

    def _replace_scatter(self, op: Op, order: _Order) -> None:
        """Writing at `order` overwrites every row. Adding at `order // k` sums the k copies of each row."""
        base, values = op.args["self"], op.operands[-1]
        self._require(values, is_sorted=not order.is_inverse)
        if values.shape != (self._choices.size, *base.shape[1:]) or not op.result.whole.is_contiguous:
            raise _OrderMatters
        if order.is_inverse:
            self._sorted.add(op.result)
        if not (op.name == "index_add" or op.args.get("accumulate")):
            if order.k > 1:
                raise _OrderMatters
            self._copy(op, values, op.result)
            return
        producer = self._producers.get(base.buffer)
        if not (producer and producer.name in ("full", "full_like", "zeros_like")):  # all rows are alike
            self._require(base, is_sorted=order.is_inverse)
        copies = _with_copies(values, base.shape[0], order.k, order.k * values.strides[0], values.strides[0])
        total = Buffer.contiguous(base.shape, values.dtype)
        self._add(op, aten.sum.dim_IntList, total, self=copies, dim=[1], keepdim=False, dtype=values.dtype)
        self._add(op, aten.add.Tensor, op.result, self=base, other=total.whole, alpha=op.args.get("alpha", 1))

    def _replace_grouped_mm(self, op: Op) -> None:
        rows, weights, gradient = op.args["input"], op.args["weight"], op.args.get("grad_output")
        has_rows = all(self._has_sorted_rows(view) for view in (rows, gradient) if view)
        if not (has_rows and op.result.whole.is_contiguous) or weights.buffer in self._sorted:
            raise _OrderMatters
        self._check_offsets(op.args["offs"], num_experts=weights.shape[0])
        self._sorted.add(op.result)
        shared = {"experts": self._choices}
        if not gradient:
            self._add(op, ours.expert_matmul.default, op.result, rows=rows, weights=weights, **shared)
            return
        self._add(op, ours.expert_matmul.default, op.result, rows=gradient, weights=_swap(weights), **shared)
        stored = op.outputs[1].whole  # in the layout of the weights, which may be transposed
        left, right, stored = (
            (rows, gradient, stored) if stored.is_contiguous else (gradient, rows, _swap(stored))
        )
        if not stored.is_contiguous:
            raise _OrderMatters
        self._moved[stored.buffer] = result = Buffer.contiguous(stored.shape, stored.dtype)
        args = {"left": left, "right": right, **shared, "num_experts": weights.shape[0]}
        self._add(op, ours.expert_weight_gradient.default, result, **args)

    def _check_offsets(self, offsets: View, num_experts: int) -> None:
        """The groups must be the experts: `cumsum(histc(experts.float()))`, with a bin for each."""
        expected: list[tuple[str, dict[str, Any]]] = [
            ("cumsum", {}),
            ("histc", {"bins": num_experts, "min": 0, "max": num_experts - 1}),
            ("_to_copy", {}),
        ]
        view = offsets
        for name, args in expected:
            op = self._producers.get(view.buffer)
            if not op or op.name != name or view != view.buffer.whole or not args.items() <= op.args.items():
                raise _OrderMatters
            view = op.args["self"]
        if view != self._sort.result.whole:
            raise _OrderMatters

    def _follow_rows(self, op: Op) -> None:
        """Check that an op treats each sorted row alone, or sums them. Note which results are sorted."""
        sorted_views = [view for view in op.operands if view.buffer in self._sorted]
        if op.rng_id is not None or not all(map(self._has_sorted_rows, sorted_views)):
            raise _OrderMatters
        if op.name == "histc" or self._sums_rows_into_table(op):
            return
        wanted = [0 if view.buffer in self._sorted else None for view in op.operands]
        axes = next((axes for axes in splittable_axes(op) if axes.operands == wanted), None)
        if not axes or axes.arange_operand is not None or not set(axes.results) <= {0, SUM}:
            raise _OrderMatters
        for result, axis in zip(op.results, axes.results, strict=True):
            if result and axis == 0:
                if result.shape[0] != self._choices.size:
                    raise _OrderMatters
                self._sorted.add(result)

    def _sums_rows_into_table(self, op: Op) -> bool:
        """Recognise the gradient of `bias[experts]`."""
        is_sorted = [view.buffer in self._sorted for view in op.operands]
        if op.name != "index_put" or not op.args.get("accumulate") or is_sorted != [False, True, True]:
            return False
        table, index, values = op.operands
        return len(op.args["indices"]) == 1 and index.rank == 1 and values.rank == table.rank

    def _has_sorted_rows(self, view: View) -> bool:
        """Return whether row i of the view lies within row i of a sorted buffer."""
        if view.buffer not in self._sorted or not view.is_static or not view.buffer.whole.is_contiguous:
            return False
        row = view.buffer.size // self._choices.size
        last = view.offset + sum((n - 1) * s for n, s in zip(view.shape[1:], view.strides[1:], strict=True))
        return view.shape[:1] == (self._choices.size,) and view.strides[0] == row and last < row

    def _require(self, view: View, *, is_sorted: bool) -> None:
        if not (self._has_sorted_rows(view) if is_sorted else view.buffer not in self._sorted):
            raise _OrderMatters

    def _copy(self, op: Op, source: View, result: Buffer) -> None:
        self._add(op, aten.clone.default, result, self=source, memory_format=torch.contiguous_format)

    def _follow_move(self, view: View) -> View:
        return replace(view, buffer=self._moved.get(view.buffer, view.buffer))

    def _add(self, op: Op, target: Any, result: Buffer, /, **args: Any) -> None:
        self._ops.append(Op(target, args, (result,), op.origin, op.phase, op.forward, op.region))


def _with_copies(view: View, tokens: int, k: int, token_stride: int, copy_stride: int) -> View:
    """Replace the first axis with two: the tokens, and the k copies of each."""
    return replace(
        view, shape=(tokens, k, *view.shape[1:]), strides=(token_stride, copy_stride, *view.strides[1:])
    )


def _swap(view: View) -> View:
    """Transpose each expert's matrix."""
    (experts, rows, columns), (outer, row, column) = view.shape, view.strides
    return replace(view, shape=(experts, columns, rows), strides=(outer, column, row))
