"""Keeps a large vocabulary's logits from ever existing whole.

The layer that makes them, any casts and scaling, the loss and their backward pass are repeated for chunks of
rows. The live rows are sorted to the front first, so that few chunks have to read the layer's weights.
"""

import math
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.compiler.microbatching.rules import POINTWISE
from csrun.runtime.ops import basic

aten = torch.ops.aten
MAX_LOGITS_BYTES = 2**27


class Role(Enum):
    ROWS = auto()  # a matmul whose rows are the tokens, or the loss
    POINTWISE = auto()
    BIAS_GRADIENT = auto()
    WEIGHT_GRADIENT = auto()


def chunk_large_logits(graph: Graph, parts: int) -> Graph:
    for loss in [op for op in graph.ops if op.name == "cross_entropy"]:
        logits = loss.args["logits"]
        count = min(math.ceil(logits.buffer.nbytes / MAX_LOGITS_BYTES), logits.shape[0])
        if count > 1 and (found := _ops_on_logits(graph, loss)):
            roles, wide = found
            chunks = _Chunker(loss, roles, wide, parts).in_chunks(count)
            groups = (chunks if op is loss else [] if op in roles else [op] for op in graph.ops)
            ops = sorted((op for group in groups for op in group), key=lambda op: op.phase is not Phase.SETUP)
            graph = replace(graph, ops=ops).pruned()
    return graph


def _ops_on_logits(graph: Graph, loss: Op) -> tuple[dict[Op, Role], list[Buffer]] | None:
    """All that touch a tensor as wide as the logits, and those tensors, if they can run together."""
    makers, readers, shape = graph.makers(), graph.readers(), loss.args["logits"].shape
    roles, wide = {loss: Role.ROWS}, [loss.args["logits"].buffer, loss.outputs[1]]
    if not _is_matrix(loss.args["logits"], shape):
        return None
    for buffer in wide:  # which grows meanwhile
        for op in [makers.get(buffer), *readers.get(buffer, [])]:
            if op is loss:
                continue
            if not op or op.phase in (Phase.SETUP, Phase.FINISH) or not (role := _role(op, buffer, shape)):
                return None
            if roles.setdefault(op, role) is Role.POINTWISE:
                touched = [op.result, *(view.buffer for view in op.operands if _is_matrix(view, shape))]
                wide += [other for other in dict.fromkeys(touched) if other not in wide]
            is_summed = any(reader and reader.accumulates for reader in readers.get(op.result, []))
            if role is Role.WEIGHT_GRADIENT and is_summed:
                return None  # a micro-batch's own part, which must not grow from one to the next
    needed = {buffer for op in roles for buffer in op.inputs}.difference(wide)
    later = graph.ops[graph.ops.index(loss) + 1 :]
    is_ready = all(needed.isdisjoint(op.outputs) for op in later)
    clears = [mask for op in roles for index, mask in op.clears.items() if op.results[index] in wide]
    if not is_ready or len({op.region for op in roles}) > 1 or any(mask.size != shape[0] for mask in clears):
        return None
    return {op: roles[op] for op in graph.ops if op in roles}, wide


def _is_matrix(view: View, shape: tuple[int, ...]) -> bool:
    """Whether it is a whole contiguous buffer that has the logits' rows, on however many axes."""
    is_plain = view.is_static and view.covers_buffer and view.is_contiguous
    return is_plain and view.size == math.prod(shape) and view.shape[-1:] == shape[-1:]


def _role(op: Op, wide: Buffer, shape: tuple[int, ...]) -> Role | None:
    if not op.is_static or op.rng_id is not None or op.written or len(op.results) > 1:
        return None
    if op.name in POINTWISE:
        fits = all(_is_matrix(view, shape) or _is_row(view) for view in op.operands)
        return Role.POINTWISE if fits and _is_matrix(op.result.whole, shape) else None
    if op.result is wide:
        is_linear = op.name == "mm" or (op.name == "addmm" and op.operands[0].rank == 1)
        return Role.ROWS if is_linear and wide.shape == shape and wide.whole.is_contiguous else None
    first, *others = op.operands
    if first.buffer is not wide or any(view.buffer is wide for view in others):
        return None
    if op.name == "mm" and first.shape == shape and _is_matrix(first, shape):
        return Role.ROWS
    if op.name == "sum" and _is_matrix(first, shape) and op.args["dim"] == list(range(first.rank - 1)):
        return Role.BIAS_GRADIENT
    is_transposed = first == View(wide, shape[::-1], (1, shape[1]))
    return Role.WEIGHT_GRADIENT if is_transposed and op.name in ("mm", "accumulate_matmul") else None


def _is_row(view: View) -> bool:
    """A number or a bias: the same for every token."""
    return not any(view.expanded(view.shape).strides[:-1])


