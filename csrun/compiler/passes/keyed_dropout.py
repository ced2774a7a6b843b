"""Replaces torch's dropout, which stores a random mask, with the hash-based one in runtime/ops/dropout.py."""

from dataclasses import replace
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Op
from csrun.runtime.ops import dropout

aten = torch.ops.aten
FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def use_keyed_dropout(graph: Graph) -> Graph:
    producers, readers = graph.producers(), graph.readers()
    # The dropout arguments for each noise tensor, and for each attention's logsumexp.
    keyed: dict[Buffer, dict[str, Any]] = {}
    ops = []
    for op in graph.ops:
        if op.name == "div" and (bernoulli := _bernoulli_behind(op, producers)):
            if all(reader and _other_factor(reader, op.result) for reader in readers[op.result]):
                keep = bernoulli.args["p"]
                gain = torch.ones((), dtype=op.result.dtype).div_(keep).item()
                keys, args = _random_keys(bernoulli, op.result.shape)
                keyed[op.result] = args | {"keep": keep, "gain": gain}
                ops.append(keys)
        elif op.name == "mul" and (noise := next((b for b in op.inputs if b in keyed), None)):
            op = replace(op, target=dropout.dropout, args={"self": _other_factor(op, noise), **keyed[noise]})
        elif op.name == FUSED_ATTENTION and op.args["dropout_p"]:
            keys, args = _random_keys(op, (*op.args["query"].shape[:3], op.args["key"].shape[2]))
            keyed[op.outputs[1]] = args = args | {"keep": 1 - op.args["dropout_p"]}
            ops.append(keys)
            op = _with_dropout(op, dropout.dropout_attention, args)
        elif op.name == f"{FUSED_ATTENTION}_backward" and op.args["logsumexp"].buffer in keyed:
            op = _with_dropout(op, dropout.dropout_attention_backward, keyed[op.args["logsumexp"].buffer])
        ops.append(op)
    return replace(graph, ops=ops).pruned()


def _bernoulli_behind(division: Op, producers: dict[Buffer, Op]) -> Op | None:
    """Return the bernoulli op if `division` ends torch's `empty_like(x).bernoulli_(keep).div_(keep)`."""
    source, divisor, noise = division.args["self"], division.args["other"], division.result
    bernoulli = producers.get(source.buffer) if isinstance(source, View) else None
    if not bernoulli or bernoulli.target is not aten.bernoulli.p or division.args.get("rounding_mode"):
        return None
    is_plain = division.is_static and noise.shape and noise.size and noise.dtype.is_floating_point
    if not is_plain or source != source.buffer.whole:
        return None
    return bernoulli if divisor == bernoulli.args["p"] > 0 else None


def _other_factor(op: Op, noise: Buffer) -> View | None:
    """Return `x` if the op is `x * noise`, with equal shapes and dtypes."""
    others = [view for view in op.operands if view != noise.whole]
    if op.name != "mul" or len(op.operands) != 2 or len(others) != 1 or not op.is_static:
        return None
    is_alike = (others[0].shape, others[0].dtype) == (noise.shape, noise.dtype)
    return others[0] if is_alike and others[0].buffer is not noise else None


def _random_keys(op: Op, shape: tuple[int, ...]) -> tuple[Op, dict[str, Any]]:
    """Return an op that draws row and column keys for `shape` in place of `op`, and views of the keys."""
    rows = Buffer.contiguous((*shape[:-1], 1), torch.int32)
    keys = Buffer.contiguous([rows.size + shape[-1]], torch.int32)
    args = {"low": -(2**31), "high": 2**31 - 1, "size": list(keys.shape), "dtype": torch.int32}
    views = {
        "row_keys": replace(rows.whole, buffer=keys),
        "column_keys": View(keys, shape[-1:], (1,), rows.size),
    }
    return replace(op, target=aten.randint.low, args=args, results=(keys,)), views


def _with_dropout(op: Op, target: Any, keyed: dict[str, Any]) -> Op:
    args = {name: value for name, value in op.args.items() if name != "dropout_p"}
    if args["scale"] is None:
        args["scale"] = args["query"].shape[-1] ** -0.5
    return replace(op, target=target, args=args | keyed, rng_id=None)
