"""Ways to tell attention how far apart two tokens are. Called with a length, a bias gives [1, N, S, S]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from modelzoo.transformers.pytorch.initializers import Initializer

from .basics import embedding


def _offsets(length: int, device: torch.device) -> Tensor:
    """How far each key lies after each query."""
    places = torch.arange(length, device=device)
    return places - places[:, None]


class RelativePositionBias(nn.Module):
    """T5's: each head learns a score for each bucket of distances.

    Half the buckets hold one distance each, and the rest grow geometrically up to `max_distance`.
    """

    def __init__(
        self,
        num_heads: int,
        buckets: int,
        initializer: Initializer,
        *,
        bidirectional: bool,
        max_distance: int = 128,
    ) -> None:
        super().__init__()
        self.relative_attention_bias = embedding(buckets, num_heads, initializer)
        self.bidirectional, self.max_distance = bidirectional, max_distance
        self.buckets_each_way = buckets // 2 if bidirectional else buckets

    def forward(self, length: int) -> Tensor:
        offsets_ST = _offsets(length, self.relative_attention_bias.weight.device)
        if self.bidirectional:
            buckets_ST = self._bucket(offsets_ST.abs()) + (offsets_ST > 0) * self.buckets_each_way
        else:
            buckets_ST = self._bucket((-offsets_ST).clamp(min=0))
        return self.relative_attention_bias(buckets_ST).permute(2, 0, 1)[None]

    def _bucket(self, distances: Tensor) -> Tensor:
        exact = self.buckets_each_way // 2
        share = (distances.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact)
        far = exact + (share * (self.buckets_each_way - exact)).long()
        return torch.where(distances < exact, distances, far.clamp(max=self.buckets_each_way - 1))


class AlibiBias(nn.Module):
    """ALiBi: a score falls with distance, at each head's own slope. With an initializer the slopes learn."""

    slopes: Tensor

    def __init__(self, num_heads: int, stretch: float = 1.0, initializer: Initializer | None = None) -> None:
        super().__init__()
        self.stretch = stretch
        if initializer:
            self.slopes = nn.Parameter(torch.empty(num_heads, 1))
            initializer.fill(self.slopes)
        else:
            # A power of two of heads spreads evenly down to 2^-8. Further heads fall between those.
            even = 2 ** int(math.log2(num_heads))
            steps = torch.cat([torch.arange(even) + 1.0, torch.arange(num_heads - even) + 0.5])
            self.register_buffer("slopes", 2 ** (-8 / even * steps[:, None]))

    def forward(self, length: int) -> Tensor:
        return self.slopes[None, :, :, None] / -self.stretch * _offsets(length, self.slopes.device).abs()


@dataclass(frozen=True)
class Rotary:
    """Turns neighbouring pairs among a head's first `size` values, by angles that grow with the position."""

    size: int
    theta: float = 10_000.0
    stretch: float = 1.0

    def __call__(self, heads_BNSD: Tensor) -> Tensor:
        length, device = heads_BNSD.shape[2], heads_BNSD.device
        rates = self.theta ** (torch.arange(0, self.size, 2, device=device) / -self.size)
        angles = torch.arange(length, device=device)[:, None] / self.stretch * rates
        sin, cos = angles.sin(), angles.cos()
        x, y = heads_BNSD[..., : self.size].unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(-2).to(heads_BNSD.dtype)
        return (
            turned
            if self.size == heads_BNSD.shape[-1]
            else torch.cat([turned, heads_BNSD[..., self.size :]], -1)
        )
