"""Random models on randomly padded batches train as in plain PyTorch, with NaN in what is skipped."""

import os
import random

import pytest

from csrun.compiler.planning import planner
from tests.compiler.liveness import blocks
from tests.parity import assert_parity

SEEDS = int(os.environ.get("CSRUN_RANDOM_MODELS", "24"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_model(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(planner, "time_units", lambda *_: {})  # so generated code gets all that it can run
    draw = random.Random(seed)
    names = [draw.choice([*blocks.EXACT] * 3 + [*blocks.LEAKY]) for _ in range(draw.randint(2, 5))]
    model = blocks.model_of(names, draw.choice([*blocks.LOSSES]))
    sides = ["right", "right", "left", "middle", "none", "all"]
    batches = [blocks.padded_batch(seed + n, draw.choices(sides, k=blocks.SIZE)) for n in range(3)]
    settings = {
        "codegen": seed % 3 == 0,
        "micro_batch_size": draw.choice([1, 2, 4]),
        **draw.choice(
            [{"num_stages": 1}, {"num_stages": 3}, {"num_systems": 2}, {"strategy": "weight_streaming"}]
        ),
    }
    assert_parity(model, batches, tmp_path, **settings)
