"""One transformer layer, and a stack of them."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from .attention import KeyValueCache, MultiheadAttention
from .basics import dropout


class TransformerLayer(nn.Module):
    """Self-attention, optional cross-attention to an encoder's output, and a feed-forward network.

    Each is a residual branch, with a norm before it (`norm_first`) or after the sum. The norms' names follow
    the Model Zoo's checkpoints: a decoder layer (one with causal attention) has norm1, norm2 for
    cross-attention, and norm3. An encoder layer has norm1 and norm2.
    """

    def __init__(
        self,
        self_attn: MultiheadAttention,
        ffn: nn.Module,
        make_norm: Callable[[], nn.Module],
        *,
        norm_first: bool,
        dropout_rate: float,
        cross_attn: MultiheadAttention | None = None,
    ) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.dropout = dropout(dropout_rate)
        # Keep the order of these attributes: checkpoints store optimizer state by parameter index.
        self.self_attn = self_attn
        if self_attn.is_causal:
            self.norm1, self.norm3 = make_norm(), make_norm()
            if cross_attn:
                self.multihead_attn, self.norm2 = cross_attn, make_norm()
            self.ffn = ffn
        else:
            assert cross_attn is None, "only a decoder attends to a memory"
            self.ffn, self.norm1, self.norm2 = ffn, make_norm(), make_norm()

    def forward(
        self,
        hidden_BSH: Tensor,
        bias_BNSS: Tensor | None = None,
        memory_BTH: Tensor | None = None,
        memory_bias_BNST: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        hidden_BSH = self._residual(
            hidden_BSH, self.norm1, lambda x: self.dropout(self.self_attn(x, bias_BNSS, cache=cache))
        )
        if memory_BTH is not None:
            hidden_BSH = self._residual(
                hidden_BSH,
                self.norm2,
                lambda x: self.dropout(self.multihead_attn(x, memory_bias_BNST, memory_BTH)),
            )
        return self._residual(hidden_BSH, self.norm3 if self.self_attn.is_causal else self.norm2, self.ffn)

    def _residual(self, hidden_BSH: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        if self.norm_first:
            return hidden_BSH + branch(norm(hidden_BSH))
        return norm(hidden_BSH + branch(hidden_BSH))


class TransformerStack(nn.Module):
    """A sequence of layers, followed by `norm` if given. It takes a layer's arguments, but no cache."""

    def __init__(self, layers: Iterable[TransformerLayer], norm: nn.Module | None = None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = norm or nn.Identity()

    def forward(
        self,
        hidden_BSH: Tensor,
        bias_BNSS: Tensor | None = None,
        memory_BTH: Tensor | None = None,
        memory_bias_BNST: Tensor | None = None,
    ) -> Tensor:
        for layer in self.layers:
            hidden_BSH = layer(hidden_BSH, bias_BNSS, memory_BTH, memory_bias_BNST)
        return self.norm(hidden_BSH)
