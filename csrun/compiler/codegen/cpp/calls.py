"""Writes the C++ call for each op that has a kernel in the headers.

`CALLS` maps an op's name to a function that returns the call, or None if the kernel cannot take the operands.
"""

from collections.abc import Callable

import torch

from csrun.compiler.codegen.cpp.arguments import FLOATS, Arguments
from csrun.compiler.codegen.cpp.loops import LoopNest, merged_axes
from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Op
from csrun.compiler.ir.pieces import pieces_of


def _matmul(op: Op, args: Arguments) -> str | None:
    *biases, left, right = op.operands
    result = op.result.whole
    if not _as_rows(result) or op.args.get("alpha", 1) != 1 or op.args.get("beta", 1) != 1:
        return None
    if left.dtype != result.dtype or any(b.shape != result.shape[-1:] or not _as_rows(b) for b in biases):
        return None
    shape = args.sizes(*result.shape, left.shape[-1])
    a, b = (f"{{{args.address(view)}, {args.sizes(*(0, *view.strides)[-3:])}}}" for view in (left, right))
    masks = _masks(op, args, "rows", "columns", "inner")
    if op.name == "bmm":
        return f"batched_matmul({shape}, {a}, {b}, {args.address(result)}, {masks});"
    bias = args.address(biases[0] if biases else None)
    adds = f"j > 0 || {int(op.args['continues'])}" if op.name == "accumulate_matmul" else "false"
    return f"matmul({shape}, {a}, {b}, {bias}, {adds}, {args.address(result)}, {masks});"


def _sum(op: Op, args: Arguments) -> str | None:
    source, result = op.operands[0], op.result.whole
    if result.dtype not in FLOATS:
        return None
    reduced = {dim % max(source.rank, 1) for dim in op.args["dim"] or range(source.rank)}
    kept = iter(s for axis, s in enumerate(result.strides) if not (op.args["keepdim"] and axis in reduced))
    result_strides = tuple(0 if axis in reduced else next(kept) for axis in range(source.rank))
    # The kernel sums over the middle one of three contiguous axes: outer, summed and inner.
    lengths, span = [1, 1, 1], 1
    axes = merged_axes(source.shape, [source.strides, result_strides])
    for length, (stride, result_stride) in reversed(axes):
        if result_stride == 0:
            place = 1
        elif lengths[1] == 1:  # no summed axis yet, counting from the innermost
            place = 2
        else:
            place = 0
        if stride != span or max(lengths[: place + 1]) > 1 or result_stride not in (0, lengths[2]):
            return None
        lengths[place], span = length, span * length
    mask = _masks(op, args, "rows" if lengths[2] == 1 else "inner")
    return f"sum({args.sizes(*lengths)}, {args.address(source)}, {args.address(result)}, {mask});"


