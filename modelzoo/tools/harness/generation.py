"""Generates text with a GPT, one token at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from modelzoo.transformers.pytorch.gpt2.model import GPT2LMHeadModel


@dataclass(frozen=True)
class Sampling:
    """How to pick the next token. Temperature 0 is greedy. The other defaults are Hugging Face's."""

    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0

    def pick(self, logits_V: Tensor) -> int:
        if not self.temperature:
            return int(logits_V.argmax())
        best, tokens = logits_V.topk(min(self.top_k or len(logits_V), len(logits_V)))
        probabilities = (best / self.temperature).softmax(0)
        probabilities[1:] *= probabilities.cumsum(0)[:-1] < self.top_p
        return int(tokens[probabilities.multinomial(1)])


def generate(
    model: GPT2LMHeadModel,
    context: Sequence[int],
    sampling: Sampling,
    vocab_size: int,
    is_done: Callable[[list[int]], bool],
) -> list[int]:
    """Return the tokens that follow `context`. `vocab_size` is the tokenizer's; the model's may be larger."""
    generated: list[int] = []
    with torch.inference_mode(), _caching_linear_outputs(model.transformer_decoder):
        while not is_done(generated):
            ids_BS = torch.tensor([[*context, *generated]], device=model.lm_head.weight.device)
            generated.append(sampling.pick(model.logits(model.decode(ids_BS)[0, -1])[:vocab_size]))
    return generated


@contextmanager
def _caching_linear_outputs(decoder: nn.Module) -> Iterator[None]:
    """Make each linear layer cache its outputs and compute only the new positions.

    Attention is causal, so a new token changes nothing at earlier positions. This saves most of what a
    key-value cache would, and needs no code in the model.
    """
    linears = [module for module in decoder.modules() if isinstance(module, nn.Linear)]
    for layer in linears:
        vars(layer)["forward"] = _cached(layer.forward)
    try:
        yield
    finally:
        for layer in linears:
            del vars(layer)["forward"]


def _cached(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    cache: Tensor | None = None

    def extend(hidden_BSH: Tensor) -> Tensor:
        nonlocal cache
        if cache is None:
            cache = forward(hidden_BSH)
        else:
            cache = torch.cat([cache, forward(hidden_BSH[:, cache.shape[1] :])], 1)
        return cache

    return extend
