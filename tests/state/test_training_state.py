from pathlib import Path

import pytest
import torch
from torch import nn

from csrun.errors import UserError
from csrun.state import checkpoint
from csrun.state.optimizers import DEFAULTS, OptimizerConfig, build_optimizer
from csrun.state.training_state import SavedState, TrainingState

EVERYTHING = {"model", "optimizer", "lr_scheduler", "global_step", "dataloader"}


def new_state(kind="Adam", seed=0, width=3, **settings):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, width), nn.LayerNorm(width), nn.Linear(width, 2))
    config = OptimizerConfig(optimizer_type=kind, learning_rate=0.01, **settings)
    return TrainingState(model, build_optimizer(config, model), seed)


def advance(state, steps=2):
    for _ in range(steps):
        state.optimizer.zero_grad()
        state.model(torch.eye(2)).square().sum().backward()
        state.optimizer.step()
        state.step += 1
    return state


def restored(content, state, strict=True):
    SavedState(content, Path("saved.mdl")).restore(state, EVERYTHING, strict=strict)
    return state


def through_a_file(content, folder):
    checkpoint.save(content, folder / "saved.mdl")
    return checkpoint.load(folder / "saved.mdl")


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_every_optimizer_goes_on_exactly(kind, tmp_path):
    settings = {"momentum": 0.9, "weight_decay": 0.1, "amsgrad": True, "centered": True}
    original = advance(new_state(kind, **settings))
    copy = restored(through_a_file(original.to_checkpoint(), tmp_path), new_state(kind, seed=1, **settings))
    assert_same_weights(advance(copy), advance(original))


def test_settings_come_from_the_params_and_not_from_the_checkpoint():
    state = restored(advance(new_state(weight_decay=0.1)).to_checkpoint(), new_state(weight_decay=0.3))
    assert [group["weight_decay"] for group in state.optimizer.param_groups] == [0.3, 0]


def test_the_single_group_of_a_plain_script_is_sorted_into_ours(tmp_path):
    script = new_state()
    script.optimizer = torch.optim.Adam(script.model.parameters(), lr=0.01, eps=1e-6)
    advance(script)
    content = {"model": script.model.state_dict(), "optimizer": script.optimizer.state_dict()}
    copy = restored(through_a_file(content, tmp_path), new_state(seed=1))
    assert_same_weights(advance(copy), advance(script))


@pytest.mark.parametrize(("power", "steps"), [(0.9**8, 7), (0.0, 5000)])
def test_the_model_zoos_beta_powers_become_steps(power, steps):
    content = advance(new_state()).to_checkpoint() | {"global_step": 5000}
    for entry in content["optimizer"]["state"].values():
        del entry["step"]
        entry["beta1_power"] = torch.tensor(power)
    entries = restored(content, new_state()).optimizer.state.values()
    assert [entry["step"].item() for entry in entries] == [steps] * 6


def test_the_model_prefix_is_added_or_stripped():
    bare, wrapped = new_state(), new_state(seed=1)
    wrapped.model = nn.ModuleDict({"model": wrapped.model})
    restored(bare.model.state_dict(), wrapped)
    assert_same_weights(restored({"model": wrapped.model.state_dict()}, new_state(seed=2)), bare)


def test_one_name_of_a_tied_weight_is_enough():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    restored({"model": {"0.weight": torch.eye(2), "1.weight": None}}, TrainingState(model, None, 0))
    assert torch.equal(model[1].weight, torch.eye(2))


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: [1, 2], "holds no weights"),
        (lambda: nn.Linear(2, 2).state_dict(), r"(?s)only in the model: 0\.weight.*checkpoint: weight, bias"),
        (lambda: new_state(width=5).to_checkpoint(), r"0\.weight \(\[5, 2\] in the checkpoint, \[3, 2\] in"),
        (lambda: advance(new_state("SGD", momentum=0.9)).to_checkpoint(), "no exp_avg, which Adam needs"),
        (lambda: new_state().to_checkpoint() | {"global_step": "ten"}, "global_step is 'ten'"),
        (lambda: new_state().to_checkpoint() | {"csrun": {"version": 99}}, "newer csrun"),
        (lambda: new_state().to_checkpoint() | {"optimizer": {"param_groups": [{}]}}, "it is for 0 weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_explained(make_content, message):
    with pytest.raises(UserError, match=message):
        restored(make_content(), new_state())


def test_lenient_loading_still_needs_one_weight_that_fits():
    with pytest.raises(UserError, match="does not fit this model"):
        restored(nn.Linear(2, 2).state_dict(), new_state(), strict=False)
