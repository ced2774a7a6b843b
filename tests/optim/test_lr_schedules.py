import pytest
import torch
from torch.optim import lr_scheduler

from csrun.errors import UserError
from csrun.optim.config import OptimizerConfig
from csrun.user_input.validation import validate


def learning_rates(learning_rate, count, **settings):
    section = {"optimizer_type": "SGD", "learning_rate": learning_rate, **settings}
    return list(map(validate(OptimizerConfig, section, "params").schedule(), range(count)))


def phase(scheduler, **keys):
    return {"scheduler": scheduler, "initial_learning_rate": 1.0, **keys}


def one_cycle(**keys):
    shared = {"max_lr": 4.0, "total_steps": 30, **keys}
    return phase("OneCycle", **shared), "OneCycleLR", {**shared, "div_factor": 4, "cycle_momentum": False}


def cyclic(**keys):
    shared = {"base_lr": 1.0, "max_lr": 3.0, "step_size_up": 4, **keys}
    return {"scheduler": "Cyclic", **shared}, "CyclicLR", {**shared, "cycle_momentum": False}


@pytest.mark.parametrize(
    ("ours", "name", "arguments"),
    [
        (phase("linearlr", end_learning_rate=0, steps=9), "PolynomialLR", {"total_iters": 9}),
        (phase("Polynomial", end_learning_rate=0, total_iters=5, power=2), "PolynomialLR", {"power": 2}),
        (phase("Step", gamma=0.5, step_size=4), "StepLR", {"gamma": 0.5, "step_size": 4}),
        (phase("MultiStep", decay_rate=0.1, milestones=[3, 8]), "MultiStepLR", {"milestones": [3, 8]}),
        (phase("Multiplicative", coefficient=0.9), "ExponentialLR", {"gamma": 0.9}),
        (phase("CosineAnnealing", T_max=7, eta_min=0.1), "CosineAnnealingLR", {"T_max": 7, "eta_min": 0.1}),
        (phase("CosineAnnealingWarmRestarts", t_0=7), "CosineAnnealingWarmRestarts", {"T_0": 7}),
        (
            phase("CosineAnnealingWarmRestarts", T_0=3, T_mult=2),
            "CosineAnnealingWarmRestarts",
            {"T_0": 3, "T_mult": 2},
        ),
        cyclic(),
        cyclic(step_size_down=2, mode="triangular2"),
        cyclic(mode="exp_range", gamma=0.9),
        one_cycle(),
        one_cycle(three_phase=True, anneal_strategy="linear", final_div_factor=10),
    ],
)
def test_schedules_equal_torchs(ours, name, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = getattr(lr_scheduler, name)(optimizer, **arguments)
    expected = []
    for _ in range(30):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert learning_rates(ours, 30) == pytest.approx(expected)


WARM_UP = {"scheduler": "Linear", "initial_learning_rate": 0, "end_learning_rate": 1, "steps": 2}
COOL_DOWN = phase("Linear", end_learning_rate=0, steps=4)


@pytest.mark.parametrize(
    ("learning_rate", "expected"),
    [
        ("1e-3", [0.001, 0.001]),
        (phase("CosineDecay", end_learning_rate=0.5, decay_steps=2), [1, 0.75, 0.5, 0.5]),
        (phase("Linear", end_learning_rate=0, steps=2, cycle=True), [1, 0.5, 0, 0.25, 0, 1 / 6]),
        (phase("Exponential", decay_rate=0.25, steps=2), [1, 0.5, 0.25]),
        (phase("Exponential", decay_rate=0.25, steps=2, staircase=True), [1, 1, 0.25]),
        (phase("InverseExponentialTimeDecay", decay_rate=2, steps=2, step_exponent=2), [1, 0.5, 0.2]),
        ({"scheduler": "InverseSquareRootDecay", "scale": 2, "warmup_steps": 4}, [1] * 5 + [2 / 5**0.5]),
        ({"scheduler": "PiecewiseConstant", "values": [3, 2, 1], "boundaries": [1, 3]}, [3, 2, 2, 1]),
        ([WARM_UP, COOL_DOWN], [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0]),
        (
            [WARM_UP | {"main_scheduler": "chained"}, COOL_DOWN | {"initial_learning_rate": 8}],
            [0, 3 / 8, 0.5],
        ),
    ],
)
def test_schedules_worked_by_hand(learning_rate, expected):
    assert learning_rates(learning_rate, len(expected)) == pytest.approx(expected)


def test_entries_can_share_one_count_of_steps():
    assert learning_rates([WARM_UP, COOL_DOWN], 5, disable_lr_steps_reset=True) == [0, 0.5, 0.5, 0.25, 0]


@pytest.mark.parametrize(
    ("learning_rate", "message"),
    [
        ("fast", "learning_rate is 'fast'"),
        (-1, "a number from 0"),
        (True, "should be a number"),
        (phase("Liner"), "Did you mean Linear"),
        (phase("Linear", steps=3), "needs end_learning_rate"),
        (phase("Linear", end_learning_rate=0), "needs steps or total_iters"),
        (phase("Constant", power=2), "does not take power"),
        (phase("Constant", learning_rate=2), "same setting"),
        ([phase("Constant"), COOL_DOWN], r"learning_rate\[0\] needs steps"),
        ({"scheduler": "PiecewiseConstant", "values": [1], "boundaries": [2]}, "one value more"),
    ],
)
def test_a_bad_schedule_is_explained(learning_rate, message):
    with pytest.raises(UserError, match=message):
        learning_rates(learning_rate, 1)
