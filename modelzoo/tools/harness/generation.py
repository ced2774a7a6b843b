"""A GPT's next tokens, one at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from modelzoo.transformers.pytorch.gpt2.model import GPT2LMHeadModel


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of Hugging Face's `generate`, except that temperature 0 takes the best token."""

    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0

    def pick(self, logits_V: Tensor) -> int:
        if not self.temperature:
            return int(logits_V.argmax())
        best, tokens = logits_V.topk(min(self.top_k or len(logits_V), len(logits_V)))
        chances = (best / self.temperature).softmax(0)
        chances[1:] *= chances.cumsum(0)[:-1] < self.top_p
        return int(tokens[chances.multinomial(1)])


def generate(
    model: GPT2LMHeadModel,
    context: Sequence[int],
    sampling: Sampling,
    vocab_size: int,
    is_done: Callable[[list[int]], bool],
) -> list[int]:
    """`vocab_size` is the tokenizer's, which may be less than the model's."""
    made: list[int] = []
    with torch.inference_mode(), _new_positions_only(model.transformer_decoder):
        while not is_done(made):
            ids_BS = torch.tensor([[*context, *made]], device=model.lm_head.weight.device)
            made.append(sampling.pick(model.logits(model.decode(ids_BS)[0, -1])[:vocab_size]))
    return made


@contextmanager
def _new_positions_only(decoder: nn.Module) -> Iterator[None]:
    """A later token changes nothing at an earlier position, so each linear layer keeps what it computed.

    That saves most of what a cache of keys and values would, and the model needs no code for it.
    """
    linears = [module for module in decoder.modules() if isinstance(module, nn.Linear)]
    for layer in linears:
        vars(layer)["forward"] = _remembering(layer.forward)
    try:
        yield
    finally:
        for layer in linears:
            del vars(layer)["forward"]


def _remembering(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    known: Tensor | None = None

    def extend(hidden_BSH: Tensor) -> Tensor:
        nonlocal known
        if known is None:
            known = forward(hidden_BSH)
        else:
            known = torch.cat([known, forward(hidden_BSH[:, known.shape[1] :])], 1)
        return known

    return extend
