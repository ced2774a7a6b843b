"""Token, position and segment embeddings."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modelzoo.transformers.pytorch.initializers import Initializer

from .basics import embedding


class LearnedPositions(nn.Module):
    def __init__(self, positions: int, width: int, initializer: Initializer) -> None:
        super().__init__()
        self.embed = embedding(positions, width, initializer)

    def forward(self, length: int, positions_BS: Tensor | None = None) -> Tensor:
        return self.embed.weight[:length] if positions_BS is None else self.embed(positions_BS)


class FixedPositions(nn.Module):
    """Sinusoidal position embeddings: sine and cosine pairs with frequencies from 1 down to 1/10,000."""

    fpe: Tensor

    def __init__(self, positions: int, width: int) -> None:
        super().__init__()
        indices = torch.arange(positions)
        # Pass the device: after transformers has loaded a model, linspace may ignore `with torch.device`.
        angles = indices[:, None] * 1e4 ** -torch.linspace(0, 1, width // 2, device=indices.device)
        pairs = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        self.register_buffer("fpe", F.pad(pairs, (0, width % 2)))

    def forward(self, length: int, positions_BS: Tensor | None = None) -> Tensor:
        return self.fpe[:length] if positions_BS is None else F.embedding(positions_BS, self.fpe)


def padded_positions(ids_BS: Tensor, pad_id: int, offset: int) -> Tensor:
    """Return RoBERTa's position ids: `offset` for padding, and offset + 1, offset + 2, ... for tokens.

    The embedding table therefore needs offset + 1 more rows than the longest sequence has tokens.
    """
    is_token_BS = (ids_BS != pad_id).long()
    return is_token_BS.cumsum(1) * is_token_BS + offset


class EmbeddingLayer(nn.Module):
    """The sum of the token, position and segment embeddings.

    `positions` is the number of position embeddings, or None for none. `position_bias` is stored here because
    checkpoints have it here, but this layer does not call it: the model passes its result to attention.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        positions: int | None,
        initializer: Initializer,
        *,
        fixed_positions: bool = False,
        segments: int | None = None,
        position_bias: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.word_embeddings = embedding(vocab_size, width, initializer)
        self.position_embeddings: nn.Module | None = None
        if positions and fixed_positions:
            self.position_embeddings = FixedPositions(positions, width)
        elif positions:
            self.position_embeddings = LearnedPositions(positions, width, initializer)
        self.position_embed_helper = position_bias
        self.segment_embeddings = embedding(segments, width, initializer) if segments else None

    def forward(
        self, ids_BS: Tensor, positions_BS: Tensor | None = None, segments_BS: Tensor | None = None
    ) -> Tensor:
        """By default the positions count from 0, and all tokens are in segment 0."""
        hidden_BSH = self.word_embeddings(ids_BS)
        if self.position_embeddings is not None:
            hidden_BSH = hidden_BSH + self.position_embeddings(ids_BS.shape[1], positions_BS)
        if (table := self.segment_embeddings) is not None:
            hidden_BSH = hidden_BSH + (table.weight[0] if segments_BS is None else table(segments_BS))
        return hidden_BSH
