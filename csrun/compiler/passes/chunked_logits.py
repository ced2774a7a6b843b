"""Computes the logits of a large vocabulary in chunks of rows, so that they are never in memory at once.

Each chunk runs the output layer, any casts and scaling, the loss, and the backward pass of all these. The
live rows are sorted to the front first, so that few chunks have to read the output layer's weights.
"""

import math
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op, Phase, setup_first
from csrun.compiler.microbatching.rules import POINTWISE
from csrun.runtime.ops import basic

aten = torch.ops.aten
MAX_LOGITS_BYTES = 2**27


class Kind(Enum):
    """How an op on the logits is split into chunks."""

    ROWS = auto()  # a matmul whose rows are the tokens, or the loss
    POINTWISE = auto()
    BIAS_GRADIENT = auto()
    WEIGHT_GRADIENT = auto()


def chunk_large_logits(graph: Graph, num_micro_batches: int) -> Graph:
    for loss in [op for op in graph.ops if op.name == "cross_entropy"]:
        logits = loss.args["logits"]
        count = min(math.ceil(logits.buffer.nbytes / MAX_LOGITS_BYTES), logits.shape[0])
        if count > 1 and (found := _ops_on_logits(graph, loss)):
            kinds, buffers = found
            ops = [op for op in graph.ops if op is loss or op not in kinds]
            position = ops.index(loss)
            ops[position : position + 1] = _Chunker(loss, kinds, buffers, num_micro_batches).in_chunks(count)
            graph = replace(graph, ops=setup_first(ops)).pruned()
    return graph


def _ops_on_logits(graph: Graph, loss: Op) -> tuple[dict[Op, Kind], list[Buffer]] | None:
    """Return the ops that touch a tensor of the logits' size, and those tensors.

    Return None unless all these ops can run chunk by chunk at the position of the loss.
    """
    producers, readers, shape = graph.producers(), graph.readers(), loss.args["logits"].shape
    kinds, logit_buffers = {loss: Kind.ROWS}, [loss.args["logits"].buffer, loss.outputs[1]]
    if not _is_like_logits(loss.args["logits"], shape):
        return None
    for buffer in logit_buffers:  # the loop appends to this list
        for op in [producers.get(buffer), *readers.get(buffer, [])]:
            if op is loss:
                continue
            if not op or op.phase in (Phase.SETUP, Phase.FINISH) or not (kind := _kind_of(op, buffer, shape)):
                return None
            if kinds.setdefault(op, kind) is Kind.POINTWISE:
                touched = [op.result, *(view.buffer for view in op.operands if _is_like_logits(view, shape))]
                logit_buffers += [other for other in dict.fromkeys(touched) if other not in logit_buffers]
            is_summed = any(reader and reader.accumulates for reader in readers.get(op.result, []))
            if kind is Kind.WEIGHT_GRADIENT and is_summed:
                return None  # the chunked result would already include the earlier micro-batches
    needed = {buffer for op in kinds for buffer in op.inputs}.difference(logit_buffers)
    later = graph.ops[graph.ops.index(loss) + 1 :]
    is_ready = all(needed.isdisjoint(op.outputs) for op in later)
    clears = [mask for op in kinds for index, mask in op.clears.items() if op.results[index] in logit_buffers]
    if not is_ready or len({op.region for op in kinds}) > 1 or any(mask.size != shape[0] for mask in clears):
        return None
    return {op: kinds[op] for op in graph.ops if op in kinds}, logit_buffers


def _is_like_logits(view: View, shape: tuple[int, ...]) -> bool:
    """Return whether the view is a whole contiguous buffer with the logits' size and last dimension."""
    is_plain = view.is_static and view.covers_buffer and view.is_contiguous
    return is_plain and view.size == math.prod(shape) and view.shape[-1:] == shape[-1:]


def _kind_of(op: Op, logits: Buffer, shape: tuple[int, ...]) -> Kind | None:
    if not op.is_static or op.rng_id is not None or op.written or len(op.results) > 1:
        return None
    if op.name in POINTWISE:
        fits = all(_is_like_logits(view, shape) or _is_same_for_all_rows(view) for view in op.operands)
        return Kind.POINTWISE if fits and _is_like_logits(op.result.whole, shape) else None
    if op.result is logits:
        is_linear = op.name == "mm" or (op.name == "addmm" and op.operands[0].rank == 1)
        return Kind.ROWS if is_linear and logits.shape == shape and logits.whole.is_contiguous else None
    first, *others = op.operands
    if first.buffer is not logits or any(view.buffer is logits for view in others):
        return None
    if op.name == "mm" and first.shape == shape and _is_like_logits(first, shape):
        return Kind.ROWS
    if op.name == "sum" and _is_like_logits(first, shape) and op.args["dim"] == list(range(first.rank - 1)):
        return Kind.BIAS_GRADIENT
    is_transposed = first == View(logits, shape[::-1], (1, shape[1]))
    return Kind.WEIGHT_GRADIENT if is_transposed and op.name in ("mm", "accumulate_matmul") else None


def _is_same_for_all_rows(view: View) -> bool:
    """Return whether the view is a scalar or a bias."""
    return not any(view.expanded(view.shape).strides[:-1])


