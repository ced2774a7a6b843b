"""Keeps attention fused where torch would write it out: with dropout, and with grouped keys and values."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as plain_attention

from csrun.system.torch_private import TorchDispatchMode


def fusing_attention() -> AbstractContextManager[Any]:
    """A patch, since no function mode sees what a checkpointed block computes again in the backward pass."""
    return patch.object(torch.nn.functional, "scaled_dot_product_attention", _attention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa and query.dim() == key.dim() == value.dim() == 4 and query.shape[1] % key.shape[1] == 0:
        key, value = (_repeat_heads(tensor, query.shape[1] // key.shape[1]) for tensor in (key, value))

    def attend(dropout_p: float) -> Tensor:
        return plain_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    if 0 < dropout_p < 1 and not (attn_mask is not None and attn_mask.requires_grad):
        # torch chooses the fused op only without dropout, so the rate is put back once it has chosen.
        with _RestoringDropout(dropout_p) as restoring:
            result = attend(0.0)
        if restoring.was_fused:
            return result
    return attend(dropout_p)


def _repeat_heads(tensor: Tensor, times: int) -> Tensor:
    return tensor[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


class _RestoringDropout(TorchDispatchMode):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self._rate, self.was_fused = rate, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.was_fused, args = True, (*args[:3], self._rate, *args[4:])
        return func(*args, **(kwargs or {}))
