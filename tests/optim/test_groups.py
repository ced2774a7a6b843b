"""Parameter groups by name, and Muon, against torch's optimizers in a plain loop."""

import pytest
import torch

from csrun.errors import UserError
from tests.trainer import toy
from tests.trainer.test_exact_results import everywhere
from tests.trainer.test_own_code import plain_loop


@everywhere
def test_the_first_group_that_matches_sets_a_weights_settings(tmp_path, device):
    groups = [
        {"params": "head.bias", "learning_rate": 0.5, "weight_decay": 0.3},
        {"params": ["head.*", "*norm.weight"], "learning_rate_factor": 0.1, "momentum": 0.2},
    ]

    def by_hand(m, _):
        slow = {"lr": 0.01, "momentum": 0.2}
        listed = [
            {"params": [m.head.bias], "lr": 0.5, "weight_decay": 0.3},
            {"params": [m.head.weight], "weight_decay": 0.1, **slow},
            {"params": [m.norm.weight], **slow},
            {"params": [m.hidden.weight], "weight_decay": 0.1},
            {"params": [m.hidden.bias, m.norm.bias]},
        ]
        return torch.optim.SGD(listed, 0.1, 0.9)

    for steps in (3, 6):
        toy.run_toy(tmp_path, optimizer={"weight_decay": 0.1, "groups": groups}, max_steps=steps, **device)
    torch.testing.assert_close(toy.saved(tmp_path, 6)["model"], plain_loop(6, by_hand))


@everywhere
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(tmp_path, device):
    def by_hand(m, _):
        rest = [weight for weight in m.parameters() if weight is not m.hidden.weight]
        muon = torch.optim.Muon([m.hidden.weight], 0.01, 0.0, 0.9, adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW(rest, 0.01, eps=1e-6, weight_decay=0)]

    for steps in (3, 6):
        toy.run_toy(
            tmp_path, optimizer={"optimizer_type": "muon", "learning_rate": 0.01}, max_steps=steps, **device
        )
    tolerance = 1e-7 if device["target_device"] == "CPU" else 1e-3  # Muon rounds to bfloat16
    torch.testing.assert_close(
        toy.saved(tmp_path, 6)["model"], plain_loop(6, by_hand), rtol=0, atol=tolerance
    )


WARM_UP = {"scheduler": "Linear", "initial_learning_rate": 0.01, "end_learning_rate": 0.1, "steps": 5}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": [{"params": "head"}]}, "no weight's whole name matches 'head'"),
        ({"groups": [{"params": "*"}, {"params": "head.*"}]}, "earlier groups have taken"),
        ({"groups": [{"params": "*", "betas": [0.9, 0.9]}]}, "which SGD does not have"),
        (
            {"groups": [{"params": "*", "learning_rate": 1}], "learning_rate": WARM_UP},
            "Use learning_rate_factor",
        ),
        ({"groups": [{"params": "*", "muon": True}], "optimizer_type": "Muon"}, "not a matrix"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        toy.run_toy(tmp_path, optimizer=settings)
