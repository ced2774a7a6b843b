"""Generates text with a GPT, one token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modelzoo.transformers.pytorch.gpt2.model import GPT2LMHeadModel
from modelzoo.transformers.pytorch.layers import KeyValueCache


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


@torch.inference_mode()
def generate(
    model: GPT2LMHeadModel,
    context: Sequence[int],
    sampling: Sampling,
    vocab_size: int,
    is_done: Callable[[list[int]], bool],
) -> list[int]:
    """Return the tokens that follow `context`. `vocab_size` is the tokenizer's; the model's may be larger."""
    generated: list[int] = []
    caches = [KeyValueCache() for _ in model.transformer_decoder.layers]
    while not is_done(generated):
        new_ids_BS = torch.tensor([generated[-1:] or context], device=model.lm_head.weight.device)
        hidden_H = model.decode(new_ids_BS, caches=caches)[0, -1]
        generated.append(sampling.pick(model.logits(hidden_H)[:vocab_size]))
    return generated
