"""Relative position encodings: T5's bias, ALiBi and rotary.

A bias module returns [1, N, S, T] for `length` keys and for the queries from position `start` on.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from modelzoo.common.config import Section
from modelzoo.transformers.pytorch.initializers import Initializer
from modelzoo.transformers.pytorch.key_types import Factor

from .basics import embedding


def _offsets(length: int, start: int, device: torch.device) -> Tensor:
    """Return the key's position minus the query's, as [queries, keys]."""
    positions = torch.arange(length, device=device)
    return positions - positions[start:, None]


class RelativePositionBias(nn.Module):
    """T5's position bias: each head learns a score for each bucket of distances.

    Half of the buckets hold one distance each. The others grow geometrically up to `max_distance`.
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

    def forward(self, length: int, start: int = 0) -> Tensor:
        offsets_ST = _offsets(length, start, self.relative_attention_bias.weight.device)
        if self.bidirectional:
            buckets_ST = self._bucket(offsets_ST.abs()) + (offsets_ST > 0) * self.buckets_each_way
        else:
            buckets_ST = self._bucket((-offsets_ST).clamp(min=0))
        return self.relative_attention_bias(buckets_ST).permute(2, 0, 1)[None]

    def _bucket(self, distances: Tensor) -> Tensor:
        exact = self.buckets_each_way // 2
        log_fraction = (distances.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact)
        far = exact + (log_fraction * (self.buckets_each_way - exact)).long()
        return torch.where(distances < exact, distances, far.clamp(max=self.buckets_each_way - 1))


class AlibiBias(nn.Module):
    """ALiBi: a penalty on distance, with one slope per head. With an `initializer`, slopes are learned."""

    slopes: Tensor

    def __init__(
        self, num_heads: int, scaling_factor: float = 1.0, initializer: Initializer | None = None
    ) -> None:
        super().__init__()
        self.scaling_factor = scaling_factor
        if initializer:
            self.slopes = nn.Parameter(torch.empty(num_heads, 1))
            initializer.fill(self.slopes)
        else:
            # The first 2^k heads get a geometric series down to 2^-8. Any others get slopes in between.
            power_of_two = 2 ** int(math.log2(num_heads))
            in_between = torch.arange(num_heads - power_of_two) + 0.5
            steps = torch.cat([torch.arange(power_of_two) + 1.0, in_between])
            self.register_buffer("slopes", 2 ** (-8 / power_of_two * steps[:, None]))

    def forward(self, length: int, start: int = 0) -> Tensor:
        distances_ST = _offsets(length, start, self.slopes.device).abs()
        return self.slopes[None, :, :, None] / -self.scaling_factor * distances_ST


class Llama3Scaling(Section):
    """Llama 3's rotary scaling, which keeps short wavelengths, stretches long ones and blends the rest."""

    original_max_position_embeddings: PositiveInt = Field(
        default=8192, le=2**24, description="The context length before it was extended"
    )
    low_freq_factor: Factor = Field(default=1.0, description="Stretch wavelengths above that length / this")
    high_freq_factor: Factor = Field(default=4.0, description="Keep wavelengths below that length / this")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor ({self.high_freq_factor:g}) should be greater than low_freq_factor "
                f"({self.low_freq_factor:g})"
            )
        return self

    def scale(self, frequencies: Tensor, factor: float) -> Tensor:
        turns = frequencies * (self.original_max_position_embeddings / math.tau)  # in the original context
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / factor)


@dataclass(frozen=True)
class Rotary:
    """Rotary positions (RoPE): rotates adjacent pairs of a head's first `size` dimensions by position.

    `scaling_factor` stretches every wavelength, or with `llama3` only the long ones.
    """

    size: int
    theta: float = 10_000.0
    scaling_factor: float = 1.0
    llama3: Llama3Scaling | None = None

    def __call__(self, heads_BNSD: Tensor, start: int = 0) -> Tensor:
        length, device = heads_BNSD.shape[2], heads_BNSD.device
        frequencies = self.theta ** (torch.arange(0, self.size, 2, device=device) / -self.size)
        positions = torch.arange(start + length, device=device)[start:, None]
        if self.llama3:
            angles = positions * self.llama3.scale(frequencies, self.scaling_factor)
        else:
            angles = positions / self.scaling_factor * frequencies
        sin, cos = angles.sin(), angles.cos()
        x, y = heads_BNSD[..., : self.size].unflatten(-1, (-1, 2)).unbind(-1)
        rotated = torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(-2).to(heads_BNSD.dtype)
        if self.size == heads_BNSD.shape[-1]:
            return rotated
        return torch.cat([rotated, heads_BNSD[..., self.size :]], -1)
