"""The call into the C++ headers for each op that they cover. None means that these operands do not fit."""

from collections.abc import Callable

import torch

from csrun.compiler.buffers import View
from csrun.compiler.graph import Op
from csrun.compiler.native.pointwise import C_TYPES, FLOATS, literal, merged_axes

Address = Callable[[View], str]
Call = Callable[[Op, Address], str | None]


def _product(op: Op, at: Address) -> str | None:
    *biases, left, right = op.operands
    result = op.result.whole
    if not _rows(result) or op.args.get("alpha", 1) != 1 or op.args.get("beta", 1) != 1:
        return None
    if left.dtype != result.dtype or any(b.shape != result.shape[-1:] or not _rows(b) for b in biases):
        return None
    shape = _numbers(*result.shape[-2:], left.shape[-1], *left.strides[-2:], *right.strides[-2:])
    if op.name == "bmm":
        count = _numbers(result.shape[0], left.strides[0], right.strides[0])
        return f"batched_matmul<{count}, {shape}>({at(left)}, {at(right)}, {at(result)});"
    bias = at(biases[0]) if biases else "nullptr"
    adds = f"j > 0 || {int(op.args['continues'])}" if op.name == "accumulate_product" else "false"
    return f"matmul<{shape}>({at(left)}, {at(right)}, {bias}, {adds}, {at(result)});"


def _sum(op: Op, at: Address) -> str | None:
    source, result = op.operands[0], op.result.whole
    if result.dtype not in FLOATS:
        return None
    reduced = {dim % max(source.rank, 1) for dim in op.args["dim"] or range(source.rank)}
    kept = iter(s for axis, s in enumerate(result.strides) if not (op.args["keepdim"] and axis in reduced))
    result_strides = tuple(0 if axis in reduced else next(kept) for axis in range(source.rank))
    # The header sums the middle one of three contiguous axes.
    lengths, span = [1, 1, 1], 1
    for length, (stride, result_stride) in reversed(
        merged_axes(source.shape, [source.strides, result_strides])
    ):
        place = 1 if result_stride == 0 else 2 if lengths[1] == 1 else 0
        if stride != span or max(lengths[: place + 1]) > 1 or result_stride not in (0, lengths[2]):
            return None
        lengths[place], span = length, span * length
    return f"sum<{_numbers(*lengths)}>({at(source)}, {at(result)});"


def _rows(view: View | None, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> tuple[int, int] | None:
    """How many rows a contiguous view has along its last axis, and their length."""
    if view is None or view.dtype not in dtypes or not view.rank:
        return None
    return (view.size // view.shape[-1], view.shape[-1]) if view.is_contiguous else None


def _on_rows(function: str, op: Op, views: list[View | None], at: Address, *numbers: str) -> str | None:
    views = [*views, *(result.whole if result else None for result in op.results)]
    if not all(map(_rows, views)):
        return None
    arguments = ", ".join([*numbers, *map(at, filter(None, views))])
    return f"{function}<{_numbers(*_rows(views[0]) or ())}>({arguments});"


def _along_last_axis(function: str) -> Call:
    def call(op: Op, at: Address) -> str | None:
        is_last = op.args["dim"] in (-1, op.operands[0].rank - 1)
        return _on_rows(function, op, [*op.operands], at) if is_last else None

    return call


def _layer_norm(op: Op, at: Address) -> str | None:
    if len(op.args["normalized_shape"]) != 1:
        return None
    if op.name == "native_layer_norm":
        views = [op.args[name] for name in ("input", "weight", "bias")]
        return _on_rows("layer_norm", op, views, at, literal(op.args["eps"]))
    views = [op.args[name] for name in ("grad_out", "input", "mean", "rstd", "weight")]
    return _on_rows("layer_norm_backward", op, views, at)


def _cross_entropy(op: Op, at: Address) -> str | None:
    logits, target, grad = op.operands
    if not _rows(logits, FLOATS) or (target.dtype, grad.dtype) != (torch.int64, torch.float32):
        return None
    shape = _numbers(*logits.shape, target.strides[0], grad.strides[0], op.args["ignored"])
    pointers = ", ".join(map(at, [*op.operands, *(result.whole for result in op.outputs)]))
    return f"if (!cross_entropy<{shape}>({pointers})) return 1;"


def _attention(op: Op, at: Address) -> str | None:
    query, key, value, mask = (op.args[name] for name in ("query", "key", "value", "attn_mask"))
    if query.dtype not in FLOATS or key.shape != value.shape or key.shape[:2] != query.shape[:2]:
        return None
    views = [*op.operands, *(result.whole for result in op.outputs)]
    if any(view.rank == 4 and view.strides[3] != 1 for view in views):
        return None
    if mask and (mask.rank != 4 or mask.shape[3] != key.shape[2] or mask.dtype not in FLOATS):
        return None

    def heads(view: View) -> str:
        strides = (
            stride * (length > 1) for length, stride in zip(view.shape[:3], view.strides, strict=False)
        )
        return f"Heads{{{at(view)}, {_numbers(*strides)}}}"

    arguments = list(map(heads, views))
    if not mask:
        arguments.insert(len(op.operands), "Heads<float>{}")
    shape = _numbers(*query.shape[:3], key.shape[2], query.shape[3], int(op.args["is_causal"]))
    scale = literal(query.shape[3] ** -0.5 if op.args["scale"] is None else op.args["scale"])
    function = "backward" if op.name.endswith("backward") else "forward"
    return f"Attention<{shape}>::{function}({scale}, {', '.join(arguments)});"


def _collect(op: Op, at: Address) -> str:
    part, chunk = op.args["part"], op.args["chunk"]
    shape = _numbers(part.size // chunk, chunk, op.result.size // part.size)
    return f"collect<{C_TYPES[part.dtype]}, {shape}>({at(part)}, j, {at(op.result.whole)});"


def _numbers(*numbers: int) -> str:
    return ", ".join(map(str, numbers))


CALLS: dict[str, Call] = {
    "mm": _product,
    "addmm": _product,
    "bmm": _product,
    "accumulate_product": _product,
    "sum": _sum,
    "collect": _collect,
    "_softmax": _along_last_axis("softmax"),
    "_safe_softmax": _along_last_axis("safe_softmax"),
    "_softmax_backward_data": _along_last_axis("softmax_backward"),
    "_log_softmax": _along_last_axis("log_softmax"),
    "_log_softmax_backward_data": _along_last_axis("log_softmax_backward"),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm,
    "cross_entropy": _cross_entropy,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
}
