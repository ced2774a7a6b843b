"""The parts that the transformers share. Their attributes are the names in a checkpoint.

In tensor names, B is the batch, S the sequence, H the hidden size, N the heads and D a head's size.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from modelzoo.transformers.pytorch.initializers import Initializer

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


def linear(inputs: int, outputs: int, bias: bool, initializer: Initializer) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    initializer.fill(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def embedding(entries: int, width: int, initializer: Initializer) -> nn.Embedding:
    table = nn.Embedding(entries, width)
    initializer.fill(table.weight)
    return table


def dropout(rate: float) -> nn.Module:
    return nn.Dropout(rate) if rate else nn.Identity()


class LearnedPositions(nn.Module):
    def __init__(self, positions: int, width: int, initializer: Initializer) -> None:
        super().__init__()
        self.embed = embedding(positions, width, initializer)

    def forward(self, length: int) -> Tensor:
        return self.embed.weight[:length]


class EmbeddingLayer(nn.Module):
    """A vector for each token, plus one for its position unless `positions` is None."""

    def __init__(
        self, vocab_size: int, width: int, positions: int | None, initializer: Initializer, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.word_embeddings = embedding(vocab_size, width, initializer)
        self.position_embeddings = LearnedPositions(positions, width, initializer) if positions else None
        self.scale = scale

    def forward(self, ids_BS: Tensor) -> Tensor:
        hidden_BSH = self.word_embeddings(ids_BS)
        if self.position_embeddings is not None:
            hidden_BSH = hidden_BSH + self.position_embeddings(ids_BS.shape[1])
        return hidden_BSH if self.scale == 1 else hidden_BSH * self.scale


class MultiheadAttention(nn.Module):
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
    ) -> None:
        super().__init__()
        self.num_heads, self.is_causal, self.scale, self.dropout_rate = (
            num_heads,
            is_causal,
            scale,
            dropout_rate,
        )
        self.proj_q_dense_layer = linear(width, width, projection_bias, initializer)
        self.proj_k_dense_layer = linear(width, width, projection_bias, initializer)
        self.proj_v_dense_layer = linear(width, width, projection_bias, initializer)
        self.proj_output_dense_layer = linear(width, width, output_bias, output_initializer)

    def forward(self, hidden_BSH: Tensor) -> Tensor:
        mixed_BNSD = F.scaled_dot_product_attention(
            self._heads(self.proj_q_dense_layer(hidden_BSH)),
            self._heads(self.proj_k_dense_layer(hidden_BSH)),
            self._heads(self.proj_v_dense_layer(hidden_BSH)),
            dropout_p=self.dropout_rate if self.training else 0.0,
            is_causal=self.is_causal,
            scale=self.scale,
        )
        return self.proj_output_dense_layer(mixed_BNSD.transpose(1, 2).flatten(2))

    def _heads(self, hidden_BSH: Tensor) -> Tensor:
        return hidden_BSH.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


def dense(layer: nn.Linear, then: nn.Module) -> nn.Module:
    """One step of a FeedForward: a linear layer and the activation or dropout that follows it."""
    return nn.Sequential(OrderedDict(linear_layer=layer, then=then))


class FeedForward(nn.Module):
    def __init__(self, *steps: nn.Module) -> None:
        super().__init__()
        self.ffn = nn.Sequential(*steps)

    def forward(self, hidden_BSH: Tensor) -> Tensor:
        return self.ffn(hidden_BSH)
