"""The call into the C++ headers for each op that they cover. None means that these operands do not fit."""

from collections.abc import Callable

import torch

from csrun.compiler.graph import Op, View
from csrun.compiler.native.pointwise import C_TYPES, merged_axes

Address = Callable[[View], str]
Call = Callable[[Op, Address], str | None]


def _product(op: Op, at: Address) -> str | None:
    *biases, left, right = op.operands
    result = op.result.whole
    (rows, inner), columns = left.shape, right.shape[1]
    if result.dtype != torch.float32 or not result.has_strides((columns, 1)):
        return None
    if op.args.get("alpha", 1) != 1 or op.args.get("beta", 1) != 1:
        return None
    if any(bias.shape != (columns,) or not bias.has_strides((1,)) for bias in biases):
        return None
    shape = _numbers(rows, columns, inner, *left.strides, *right.strides)
    adds = "j > 0" if op.name == "accumulate_product" else "false"
    bias = at(biases[0]) if biases else "nullptr"
    return f"matmul<{shape}>({at(left)}, {at(right)}, {bias}, {adds}, {at(result)});"


def _sum(op: Op, at: Address) -> str | None:
    source, result = op.operands[0], op.result.whole
    if result.dtype != torch.float32:
        return None
    reduced = {dim % max(source.rank, 1) for dim in op.args["dim"] or range(source.rank)}
    kept = iter(
        stride for axis, stride in enumerate(result.strides) if not (op.args["keepdim"] and axis in reduced)
    )
    loops = merged_axes(
        source.shape, [source.strides, tuple(0 if a in reduced else next(kept) for a in range(source.rank))]
    )
    # The headers sum the middle one of three contiguous axes.
    lengths, span = [1, 1, 1], 1
    for length, (stride, result_stride) in reversed(loops):
        place = 1 if result_stride == 0 else 2 if lengths[1] == 1 else 0
        if stride != span or max(lengths[: place + 1]) > 1 or result_stride not in (0, lengths[2]):
            return None
        lengths[place], span = length, span * length
    return f"sum<{_numbers(*lengths)}>({at(source)}, {at(result)});"


def _rows(view: View) -> tuple[int, int] | None:
    """How many rows a contiguous float32 view has along its last axis, and their length."""
    loops = merged_axes(view.shape, [view.strides, torch.empty(view.shape, device="meta").stride()])
    if (
        view.dtype != torch.float32
        or not view.rank
        or [strides for _, strides in loops] not in ([], [[1, 1]])
    ):
        return None
    return view.size // view.shape[-1], view.shape[-1]


def _along_last_axis(function: str) -> Call:
    def call(op: Op, at: Address) -> str | None:
        views = [*op.operands, op.result.whole]
        rows = _rows(views[0])
        if not rows or not all(map(_rows, views)) or op.args["dim"] not in (-1, views[0].rank - 1):
            return None
        return f"{function}<{_numbers(*rows)}>({', '.join(map(at, views))});"

    return call


def _nll_loss(op: Op, at: Address) -> str | None:
    scores, target = op.args["self"], op.args["target"]
    is_backward = op.name == "nll_loss_backward"
    if scores.rank != 2 or op.args["weight"] or op.args["reduction"] or target.dtype != torch.int64:
        return None
    if not _rows(op.result.whole if is_backward else scores):
        return None
    given = op.args["grad_output"] if is_backward else scores
    shape = _numbers(*scores.shape, given.strides[0], target.strides[0], op.args["ignore_index"])
    results = ", ".join(at(result.whole) for result in op.outputs)
    return f"if (!{op.name}<{shape}>({at(given)}, {at(target)}, {results})) return 1;"


def _collect(op: Op, at: Address) -> str:
    part, chunk = op.args["part"], op.args["chunk"]
    shape = _numbers(part.size // chunk, chunk, op.result.size // part.size)
    return f"collect<{C_TYPES[part.dtype]}, {shape}>({at(part)}, j, {at(op.result.whole)});"


def _numbers(*numbers: int) -> str:
    return ", ".join(map(str, numbers))


CALLS: dict[str, Call] = {
    "mm": _product,
    "addmm": _product,
    "accumulate_product": _product,
    "sum": _sum,
    "collect": _collect,
    "_softmax": _along_last_axis("softmax"),
    "_softmax_backward_data": _along_last_axis("softmax_backward"),
    "_log_softmax": _along_last_axis("log_softmax"),
    "_log_softmax_backward_data": _along_last_axis("log_softmax_backward"),
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss,
}
