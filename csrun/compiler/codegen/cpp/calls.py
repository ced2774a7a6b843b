"""The call into the C++ headers for each op that they cover. None means that these operands do not fit."""

from collections.abc import Callable

import torch

from csrun.compiler.codegen.cpp.arguments import FLOATS, Arguments
from csrun.compiler.codegen.cpp.loops import LoopNest, merged_axes
from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Op
from csrun.compiler.ir.pieces import pieces_of

Call = Callable[[Op, Arguments], str | None]


def _matmul(op: Op, at: Arguments) -> str | None:
    *biases, left, right = op.operands
    result = op.result.whole
    if not _rows(result) or op.args.get("alpha", 1) != 1 or op.args.get("beta", 1) != 1:
        return None
    if left.dtype != result.dtype or any(b.shape != result.shape[-1:] or not _rows(b) for b in biases):
        return None
    shape = at.sizes(*result.shape, left.shape[-1])
    a, b = (f"{{{at.address(view)}, {at.sizes(*(0, *view.strides)[-3:])}}}" for view in (left, right))
    masks = _masks(op, at, "rows", "columns", "inner")
    if op.name == "bmm":
        return f"batched_matmul({shape}, {a}, {b}, {at.address(result)}, {masks});"
    bias = at.address(biases[0] if biases else None)
    adds = f"j > 0 || {int(op.args['continues'])}" if op.name == "accumulate_matmul" else "false"
    return f"matmul({shape}, {a}, {b}, {bias}, {adds}, {at.address(result)}, {masks});"


def _sum(op: Op, at: Arguments) -> str | None:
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
    mask = _masks(op, at, "rows" if lengths[2] == 1 else "inner")
    return f"sum({at.sizes(*lengths)}, {at.address(source)}, {at.address(result)}, {mask});"


def _rows(view: View | None, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> tuple[int, int] | None:
    """How many rows a contiguous view has along its last axis, and their length."""
    if view is None or view.dtype not in dtypes or not view.rank:
        return None
    return (view.size // view.shape[-1], view.shape[-1]) if view.is_contiguous else None


def _on_rows(
    function: str, op: Op, views: list[View | None], at: Arguments, *scalars: float, mask: str = "rows"
) -> str | None:
    views = [*views, *(result.whole if result else None for result in op.results)]
    if not all(map(_rows, views)):
        return None
    numbers = [at.sizes(*_rows(views[0]) or ()), *map(at.scalar, scalars)]
    return f"{function}({', '.join([*numbers, *map(at.address, views), _masks(op, at, mask)])});"


def _along_last_axis(function: str) -> Call:
    def call(op: Op, at: Arguments) -> str | None:
        is_last = op.args["dim"] in (-1, op.operands[0].rank - 1)
        return _on_rows(function, op, [*op.operands], at) if is_last else None

    return call


def _layer_norm(op: Op, at: Arguments) -> str | None:
    if len(op.args["normalized_shape"]) != 1:
        return None
    if op.name == "native_layer_norm":
        views = [op.args[name] for name in ("input", "weight", "bias")]
        return _on_rows("layer_norm", op, views, at, float(op.args["eps"]))
    views = [op.args[name] for name in ("grad_out", "input", "mean", "rstd", "weight")]
    return _on_rows("layer_norm_backward", op, views, at, mask="inner")


def _cross_entropy(op: Op, at: Arguments) -> str | None:
    logits, target, grad = op.operands
    if not _rows(logits, FLOATS) or (target.dtype, grad.dtype) != (torch.int64, torch.float32):
        return None
    shape = at.sizes(*logits.shape, target.strides[0], grad.strides[0], op.args["ignored"])
    pointers = ", ".join(map(at.address, [*op.operands, *(result.whole for result in op.outputs)]))
    return f"if (!cross_entropy({shape}, {pointers}, {_masks(op, at, 'rows')})) return 1;"


def _attention(op: Op, at: Arguments) -> str | None:
    query, key, value, mask = (op.args[name] for name in ("query", "key", "value", "attn_mask"))
    if query.dtype not in FLOATS or key.shape != value.shape or key.shape[:2] != query.shape[:2]:
        return None
    is_backward = op.name.endswith("backward")
    names = ["query", "key", "value"]
    operands = [
        op.args[name] for name in (["grad_out", *names, "out", "logsumexp"] if is_backward else names)
    ]
    views = [*operands, mask, *(result.whole for result in op.outputs)]
    if any(view and view.rank == 4 and view.strides[3] != 1 and view.shape[3] > 1 for view in views):
        return None
    if mask and (mask.rank != 4 or mask.shape[3] != key.shape[2] or mask.dtype not in FLOATS):
        return None

    def heads(view: View | None, kind: str = "float") -> str:
        if view is None:
            return f"Heads<{kind}>{{}}"
        return f"Heads{{{at.address(view)}, {at.sizes(*view.expanded(view.shape).strides[:3])}}}"

    scale = query.shape[3] ** -0.5 if op.args["scale"] is None else op.args["scale"]
    settings = [
        at.sizes(*query.shape[:3], key.shape[2], query.shape[3]),
        str(op.args["is_causal"]).lower(),
        at.scalar(float(scale)),
        at.scalar(op.args.get("keep", 1.0)),
        heads(op.args.get("row_keys"), "int32_t"),
        at.address(op.args.get("column_keys")),
        _masks(op, at, "queries", "keys"),
    ]
    function = "attention_backward" if is_backward else "attention"
    return f"{function}({{{', '.join(settings)}}}, {', '.join(map(heads, views))});"


def _pieces(op: Op, at: Arguments) -> str | None:
    """One loop for each piece of the result, which copies an operand there or fills it with zeros."""
    pieces = pieces_of(op)
    if pieces is None or any(view.dtype != op.result.dtype for view in op.operands):
        return None
    loops = []
    for place, source in pieces:
        nest = LoopNest([place, source] if source else [place], op.masks.get("rows"), at)
        loops.append(nest.around([f"{nest.element(place)} = {nest.element(source) if source else 0};"], 1))
    return "\n".join(loops)


def _collect(op: Op, at: Arguments) -> str:
    part, chunk = op.args["part"], op.args["chunk"]
    shape = at.sizes(part.size // chunk, chunk, op.result.size // part.size)
    return f"collect({shape}, {at.address(part)}, j, {at.address(op.result.whole)});"


def _masks(op: Op, at: Arguments, *names: str) -> str:
    return ", ".join(at.address(op.masks.get(name)) for name in names)


CALLS: dict[str, Call] = {
    "mm": _matmul,
    "addmm": _matmul,
    "bmm": _matmul,
    "accumulate_matmul": _matmul,
    "sum": _sum,
    "collect": _collect,
    "cat": _pieces,
    "slice_backward": _pieces,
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
    "dropout_attention": _attention,
    "dropout_attention_backward": _attention,
}
