import math

import torch

from modelzoo.transformers.pytorch import layers


def test_fixed_positions():
    expected = [
        [*(f(place * rate) for rate in (1, 1e-2, 1e-4) for f in (math.sin, math.cos)), 0]
        for place in range(4)
    ]
    torch.testing.assert_close(layers.FixedPositions(9, 7)(4), torch.tensor(expected))


def test_padded_positions():
    assert layers.padded_positions(torch.tensor([[7, 8, 9, 1, 1]]), 1, 1).tolist() == [[2, 3, 4, 1, 1]]
