import pytest
import torch

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.transformers.pytorch.initializers import Initializer

FAN_OUT, FAN_IN = 300, 100


@pytest.mark.parametrize(
    ("spec", "mean", "variance"),
    [
        ("Normal", 0, 0.05**2),
        ({"mean": 1, "std": "1e-1"}, 1, 0.088**2),
        ({"name": "uniform", "a": 1, "b": 4}, 2.5, 9 / 12),
        ("glorot_normal", 0, 2 / (FAN_IN + FAN_OUT)),
        ({"name": "xavier_uniform", "gain": "relu"}, 0, 4 / (FAN_IN + FAN_OUT)),
        ({"name": "kaiming_normal", "mode": "fan_out"}, 0, 2 / FAN_OUT),
        ("lecun_normal", 0, 1 / FAN_IN),
        ("lecun_uniform", 0, 1 / FAN_IN),
        ({"name": "variance_scaling", "scale": 3, "mode": "fan_avg", "distribution": "normal"}, 0, 3 / 200),
        ({"name": "constant", "val": 0.5}, 0.5, 0),
    ],
)
def test_mean_and_variance(spec, mean, variance):
    torch.manual_seed(0)
    weight = torch.empty(FAN_OUT, FAN_IN)
    validate(Initializer, spec, "initializer").fill(weight)
    assert weight.mean().item() == pytest.approx(mean, abs=0.03 * variance**0.5)
    assert weight.var().item() == pytest.approx(variance, rel=0.03)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"name": "zeros", "std": 1}, "no use for std"),
        ({"name": "uniform", "a": 1}, "less than the upper bound"),
        ({"name": "kaiming_uniform", "mode": "fan_avg"}, "fan_in or fan_out"),
        ("gaussian", "truncated_normal"),
    ],
)
def test_bad_settings(spec, cause):
    with pytest.raises(UserError, match=cause):
        validate(Initializer, spec, "initializer")
