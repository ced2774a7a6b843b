"""Each workload as one would write it for stock PyTorch, with nothing of csrun's in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.workloads import MINI, SMALL, Transformer


@dataclass(frozen=True)
class PeerModel:
    layers: nn.Sequential
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    inputs: Tensor
    targets: Tensor


def fc_mnist(batch_size: int) -> PeerModel:
    hidden = [nn.Sequential(nn.Linear(width, 50), nn.ReLU()) for width in [784] + [50] * 9]
    return PeerModel(
        layers=nn.Sequential(*hidden, nn.Linear(50, 10)),
        loss=nn.functional.cross_entropy,
        optimizer=partial(torch.optim.SGD, lr=0.001, momentum=0.9, fused=True),
        inputs=torch.randn(batch_size, 784),
        targets=torch.randint(10, (batch_size,)),
    )


class Embeddings(nn.Module):
    def __init__(self, size: Transformer) -> None:
        super().__init__()
        self.words = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(0.02 * torch.randn(size.length, size.width))
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        return self.words(ids) + self.positions


class GptLayer(nn.Module):
    def __init__(self, size: Transformer) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            self.project(hidden).unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class LlamaLayer(nn.Module):
    """Hugging Face's layer with its positions worked out once, so that layers can form a sequence."""

    def __init__(self, layer: nn.Module, positions: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        self.layer, self.positions = layer, positions

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden, position_embeddings=self.positions)


def gpt(size: Transformer, batch_size: int) -> PeerModel:
    embeddings, head = Embeddings(size), nn.Linear(size.width, size.vocabulary, bias=False)
    if size.is_tied:
        head.weight = embeddings.words.weight
    layers = [GptLayer(size) for _ in range(size.depth)]
    return _language_model([embeddings, *layers, nn.LayerNorm(size.width), head], size, batch_size)


gpt2_mini, gpt2_small = partial(gpt, MINI), partial(gpt, SMALL)


def llama_mini(batch_size: int) -> PeerModel:
    from transformers import LlamaConfig, LlamaForCausalLM  # only its user pays its memory

    llama = LlamaForCausalLM(LlamaConfig(**MINI.llama_params()))
    body = llama.model
    positions = body.rotary_emb(torch.zeros(()), torch.arange(MINI.length)[None])
    layers = [LlamaLayer(layer, positions) for layer in body.layers]
    return _language_model([body.embed_tokens, *layers, body.norm, llama.lm_head], MINI, batch_size)


def _language_model(layers: list[nn.Module], size: Transformer, batch_size: int) -> PeerModel:
    inputs, targets = torch.randint(size.vocabulary, (2, batch_size, size.length))
    return PeerModel(
        layers=nn.Sequential(*layers),
        loss=lambda logits, labels: nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        optimizer=partial(torch.optim.AdamW, lr=1e-4, fused=True),
        inputs=inputs,
        targets=targets,
    )
