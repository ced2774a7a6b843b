import math
from functools import partial

import torch

from modelzoo.transformers.pytorch import layers


def test_fixed_positions():
    expected = [
        [*(f(place * rate) for rate in (1, 1e-2, 1e-4) for f in (math.sin, math.cos)), 0]
        for place in range(4)
    ]
    torch.testing.assert_close(layers.FixedPositions(9, 7)(4), torch.tensor(expected))


def test_fixed_positions_are_built_without_memory_after_transformers_has_replaced_linspace(monkeypatch):
    monkeypatch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))
    with torch.device("meta"):
        assert layers.FixedPositions(9, 7).fpe.is_meta


def test_padded_positions():
    assert layers.padded_positions(torch.tensor([[7, 8, 9, 1, 1]]), 1, 1).tolist() == [[2, 3, 4, 1, 1]]
