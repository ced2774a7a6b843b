import pytest
import torch

from tests.checkpoint.test_restoring import new_state


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_one_ruined_value_is_found(value):
    state = new_state(width=70)
    state.model.register_buffer("mask", torch.tensor([0, -float("inf")]))
    assert state.first_non_finite() is None
    state.model[2].weight.data[1, 33] = value
    assert state.first_non_finite() == "2.weight"
