import pytest

from csrun.errors import UserError
from csrun.state.batches import Position
from csrun.training.limits import Limits, find_limits
from csrun.training.run_config import RunConfig

TEN_BATCHES = range(10)
UNSIZED = iter(())


def limits(settings, loader=TEN_BATCHES, accumulate=1, step=0, position=(0, 0)):
    return find_limits(RunConfig(**settings), loader, accumulate, step, Position(*position))


@pytest.mark.parametrize(
    ("settings", "start", "expected"),
    [
        ({"max_steps": 50, "num_steps": 7}, {"step": 20}, Limits(27, None, None)),
        ({"max_steps": 22, "num_steps": 7}, {"step": 20}, Limits(22, None, None)),
        ({"num_epochs": 3}, {}, Limits(30, 10, None)),
        ({"num_epochs": 3}, {"step": 14, "position": (1, 4)}, Limits(30, 10, None)),
        ({"num_epochs": 2}, {"accumulate": 3}, Limits(6, 9, None)),
        ({"num_epochs": 2, "steps_per_epoch": 4}, {"loader": UNSIZED}, Limits(8, 4, None)),
        ({"max_steps": 50, "mode": "train_and_eval"}, {"accumulate": 2}, Limits(50, None, 5)),
        ({"max_steps": 50, "mode": "train_and_eval", "eval_frequency": 7}, {}, Limits(50, None, 7)),
    ],
)
def test_the_nearest_limit_holds(settings, start, expected):
    assert limits(settings, **start) == expected


@pytest.mark.parametrize(
    ("settings", "start", "message"),
    [
        ({}, {}, "needs a limit"),
        ({"max_steps": 5}, {"step": 5}, r"max_steps \(5\) has been reached"),
        ({"num_epochs": 1}, {"step": 10, "position": (0, 10)}, r"num_epochs \(1\) has been reached"),
        ({"num_epochs": 1}, {"loader": UNSIZED}, "has a length"),
        ({"max_steps": 5, "steps_per_epoch": 11}, {}, "only 10 batches"),
        ({"num_epochs": 1}, {"accumulate": 11}, "grad_accum_steps"),
    ],
)
def test_limits_that_cannot_be_met_are_explained(settings, start, message):
    with pytest.raises(UserError, match=message):
        limits(settings, **start)