class _Chunker:
    def __init__(self, loss: Op, roles: dict[Op, Role], wide: list[Buffer], parts: int) -> None:
        self.loss, self.roles, self.wide, self.parts = loss, roles, wide, parts
        self.rows, self.classes = loss.args["logits"].shape
        self.ops: list[Op] = []
        self.chunks: dict[Buffer, list[Buffer]] = {}  # of each result
        self.totals: dict[Buffer, Buffer] = {}  # where each weight gradient is summed
        self.sorted: dict[View, View] = {}
        live = loss.masks.get("rows")
        self.order = self._sorting_order(live) if live else None

    def in_chunks(self, count: int) -> list[Op]:
        for chunk in range(count):
            span = range(self.rows * chunk // count, self.rows * (chunk + 1) // count)
            for op, role in self.roles.items():
                on_chunk = self._on_chunk(op, role, span)
                self.ops.append(replace(on_chunk, phase=self.loss.phase))
        for op, role in self.roles.items():
            for index, whole in enumerate(op.outputs):
                if whole not in self.wide:
                    self._join(role, whole, op.clears.get(index))
        return self.ops

    def _on_chunk(self, op: Op, role: Role, span: range) -> Op:
        name = "rows" if role in (Role.ROWS, Role.POINTWISE) else "inner"
        masks = {"inner": op.masks["inner"]} if role is Role.ROWS and "inner" in op.masks else {}
        if name in op.masks and op.masks[name].size == self.rows:
            masks[name] = mask = self._mask_rows(op.masks[name], span)
            if role is Role.POINTWISE:
                masks[name] = replace(mask, shape=(len(span), 1), strides=(1, 1))
        clears = {
            n: self._mask_rows(mask, span) for n, mask in op.clears.items() if op.results[n] in self.wide
        }
        op = replace(op, masks=masks, clears=clears)
        if role is Role.WEIGHT_GRADIENT:  # summed over the chunks in place, and rounded only at the end
            left, right = op.operands
            left = View(self.chunks[left.buffer][-1], (self.classes, len(span)), left.strides)
            args = {"left": left, "right": self._operand_rows(right, span), "continues": span.start > 0}
            is_narrow = op.result.dtype.itemsize < 4
            total = replace(op.result, dtype=torch.float32) if is_narrow else op.result
            results = (self.totals.setdefault(op.result, total),)
            return replace(op, target=basic.accumulate_matmul, args=args, results=results)

        def operand(view: View) -> View:
            if view.buffer in self.wide:
                return self.chunks[view.buffer][-1].whole
            if role is Role.POINTWISE:
                return replace(view, shape=view.shape[-1:], strides=view.strides[-1:])
            has_rows = op.name == "cross_entropy" or view is op.operands[-2]
            return self._operand_rows(view, span) if has_rows else view

        op = op.with_operands(operand)
        for whole in op.outputs:
            shape = (len(span), *whole.shape[1:][-1:])
            if role is Role.BIAS_GRADIENT:
                shape, op.args["dim"], op.args["keepdim"] = (self.classes,), [0], False
            self.chunks.setdefault(whole, []).append(Buffer.contiguous(shape, whole.dtype))
        return replace(op, results=tuple(self.chunks[whole][-1] for whole in op.outputs))

    def _join(self, role: Role, whole: Buffer, clear: View | None) -> None:
        if role is Role.WEIGHT_GRADIENT:
            if self.totals[whole] is not whole:
                self._add(aten._to_copy.default, whole, self=self.totals[whole].whole, dtype=whole.dtype)
            return
        if role is Role.BIAS_GRADIENT:
            self._add(
                basic.add_all, whole, tensors=[replace(whole.whole, buffer=b) for b in self.chunks[whole]]
            )
            return
        joined = Buffer.contiguous(whole.shape, whole.dtype) if self.order else whole
        self._add(aten.cat.default, joined, tensors=[chunk.whole for chunk in self.chunks[whole]], dim=0)
        if self.order:
            places = self._sorting_order(self.order, descending=False)
            self._add(aten.index_select.default, whole, self=joined.whole, dim=0, index=places)
        self.ops[-1].clears = {0: clear} if clear else {}

    def _operand_rows(self, view: View, span: range) -> View:
        if self.order and view not in self.sorted:
            result = Buffer.contiguous(view.shape, view.dtype)
            self._add(aten.index_select.default, result, self=view, dim=0, index=self.order)
            self.sorted[view] = result.whole
        return self.sorted.get(view, view).narrowed(0, span.start, len(span))

    def _mask_rows(self, mask: View, span: range) -> View:
        mask = replace(mask, shape=(self.rows,), strides=(1,))
        if self.order and mask not in self.sorted:
            result = Buffer.contiguous((self.parts, self.rows), torch.bool)
            args = {"self": mask.spread(self.parts), "dim": 1, "index": self.order.spread(self.parts)}
            self.ops.append(Op(aten.gather.default, args, (result,), self.loss.origin, Phase.SETUP))
            self.sorted[mask] = View(result, (self.rows,), (1,), step=self.rows)
        return self.sorted.get(mask, mask).narrowed(0, span.start, len(span))

    def _sorting_order(self, keys: View, *, descending: bool = True) -> View:
        order = Buffer.contiguous((self.parts, self.rows), torch.int64)
        args = {"self": keys.spread(self.parts), "stable": True, "dim": 1, "descending": descending}
        self.ops.append(Op(aten.argsort.stable, args, (order,), self.loss.origin, Phase.SETUP))
        return View(order, (self.rows,), (1,), step=self.rows)

    def _add(self, target: Any, result: Buffer, /, **args: Any) -> None:
        self.ops.append(replace(self.loss, target=target, args=args, results=(result,), masks={}, clears={}))
