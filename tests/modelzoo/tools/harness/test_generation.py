from collections import Counter

import pytest
import torch

from modelzoo.tools.harness.generation import Sampling, generate
from tests.modelzoo.transformers.pytorch.gpt2.test_model import build


@pytest.mark.parametrize("positions", ["learned", "rotary", "alibi"])
def test_it_gives_the_tokens_of_whole_passes(positions):
    model = build(position_embedding_type=positions, initializer_range=1, share_embedding_weights=False).model
    made = generate(model, [4, 5], Sampling(), 20, lambda made: len(made) == 7)
    assert len(set(made)) > 2
    assert model(torch.tensor([[4, 5, *made]]))[0, 1:-1, :20].argmax(-1).tolist() == made


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(1), [0.1, 0.6, 0.3]),
        (Sampling(0.5), [1 / 46, 36 / 46, 9 / 46]),
        (Sampling(1, top_k=2), [0, 2 / 3, 1 / 3]),
        (Sampling(1, top_p=0.7), [0, 2 / 3, 1 / 3]),
        (Sampling(1, top_p=0.1), [0, 1, 0]),
    ],
)
def test_sampling(sampling, shares):
    torch.manual_seed(0)
    logits = torch.tensor([0.1, 0.6, 0.3]).log()
    counts = Counter(sampling.pick(logits) for _ in range(1000))
    assert [counts[token] / 1000 for token in range(3)] == pytest.approx(shares, abs=0.04)
