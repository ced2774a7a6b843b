"""Keeps a large vocabulary's logits from ever existing whole.

The layer that makes them, the loss and that layer's backward pass are repeated for chunks of rows.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from csrun.compiler import support
from csrun.compiler.buffers import Buffer, View
from csrun.compiler.graph import Graph, Op, Phase

MAX_LOGITS_BYTES = 2**27

Axes = list[int | None]  # where the rows are in each of an op's operands
_WEIGHT_GRADIENT: Axes = [1, 0]


def chunk_large_logits(graph: Graph) -> Graph:
    for loss in [op for op in graph.ops if op.name == "cross_entropy"]:
        logits = loss.args["logits"]
        count = min(math.ceil(logits.buffer.nbytes / MAX_LOGITS_BYTES), logits.shape[0])
        if count > 1 and (involved := _ops_on_logits(graph, loss)):
            chunks = _in_chunks(involved, loss, count)
            groups = (chunks if op is loss else [] if op in involved else [op] for op in graph.ops)
            graph = replace(graph, ops=[op for group in groups for op in group])
    return graph


def _ops_on_logits(graph: Graph, loss: Op) -> dict[Op, Axes] | None:
    """All that touch the logits or their gradient, if they are a linear layer's and can run together."""
    logits, slopes = loss.args["logits"], loss.outputs[1]
    makers, readers = graph.makers(), graph.readers()
    layer = makers.get(logits.buffer)
    if not layer or logits != logits.buffer.whole or readers[logits.buffer] != [loss]:
        return None
    involved: dict[Op, Axes]
    if layer.name == "mm":
        involved = {layer: [0, None], loss: [0, 0, 0]}
    elif layer.name == "addmm" and layer.operands[0].rank == 1:
        involved = {layer: [None, 0, None], loss: [0, 0, 0]}
    else:
        return None
    for op in readers.get(slopes, []):
        if not op or not (axes := _backward_axes(op, slopes)):
            return None
        if any(makers[buffer].phase is Phase.BACKWARD for buffer in op.inputs if buffer in makers):
            return None
        if axes is _WEIGHT_GRADIENT and any(
            reader and reader.gathers for reader in readers.get(op.result, [])
        ):
            return None  # a micro-batch's own part, which must not grow from one to the next
        involved[op] = axes
    needed = {buffer for op in involved for buffer in op.inputs}
    later = graph.ops[graph.ops.index(loss) + 1 :]
    is_ready = all(needed.isdisjoint(op.outputs) for op in later)
    return involved if is_ready and len({op.region for op in involved}) == 1 else None


def _backward_axes(op: Op, slopes: Buffer) -> Axes | None:
    first, *others = op.operands
    if any(view.buffer is slopes for view in others) or first.buffer is not slopes:
        return None
    if first == slopes.whole:
        return [0, None] if op.name == "mm" else [0] if op.name == "sum" and op.args["dim"] == [0] else None
    is_transposed = first == View(slopes, slopes.shape[::-1], slopes.strides[::-1])
    return _WEIGHT_GRADIENT if is_transposed and op.name in ("mm", "accumulate_product") else None


def _in_chunks(involved: dict[Op, Axes], loss: Op, count: int) -> list[Op]:
    wide = (loss.args["logits"].buffer, loss.outputs[1])
    rows = wide[0].shape[0]
    ops: list[Op] = []
    pieces: dict[Buffer, list[View]] = {}
    for chunk in range(count):
        span = range(rows * chunk // count, rows * (chunk + 1) // count)
        parts: dict[Buffer, Buffer] = {}
        for op, axes in involved.items():
            if axes is _WEIGHT_GRADIENT:  # summed over the chunks in place
                args = {"left": op.operands[0], "right": op.operands[1], "continues": chunk > 0}
                op = replace(op, target=support.accumulate_product, args=args)
            else:
                for whole in op.outputs:
                    shape = whole.shape if op.name == "sum" else (len(span), *whole.shape[1:])
                    parts[whole] = Buffer.contiguous(shape, whole.dtype)
                    pieces.setdefault(whole, []).append(parts[whole].whole)
            views = iter(
                [_rows_of(view, axis, span, parts) for view, axis in zip(op.operands, axes, strict=True)]
            )
            results = tuple(parts.get(whole, whole) for whole in op.outputs)
            ops.append(op.with_operands(lambda _: next(views), results=results, phase=loss.phase))  # noqa: B023
    for whole, tensors in pieces.items():
        if whole not in wide:
            is_sum = tensors[0].shape == whole.shape
            args_of_join: dict[str, Any] = {"tensors": tensors} if is_sum else {"tensors": tensors, "dim": 0}
            target = support.add_all if is_sum else torch.ops.aten.cat.default
            ops.append(replace(loss, target=target, args=args_of_join, results=(whole,)))
    return ops


def _rows_of(view: View, axis: int | None, span: range, parts: dict[Buffer, Buffer]) -> View:
    if axis is None:
        return view
    shape = (*view.shape[:axis], len(span), *view.shape[axis + 1 :])
    if view.buffer in parts:
        return View(parts[view.buffer], shape, view.strides)
    return replace(view, shape=shape, offset=view.offset + span.start * view.strides[axis])
