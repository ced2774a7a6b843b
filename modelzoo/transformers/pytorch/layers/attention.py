"""Attention, and the biases that keep it from some positions. A bias is added to the scores."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modelzoo.transformers.pytorch.initializers import Initializer

from .basics import linear

# Finite, so that an example that is all padding gives no NaN, yet so low that the compiler can skip padding.
UNSEEN = torch.finfo(torch.bfloat16).min


def attention_bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, UNSEEN)


def padding_bias(mask_BT: Tensor) -> Tensor:
    """Hides the positions at which the mask is 0."""
    return attention_bias(mask_BT != 0)[:, None, None, :]


def span_bias(spans_BT: Tensor) -> Tensor:
    """Hides each token from those more than its span after it."""
    places = torch.arange(spans_BT.shape[1], device=spans_BT.device)
    return attention_bias(places[:, None] - places <= spans_BT[:, None, None, :])


def sparse_bias(length: int, block: int, band_width: int, bands_N: Tensor) -> Tensor:
    """Shows a token its own block, and in the others its head's band. Bands count from a block's end."""
    places = torch.arange(length, device=bands_N.device)
    in_band_NT = (block - 1 - places % block) // band_width == bands_N[:, None]
    return attention_bias((places[:, None] // block == places // block) | in_band_NT[None, :, None, :])


class MultiheadAttention(nn.Module):
    """`head_size` is width / num_heads unless it is given. `rotate` is applied to queries and keys.

    With `kv_groups`, each of that many runs of neighbouring heads shares its keys and values.
    """

    def __init__(
        self,
        width: int,
        num_heads: int,
        *,
        is_causal: bool,
        scale: float,
        dropout_rate: float,
        projection_bias: bool,
        output_bias: bool,
        initializer: Initializer,
        output_initializer: Initializer,
        query_initializer: Initializer | None = None,
        head_size: int | None = None,
        kv_groups: int | None = None,
        rotate: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.num_heads, self.is_causal, self.scale = num_heads, is_causal, scale
        self.dropout_rate, self.rotate = dropout_rate, rotate
        self.head_size = head_size or width // num_heads
        inner, shared = num_heads * self.head_size, (kv_groups or num_heads) * self.head_size
        self.proj_q_dense_layer = linear(width, inner, projection_bias, query_initializer or initializer)
        self.proj_k_dense_layer = linear(width, shared, projection_bias, initializer)
        self.proj_v_dense_layer = linear(width, shared, projection_bias, initializer)
        self.proj_output_dense_layer = linear(inner, width, output_bias, output_initializer)

    def forward(
        self, hidden_BSH: Tensor, bias_BNST: Tensor | None = None, memory_BTH: Tensor | None = None
    ) -> Tensor:
        """Attends to the memory if there is one. Any axis of the bias but the last may have length 1."""
        source_BTH = hidden_BSH if memory_BTH is None else memory_BTH
        query_BNSD = self._heads(self.proj_q_dense_layer(hidden_BSH))
        key_BNTD = self._heads(self.proj_k_dense_layer(source_BTH))
        value_BNTD = self._heads(self.proj_v_dense_layer(source_BTH))
        if self.rotate:
            query_BNSD, key_BNTD = self.rotate(query_BNSD), self.rotate(key_BNTD)
        if self.is_causal and bias_BNST is not None:  # torch takes the flag or a bias, not both
            places_S = torch.arange(hidden_BSH.shape[1], device=hidden_BSH.device)
            bias_BNST = torch.where(places_S <= places_S[:, None], bias_BNST, -torch.inf)
        mixed_BNSD = F.scaled_dot_product_attention(
            query_BNSD,
            key_BNTD,
            value_BNTD,
            bias_BNST,
            dropout_p=self.dropout_rate if self.training else 0.0,
            is_causal=self.is_causal and bias_BNST is None,
            scale=self.scale,
        )
        return self.proj_output_dense_layer(mixed_BNSD.transpose(1, 2).flatten(2))

    def _heads(self, hidden_BSH: Tensor) -> Tensor:
        groups_BGSD = hidden_BSH.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        if (sharers := self.num_heads // groups_BGSD.shape[1]) == 1:
            return groups_BGSD
        return groups_BGSD[:, :, None].expand(-1, -1, sharers, -1, -1).flatten(1, 2)