def _as_rows(view: View | None, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> tuple[int, int] | None:
    """Return (rows, length of the last axis) for a contiguous view with one of `dtypes`, or else None."""
    if view is None or view.dtype not in dtypes or not view.rank:
        return None
    return (view.size // view.shape[-1], view.shape[-1]) if view.is_contiguous else None


def _on_rows(
    function: str, op: Op, views: list[View | None], args: Arguments, *scalars: float, mask: str = "rows"
) -> str | None:
    """Write the call of a kernel in rows.hpp."""
    views = [*views, *(result.whole if result else None for result in op.results)]
    if not all(map(_as_rows, views)):
        return None
    numbers = [args.sizes(*_as_rows(views[0]) or ()), *map(args.scalar, scalars)]
    return f"{function}({', '.join([*numbers, *map(args.address, views), _masks(op, args, mask)])});"


def _softmax(op: Op, args: Arguments) -> str | None:
    kernel = op.name.removeprefix("_").removesuffix("_data")
    is_last_axis = op.args["dim"] in (-1, op.operands[0].rank - 1)
    return _on_rows(kernel, op, [*op.operands], args) if is_last_axis else None


def _layer_norm(op: Op, args: Arguments) -> str | None:
    if len(op.args["normalized_shape"]) != 1:
        return None
    if op.name == "native_layer_norm":
        views = [op.args[name] for name in ("input", "weight", "bias")]
        return _on_rows("layer_norm", op, views, args, float(op.args["eps"]))
    views = [op.args[name] for name in ("grad_out", "input", "mean", "rstd", "weight")]
    return _on_rows("layer_norm_backward", op, views, args, mask="inner")


def _cross_entropy(op: Op, args: Arguments) -> str | None:
    logits, target, grad = op.operands
    if not _as_rows(logits, FLOATS) or (target.dtype, grad.dtype) != (torch.int64, torch.float32):
        return None
    shape = args.sizes(*logits.shape, target.strides[0], grad.strides[0], op.args["ignored"])
    pointers = ", ".join(map(args.address, [*op.operands, *(result.whole for result in op.outputs)]))
    return f"if (!cross_entropy({shape}, {pointers}, {_masks(op, args, 'rows')})) return 1;"


def _attention(op: Op, args: Arguments) -> str | None:
    query, key, value, mask = (op.args[name] for name in ("query", "key", "value", "attn_mask"))
    if query.dtype not in FLOATS or key.shape != value.shape or key.shape[:2] != query.shape[:2]:
        return None
    is_backward = op.name.endswith("backward")
    inputs = [query, key, value]
    if is_backward:
        inputs = [op.args["grad_out"], *inputs, op.args["out"], op.args["logsumexp"]]
    views = [*inputs, mask, *(result.whole for result in op.outputs)]
    if any(view and view.rank == 4 and view.strides[3] != 1 and view.shape[3] > 1 for view in views):
        return None
    if mask and (mask.rank != 4 or mask.shape[3] != key.shape[2] or mask.dtype not in FLOATS):
        return None

    def heads(view: View | None, kind: str = "float") -> str:
        if view is None:
            return f"Heads<{kind}>{{}}"
        return f"Heads{{{args.address(view)}, {args.sizes(*view.expanded(view.shape).strides[:3])}}}"

    scale = query.shape[3] ** -0.5 if op.args["scale"] is None else op.args["scale"]
    settings = [
        args.sizes(*query.shape[:3], key.shape[2], query.shape[3]),
        str(op.args["is_causal"]).lower(),
        args.scalar(float(scale)),
        args.scalar(op.args.get("keep", 1.0)),
        heads(op.args.get("row_keys"), "int32_t"),
        args.address(op.args.get("column_keys")),
        _masks(op, args, "queries", "keys"),
    ]
    function = "attention_backward" if is_backward else "attention"
    return f"{function}({{{', '.join(settings)}}}, {', '.join(map(heads, views))});"


def _pieces(op: Op, args: Arguments) -> str | None:
    """Write one loop for each piece of the result, which copies an operand or fills in zeros."""
    pieces = pieces_of(op)
    if pieces is None or any(view.dtype != op.result.dtype for view in op.operands):
        return None
    loops = []
    for place, source in pieces:
        nest = LoopNest([place, source] if source else [place], op.masks.get("rows"), args)
        loops.append(nest.around([f"{nest.element(place)} = {nest.element(source) if source else 0};"], 1))
    return "\n".join(loops)


def _collect(op: Op, args: Arguments) -> str:
    part, chunk = op.args["part"], op.args["chunk"]
    shape = args.sizes(part.size // chunk, chunk, op.result.size // part.size)
    return f"collect({shape}, {args.address(part)}, j, {args.address(op.result.whole)});"


def _masks(op: Op, args: Arguments, *names: str) -> str:
    return ", ".join(args.address(op.masks.get(name)) for name in names)


CALLS: dict[str, Callable[[Op, Arguments], str | None]] = {
    "mm": _matmul,
    "addmm": _matmul,
    "bmm": _matmul,
    "accumulate_matmul": _matmul,
    "sum": _sum,
    "collect": _collect,
    "cat": _pieces,
    "slice_backward": _pieces,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_softmax_backward_data": _softmax,
    "_log_softmax": _softmax,
    "_log_softmax_backward_data": _softmax,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm,
    "cross_entropy": _cross_entropy,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
    "dropout_attention": _attention,
    "dropout_attention_backward": _attention,
}