class _Chunker:
    """Repeats the ops on the logits for each chunk, and then combines the chunks' results."""

    def __init__(self, loss: Op, kinds: dict[Op, Kind], buffers: list[Buffer], micro_batches: int) -> None:
        self.loss, self.kinds, self.logit_buffers, self.micro_batches = loss, kinds, buffers, micro_batches
        self.rows, self.classes = loss.args["logits"].shape
        self.ops: list[Op] = []
        self.chunks: dict[Buffer, list[Buffer]] = {}  # for each result, its chunks so far
        self.totals: dict[Buffer, Buffer] = {}  # where each weight gradient is summed
        self.sorted: dict[View, View] = {}  # copies of operands and masks, with the live rows first
        live = loss.masks.get("rows")
        self.permutation = self._argsort(live) if live else None

    def in_chunks(self, count: int) -> list[Op]:
        for chunk in range(count):
            span = range(self.rows * chunk // count, self.rows * (chunk + 1) // count)
            for op, kind in self.kinds.items():
                self.ops.append(replace(self._on_chunk(op, kind, span), phase=self.loss.phase))
        for op, kind in self.kinds.items():
            for index, whole in enumerate(op.outputs):
                if whole not in self.logit_buffers:
                    self._combine_chunks(kind, whole, op.clears.get(index))
        return self.ops

    def _on_chunk(self, op: Op, kind: Kind, span: range) -> Op:
        name = "rows" if kind in (Kind.ROWS, Kind.POINTWISE) else "inner"
        masks = {"inner": op.masks["inner"]} if kind is Kind.ROWS and "inner" in op.masks else {}
        if name in op.masks and op.masks[name].size == self.rows:
            masks[name] = mask = self._mask_rows(op.masks[name], span)
            if kind is Kind.POINTWISE:
                masks[name] = replace(mask, shape=(len(span), 1), strides=(1, 1))
        of_logits = {n: mask for n, mask in op.clears.items() if op.results[n] in self.logit_buffers}
        clears = {n: self._mask_rows(mask, span) for n, mask in of_logits.items()}
        op = replace(op, masks=masks, clears=clears)
        if kind is Kind.WEIGHT_GRADIENT:  # summed over the chunks in place, and rounded only at the end
            left, right = op.operands
            left = View(self.chunks[left.buffer][-1], (self.classes, len(span)), left.strides)
            args = {"left": left, "right": self._operand_rows(right, span), "continues": span.start > 0}
            is_16_bit = op.result.dtype.itemsize < 4
            total = replace(op.result, dtype=torch.float32) if is_16_bit else op.result
            results = (self.totals.setdefault(op.result, total),)
            return replace(op, target=basic.accumulate_matmul, args=args, results=results)

        def operand(view: View) -> View:
            if view.buffer in self.logit_buffers:
                return self.chunks[view.buffer][-1].whole
            if kind is Kind.POINTWISE:
                return replace(view, shape=view.shape[-1:], strides=view.strides[-1:])
            has_rows = op.name == "cross_entropy" or view is op.operands[-2]
            return self._operand_rows(view, span) if has_rows else view

        op = op.with_operands(operand)
        for whole in op.outputs:
            shape = (len(span), *whole.shape[1:][-1:])
            if kind is Kind.BIAS_GRADIENT:
                shape, op.args["dim"], op.args["keepdim"] = (self.classes,), [0], False
            self.chunks.setdefault(whole, []).append(Buffer.contiguous(shape, whole.dtype))
        return replace(op, results=tuple(self.chunks[whole][-1] for whole in op.outputs))

    def _combine_chunks(self, kind: Kind, whole: Buffer, clear: View | None) -> None:
        if kind is Kind.WEIGHT_GRADIENT:
            if self.totals[whole] is not whole:
                self._add(aten._to_copy.default, whole, self=self.totals[whole].whole, dtype=whole.dtype)
            return
        if kind is Kind.BIAS_GRADIENT:
            terms = [replace(whole.whole, buffer=chunk) for chunk in self.chunks[whole]]
            self._add(basic.add_all, whole, tensors=terms)
            return
        joined = Buffer.contiguous(whole.shape, whole.dtype) if self.permutation else whole
        self._add(aten.cat.default, joined, tensors=[chunk.whole for chunk in self.chunks[whole]], dim=0)
        if self.permutation:
            inverse = self._argsort(self.permutation, descending=False)
            self._add(aten.index_select.default, whole, self=joined.whole, dim=0, index=inverse)
        self.ops[-1].clears = {0: clear} if clear else {}

    def _operand_rows(self, view: View, span: range) -> View:
        if self.permutation and view not in self.sorted:
            result = Buffer.contiguous(view.shape, view.dtype)
            self._add(aten.index_select.default, result, self=view, dim=0, index=self.permutation)
            self.sorted[view] = result.whole
        return self.sorted.get(view, view).narrowed(0, span.start, len(span))

    def _mask_rows(self, mask: View, span: range) -> View:
        mask = replace(mask, shape=(self.rows,), strides=(1,))
        if self.permutation and mask not in self.sorted:
            rows, order = mask.spread(self.micro_batches), self.permutation.spread(self.micro_batches)
            self.sorted[mask] = self._in_setup(aten.gather.default, torch.bool, self=rows, dim=1, index=order)
        return self.sorted.get(mask, mask).narrowed(0, span.start, len(span))

    def _argsort(self, keys: View, *, descending: bool = True) -> View:
        args = {"self": keys.spread(self.micro_batches), "stable": True, "dim": 1, "descending": descending}
        return self._in_setup(aten.argsort.stable, torch.int64, **args)

    def _in_setup(self, target: Any, dtype: torch.dtype, /, **args: Any) -> View:
        """Add a setup op that covers the rows of all micro-batches, and return a micro-batch's view of it."""
        result = Buffer.contiguous((self.micro_batches, self.rows), dtype)
        self.ops.append(Op(target, args, (result,), self.loss.origin, Phase.SETUP))
        return View(result, (self.rows,), (1,), step=self.rows)

    def _add(self, target: Any, result: Buffer, /, **args: Any) -> None:
        self.ops.append(replace(self.loss, target=target, args=args, results=(result,), masks={}, clears={}))
