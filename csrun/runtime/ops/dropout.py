"""Dropout that stores no mask, as torch runs it where no generated kernel does.

The setup draws a random key for each row and each column. A hash of the two decides an element's fate, so
the backward pass finds the same mask, and so does any way of splitting the batch or of skipping its rows.
"""

import numpy
import torch
from torch import Tensor


def kept(row_keys: Tensor, column_keys: Tensor, keep: float) -> Tensor:
    """It must agree with `is_kept` in basics.hpp. The constants are those of MurmurHash3's finaliser."""
    bits = (row_keys.numpy() + column_keys.numpy()).view(numpy.uint32)
    bits ^= bits >> 16
    bits *= 0x85EBCA6B
    bits ^= bits >> 13
    bits *= 0xC2B2AE35
    return torch.from_numpy(bits >> 8 < numpy.float32(keep) * 2**24)


def dropout(self: Tensor, row_keys: Tensor, column_keys: Tensor, keep: float, gain: float) -> Tensor:
    return torch.where(kept(row_keys, column_keys, keep), self * gain, 0)


def _weights(query: Tensor, key: Tensor, is_causal: bool, attn_mask: Tensor | None, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if attn_mask is not None:
        scores += attn_mask
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return torch.ops.aten._safe_softmax(scores, -1)


def _widened(*tensors: Tensor) -> list[Tensor]:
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
    """The second result stands for the fused op's logsumexp, which the backward pass here does without."""
    q, k, v = _widened(query, key, value)
    weights = dropout(_weights(q, k, is_causal, attn_mask, scale), row_keys, column_keys, keep, 1 / keep)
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
    grad, q, k, v = _widened(grad_out, query, key, value)
    weights = _weights(q, k, is_causal, attn_mask, scale)
    dropped = dropout(weights, row_keys, column_keys, keep, 1 / keep)
    weighted = dropped * (grad @ v.mT)
    slopes = (weighted - weights * weighted.sum(-1, keepdim=True)) * scale
    return [gradient.to(query.dtype) for gradient in (slopes @ k, slopes.mT @ q, dropped.mT @ grad)]
