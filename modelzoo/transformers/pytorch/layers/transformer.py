"""One transformer layer, and a stack of them."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from .attention import MultiheadAttention
from .basics import dropout


class TransformerLayer(nn.Module):
    """Self-attention, attention to a memory if there is `cross_attn`, and a feed-forward network.

    Each adds to the hidden state, with a norm before it (`norm_first`) or after the sum. A decoder, which is
    a layer with causal attention, numbers these norms 1, 2 and 3. An encoder has 1 and 2.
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
        # A checkpoint numbers the optimizer's state in the order of these attributes.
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
    ) -> Tensor:
        hidden_BSH = self._add(hidden_BSH, self.norm1, lambda x: self.dropout(self.self_attn(x, bias_BNSS)))
        if memory_BTH is not None:
            hidden_BSH = self._add(
                hidden_BSH,
                self.norm2,
                lambda x: self.dropout(self.multihead_attn(x, memory_bias_BNST, memory_BTH)),
            )
        return self._add(hidden_BSH, self.norm3 if self.self_attn.is_causal else self.norm2, self.ffn)

    def _add(self, hidden_BSH: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        if self.norm_first:
            return hidden_BSH + branch(norm(hidden_BSH))
        return norm(hidden_BSH + branch(hidden_BSH))


class TransformerStack(nn.Module):
    """Layers in a row, and then `norm` if there is one. It is called as a layer is."""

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
