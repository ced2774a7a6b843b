"""Takes a cross-entropy and its gradient in one pass, and large logits a chunk of rows at a time."""

import math
from dataclasses import replace
from typing import Any

import torch

from csrun.compiler import support
from csrun.compiler.graph import Buffer, Graph, Op, Phase, View

MAX_LOGITS_BYTES = 2**27
aten = torch.ops.aten


def fuse_cross_entropy(graph: Graph) -> Graph:
    """It applies where the gradient of each row's loss is known beforehand, as it is for any weighted sum."""
    for op in [op for op in graph.ops if op.name == "_log_softmax_backward_data" and op.is_static]:
        if fused := _fuse(graph, op):
            graph = _in_chunks(fused[0], fused[1]) or fused[0]
    return graph


def _fuse(graph: Graph, slope: Op) -> tuple[Graph, Op] | None:
    makers, readers = graph.makers(), graph.readers()
    softmax, spread = (makers.get(slope.args[name].buffer) for name in ("output", "grad_output"))
    if not softmax or not spread or (softmax.name, spread.name) != ("_log_softmax", "nll_loss_backward"):
        return None
    others = [op for op in readers[softmax.result] if op not in (slope, spread)]
    if len(others) != 1 or not (loss := others[0]) or loss.name != "nll_loss_forward":
        return None
    logits, grad = softmax.args["self"], spread.args["grad_output"]
    scores = softmax.result.whole
    grad_maker = makers.get(grad.buffer)
    if (
        logits.rank != 2
        or softmax.args["dim"] not in (1, -1)
        or (grad_maker and grad_maker.phase is not Phase.SETUP)
        or any(
            op.args["weight"] or op.args["reduction"] or op.args["self"] != scores for op in (loss, spread)
        )
        or loss.args["target"] != spread.args["target"]
        or (readers[spread.result], slope.args["grad_output"]) != ([slope], spread.result.whole)
        or loss.results[1] in readers
        or len({op.region for op in (softmax, loss, spread, slope)}) > 1
    ):
        return None
    args = {
        "logits": logits,
        "target": loss.args["target"],
        "grad": grad,
        "ignored": loss.args["ignore_index"],
    }
    fused = replace(loss, target=support.cross_entropy, args=args, results=(loss.result, slope.result))
    # Moved to where the loss was, so the setup's ops must come first.
    ops = [fused if op is loss else op for op in graph.ops if op not in (softmax, spread, slope)]
    return replace(graph, ops=sorted(ops, key=lambda op: op.phase is not Phase.SETUP)), fused


def _in_chunks(graph: Graph, loss: Op) -> Graph | None:
    """Repeat the layer that makes the logits, the loss and that layer's backward pass for chunks of rows."""
    logits, (losses, slopes) = loss.args["logits"], loss.outputs
    readers, head = graph.readers(), graph.makers().get(logits.buffer)
    rows = logits.shape[0]
    count = min(math.ceil(logits.buffer.nbytes / MAX_LOGITS_BYTES), rows)
    if (
        count == 1
        or not head
        or head.name not in ("mm", "addmm")
        or (head.operands[0].rank > 1 and head.name == "addmm")
    ):
        return None
    users = [op for op in readers[slopes] if op]
    axes = [_row_axes(op, slopes) for op in users]
    if logits != logits.buffer.whole or readers[logits.buffer] != [loss] or None in [*readers[slopes], *axes]:
        return None
    if len({op.region for op in (head, loss, *users)}) > 1:
        return None
    makers = graph.makers()
    if any(makers[b].phase is Phase.BACKWARD for op in users for b in op.inputs if b in makers):
        return None

    ops: list[Op] = []
    pieces: dict[Buffer, list[View]] = {}

    def add(op: Op, axes: list[int | None], span: range, **changes: Any) -> None:
        remaining = iter(axes)
        ops.append(
            op.with_operands(
                lambda view: _rows_of(view, next(remaining), span, parts), phase=Phase.FORWARD, **changes
            )
        )

    for chunk in range(count):
        span = range(rows * chunk // count, rows * (chunk + 1) // count)
        parts = {
            b: Buffer.contiguous((len(span), *b.shape[1:]), b.dtype) for b in (logits.buffer, losses, slopes)
        }
        add(head, [None] * (len(head.operands) - 2) + [0, None], span, results=(parts[logits.buffer],))
        add(loss, [0, 0, 0], span, results=(parts[losses], parts[slopes]))
        pieces.setdefault(losses, []).append(parts[losses].whole)
        for op, own in zip(users, axes, strict=True):
            assert own
            if own == [1, 0]:  # a weight's gradient, summed over the rows in place
                left, right = op.operands
                args = {"left": left, "right": right, "continues": chunk > 0}
                add(replace(op, target=support.accumulate_product, args=args), own, span)
            else:
                shape = (len(span), *op.result.shape[1:]) if op.name == "mm" else op.result.shape
                add(op, own, span, results=(piece := Buffer.contiguous(shape, op.result.dtype),))
                pieces.setdefault(op.result, []).append(piece.whole)
    for whole, views in pieces.items():
        is_sum = views[0].shape == whole.shape
        target = support.add_all if is_sum else aten.cat.default
        ops.append(
            replace(
                loss,
                target=target,
                args={"tensors": views, **({} if is_sum else {"dim": 0})},
                results=(whole,),
            )
        )
    kept = [[*ops] if op is loss else [op] for op in graph.ops if op is not head and op not in users]
    return replace(graph, ops=[op for group in kept for op in group])


def _row_axes(op: Op, slopes: Buffer) -> list[int | None] | None:
    """The axis of the rows in each operand, for the three ops of a linear layer's backward pass."""
    first = op.operands[0]
    transposed = View(slopes, slopes.shape[::-1], slopes.strides[::-1])
    if op.name in ("mm", "accumulate_product") and op.operands[1].buffer is not slopes:
        return (
            [1, 0]
            if first == transposed
            else [0, None]
            if first == slopes.whole and op.name == "mm"
            else None
        )
    return [0] if op.name == "sum" and first == slopes.whole and op.args["dim"] == [0] else None


def _rows_of(view: View, axis: int | None, span: range, parts: dict[Buffer, Buffer]) -> View:
    if axis is None:
        return view
    shape = (*view.shape[:axis], len(span), *view.shape[axis + 1 :])
    if view.buffer in parts:
        return View(parts[view.buffer], shape, view.strides)
    return replace(view, shape=shape, offset=view.offset + span.start * view.strides[axis])
