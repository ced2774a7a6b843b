"""Dropout that stores no mask. This is the torch version of what the generated C++ kernels do.

Each batch draws a random key for every row and every column, and a hash of the two keys decides whether an
element is kept. The mask is therefore the same in the backward pass, for any number of micro-batches, and
whether or not dead rows are skipped.
"""

import numpy
import torch
from torch import Tensor


def kept(row_keys: Tensor, column_keys: Tensor, keep: float) -> Tensor:
    """Return the dropout mask. The hash uses MurmurHash3's constants, and must match basics.hpp."""
    bits = (row_keys.numpy() + column_keys.numpy()).view(numpy.uint32)
    bits ^= bits >> 16
    bits *= 0x85EBCA6B
    bits ^= bits >> 13
    bits *= 0xC2B2AE35
    return torch.from_numpy(bits >> 8 < numpy.float32(keep) * 2**24)


def draw_mask(shape: torch.Size, keep: float) -> Tensor:
    """Return the mask that a program would draw from torch's generator. See passes/keyed_dropout.py."""
    rows = shape[:-1].numel()
    keys = torch.randint(-(2**31), 2**31 - 1, [rows + shape[-1]], dtype=torch.int32)
    return kept(keys[:rows].view(*shape[:-1], 1), keys[rows:], keep)


def dropout(self: Tensor, row_keys: Tensor, column_keys: Tensor, keep: float, gain: float) -> Tensor:
    return torch.where(kept(row_keys, column_keys, keep), self * gain, 0)


def _attention_weights(
    query: Tensor, key: Tensor, is_causal: bool, attn_mask: Tensor | None, scale: float
) -> Tensor:
    scores = query @ key.mT * scale
    if attn_mask is not None:
        scores += attn_mask
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return torch.ops.aten._safe_softmax(scores, -1)


def _at_least_float32(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors]


def dropout_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float,
    row_keys: Tensor,
    column_keys: Tensor,
    keep: float,
) -> tuple[Tensor, Tensor]:
    """Return the attention output, and zeros in place of the logsumexp, which the backward op ignores."""
    q, k, v = _at_least_float32(query, key, value)
    weights = _attention_weights(q, k, is_causal, attn_mask, scale)
    weights = dropout(weights, row_keys, column_keys, keep, 1 / keep)
    return (weights @ v).to(query.dtype), q.new_zeros(q.shape[:-1])


def dropout_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float,
    row_keys: Tensor,
    column_keys: Tensor,
    keep: float,
) -> list[Tensor]:
    grad, q, k, v = _at_least_float32(grad_out, query, key, value)
    weights = _attention_weights(q, k, is_causal, attn_mask, scale)
    dropped = dropout(weights, row_keys, column_keys, keep, 1 / keep)
    weighted = dropped * (grad @ v.mT)
    grad_scores = (weighted - weights * weighted.sum(-1, keepdim=True)) * scale
    return [gradient.to(query.dtype) for gradient in (grad_scores @ k, grad_scores.mT @ q, dropped.mT @ grad)]
