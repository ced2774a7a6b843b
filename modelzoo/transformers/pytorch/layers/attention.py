"""Multi-head attention, and its masks and its key/value cache.

A mask is a bias that is added to the attention scores. `start` is the position of the first query, which is 0
unless a cache holds the earlier tokens.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modelzoo.transformers.pytorch.initializers import Initializer

from .basics import linear

# This is finite, so an example that is all padding gives no NaN. It is also low enough for the compiler to
# prove that masked tokens have no effect, and skip them.
MASKED_SCORE = torch.finfo(torch.bfloat16).min


def attention_bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, MASKED_SCORE)


def padding_bias(mask_BT: Tensor) -> Tensor:
    """Mask the keys at which `mask_BT` is 0."""
    return attention_bias(mask_BT != 0)[:, None, None, :]


def span_bias(spans_BT: Tensor, start: int = 0) -> Tensor:
    """Mask each key for the queries that are more than its span after it."""
    positions = torch.arange(spans_BT.shape[1], device=spans_BT.device)
    return attention_bias(positions[start:, None] - positions <= spans_BT[:, None, None, :])


def sparse_bias(length: int, block: int, band_width: int, bands_N: Tensor, start: int = 0) -> Tensor:
    """Mask all keys but those in the query's block and in its head's band. Band 0 is at a block's end."""
    positions = torch.arange(length, device=bands_N.device)
    in_band_NT = (block - 1 - positions % block) // band_width == bands_N[:, None]
    in_block_ST = positions[start:, None] // block == positions // block
    return attention_bias(in_block_ST | in_band_NT[None, :, None, :])


class KeyValueCache:
    """One attention layer's keys and values for the tokens so far, so that generation computes each once."""

    def __init__(self) -> None:
        self._stored: tuple[Tensor, Tensor] | None = None

    @property
    def length(self) -> int:
        return self._stored[0].shape[2] if self._stored else 0

    def extend(self, key_BNSD: Tensor, value_BNSD: Tensor) -> tuple[Tensor, Tensor]:
        """Append the keys and values of new tokens, and return those of all the tokens."""
        if self._stored:
            keys, values = self._stored
            self._stored = torch.cat([keys, key_BNSD], 2), torch.cat([values, value_BNSD], 2)
        else:
            self._stored = key_BNSD, value_BNSD
        return self._stored


class MultiheadAttention(nn.Module):
    """Multi-head self-attention or cross-attention.

    `head_size` defaults to width / num_heads. `rotate` is applied to the queries and keys, with their first
    position. With `kv_groups`, the heads form that many groups, and each group shares its keys and values.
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
        rotate: Callable[[Tensor, int], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.num_heads, self.is_causal, self.scale = num_heads, is_causal, scale
        self.dropout_rate, self.rotate = dropout_rate, rotate
        self.head_size = head_size or width // num_heads
        inner, kv_width = num_heads * self.head_size, (kv_groups or num_heads) * self.head_size
        self.proj_q_dense_layer = linear(width, inner, projection_bias, query_initializer or initializer)
        self.proj_k_dense_layer = linear(width, kv_width, projection_bias, initializer)
        self.proj_v_dense_layer = linear(width, kv_width, projection_bias, initializer)
        self.proj_output_dense_layer = linear(inner, width, output_bias, output_initializer)

    def forward(
        self,
        hidden_BSH: Tensor,
        bias_BNST: Tensor | None = None,
        memory_BTH: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """Attend to `memory_BTH` if given, else to the input. The bias may broadcast over B, N and S.

        With a `cache`, the input follows the tokens in it, attends to them too, and is added to it.
        """
        start = cache.length if cache else 0
        source_BTH = hidden_BSH if memory_BTH is None else memory_BTH
        query_BNSD = self._split_heads(self.proj_q_dense_layer(hidden_BSH))
        key_BNTD = self._split_heads(self.proj_k_dense_layer(source_BTH))
        value_BNTD = self._split_heads(self.proj_v_dense_layer(source_BTH))
        if self.rotate:
            query_BNSD, key_BNTD = self.rotate(query_BNSD, start), self.rotate(key_BNTD, start)
        if cache:
            key_BNTD, value_BNTD = cache.extend(key_BNTD, value_BNTD)
        # torch's causal flag cannot be combined with a bias, and it puts the first query at position 0.
        if self.is_causal and (bias_BNST is not None or start):
            positions_T = torch.arange(key_BNTD.shape[2], device=hidden_BSH.device)
            visible_ST = positions_T <= positions_T[start:, None]
            bias_BNST = visible_ST if bias_BNST is None else torch.where(visible_ST, bias_BNST, -torch.inf)
        output_BNSD = F.scaled_dot_product_attention(
            query_BNSD,
            key_BNTD,
            value_BNTD,
            bias_BNST,
            dropout_p=self.dropout_rate if self.training else 0.0,
            is_causal=self.is_causal and bias_BNST is None,
            scale=self.scale,
        )
        return self.proj_output_dense_layer(output_BNSD.transpose(1, 2).flatten(2))

    def _split_heads(self, hidden_BSH: Tensor) -> Tensor:
        groups_BGSD = hidden_BSH.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        heads_per_group = self.num_heads // groups_BGSD.shape[1]
        if heads_per_group == 1:
            return groups_BGSD
        return groups_BGSD[:, :, None].expand(-1, -1, heads_per_group, -1, -1).flatten(1, 2)
