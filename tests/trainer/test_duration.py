import pytest

from csrun.config.runconfig import RunConfig
from csrun.data.batch_source import Position
from csrun.errors import UserError
from csrun.trainer.duration import Duration, find_duration

TEN_BATCHES = range(10)
UNSIZED = iter(())


def limits(settings, loader=TEN_BATCHES, accumulate=1, step=0, position=(0, 0)):
    return find_duration(RunConfig(**settings), loader, accumulate, step, Position(*position))


@pytest.mark.parametrize(
    ("settings", "start", "expected"),
    [
        ({"max_steps": 50, "num_steps": 7}, {"step": 20}, Duration(27, None, None)),
        ({"max_steps": 22, "num_steps": 7}, {"step": 20}, Duration(22, None, None)),
        ({"num_epochs": 3}, {}, Duration(30, 10, None)),
        ({"num_epochs": 3}, {"step": 14, "position": (1, 4)}, Duration(30, 10, None)),
        ({"num_epochs": 2}, {"accumulate": 3}, Duration(6, 9, None)),
        ({"num_epochs": 2, "steps_per_epoch": 4}, {"loader": UNSIZED}, Duration(8, 4, None)),
        ({"max_steps": 50, "mode": "train_and_eval"}, {"accumulate": 2}, Duration(50, None, 5)),
        ({"max_steps": 50, "mode": "train_and_eval", "eval_frequency": 7}, {}, Duration(50, None, 7)),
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
