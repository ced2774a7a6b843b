import weakref
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from csrun import checkpoint
from csrun.checkpoint.lazy import LazyTensor
from csrun.checkpoint.restoring import SavedState
from csrun.checkpoint.training_state import TrainingState
from csrun.errors import UserError
from csrun.optim.build import build_optimizer
from csrun.optim.config import DEFAULTS, OptimizerConfig
from tests.checkpoint.old_format import write_old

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
    return checkpoint.load_lazily(folder / "saved.mdl")


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_every_optimizer_goes_on_exactly(kind, tmp_path):
    settings = {"momentum": 0.9, "weight_decay": 0.1, "amsgrad": True, "centered": True}
    original = advance(new_state(kind, **settings))
    copy = restored(through_a_file(original.to_checkpoint(), tmp_path), new_state(kind, seed=1, **settings))
    assert_same_weights(advance(copy), advance(original))


def layers_alike(frozen=None, names=("embedding", "middle", "out"), **settings):
    layers = OrderedDict((name, nn.Linear(2, 2, bias=False)) for name in names)
    if frozen:
        layers[frozen].requires_grad_(False)
    config = OptimizerConfig(optimizer_type="Adam", learning_rate=0.01, **settings)
    return TrainingState(model := nn.Sequential(layers), build_optimizer(config, model), 0)


def without_names(content):
    """Leave the optimizer's state to be matched by position."""
    del content["csrun"]["trained"]
    return content


@pytest.mark.parametrize("written", [dict, without_names])
def test_each_weight_keeps_its_own_moments_when_the_params_group_them_anew(tmp_path, written):
    original = advance(layers_alike())
    saved = through_a_file(written(original.to_checkpoint()), tmp_path)
    copy = restored(saved, layers_alike(adjust_learning_rate={"embedding": 1}))
    assert_same_weights(advance(copy), advance(original))


def test_each_weight_keeps_its_moments_when_other_layers_are_frozen():
    original = advance(layers_alike(frozen="middle"))
    copy = restored(original.to_checkpoint(), layers_alike(frozen="out"))
    moments = [state.optimizer.state[state.model.embedding.weight] for state in (copy, original)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert moments[0] and not copy.optimizer.state[copy.model.middle.weight]


def test_moments_that_could_only_go_to_other_weights_are_refused():

    adjusted = advance(layers_alike(adjust_learning_rate={"embedding": 1}))
    with pytest.raises(UserError, match=r"another optimizer\.adjust_learning_rate"):
        restored(without_names(adjusted.to_checkpoint()), layers_alike())


def test_moments_do_not_shift_to_a_neighbour_when_a_layer_is_dropped_and_another_added():
    saved = advance(layers_alike()).to_checkpoint()
    with pytest.raises(UserError, match=r"gained or lost weights before out\.weight"):
        restored(saved, layers_alike(names=("embedding", "out", "new")), strict=False)


def test_a_model_that_ties_its_weights_while_it_runs_is_saved_and_goes_on(tmp_path):
    def tied(state):
        state.model.out.weight = state.model.embedding.weight
        return state

    original = advance(tied(layers_alike()))
    copy = restored(through_a_file(original.to_checkpoint(), tmp_path), layers_alike())
    assert_same_weights(advance(tied(copy)), advance(original))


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


def test_one_tensor_is_read_at_a_time():
    earlier = []

    def lazy(tensor):
        def read():
            assert all(reference() is None for reference in earlier)
            earlier.append(weakref.ref(copy := tensor.clone()))
            return copy

        return LazyTensor(tensor.shape, tensor.dtype, read)

    original = advance(new_state())
    content = torch.utils._pytree.tree_map_only(torch.Tensor, lazy, original.to_checkpoint())
    assert_same_weights(advance(restored(content, new_state(seed=1))), advance(original))
    assert len(earlier) == 6 * 4


@pytest.mark.parametrize("write", [checkpoint.save, torch.save])
def test_the_model_and_the_optimizer_keep_the_memory_that_they_are_given(write, tmp_path):
    original, placed = advance(new_state()), []
    write(original.to_checkpoint(), tmp_path / "saved.mdl")
    state = replace(new_state(seed=1), place=lambda tensor: placed.append(tensor.clone()) or placed[-1])
    addresses = [weight.data_ptr() for weight in state.model.parameters()]
    restored(checkpoint.load_lazily(tmp_path / "saved.mdl"), state)
    kept = [tensor.data_ptr() for entry in state.optimizer.state.values() for tensor in entry.values()]
    assert sorted(kept) == sorted(tensor.data_ptr() for tensor in placed)
    assert [weight.data_ptr() for weight in state.model.parameters()] == addresses
    assert_same_weights(advance(state), advance(original))


def test_a_file_that_is_damaged_in_its_values_ends_the_load(tmp_path):
    saved = through_a_file({"model": nn.Linear(300, 300).state_dict()}, tmp_path)
    (tmp_path / "saved.mdl").write_bytes(b"")
    with pytest.raises(UserError, match=r"saved\.mdl: it was truncated"):
        restored(saved, TrainingState(nn.Linear(300, 300), None, 0))


def test_optimizer_state_follows_the_order_of_the_model_that_wrote_it():
    def state_of(order):
        layers = {name: nn.Linear(2, 2) for name in order}
        model = nn.ModuleDict(layers)
        model.forward = lambda x: layers["b"](layers["a"](x))
        config = OptimizerConfig(optimizer_type="Adam", learning_rate=0.01)
        return TrainingState(model, build_optimizer(config, model), 0)

    vendors = advance(state_of("ba"))
    content = {"model": vendors.model.state_dict(), "optimizer": vendors.optimizer.state_dict()}
    assert_same_weights(advance(restored(content, state_of("ab"))), advance(vendors))


def test_an_older_file_with_older_names(tmp_path):
    model = nn.ModuleDict({"positions": nn.ModuleDict({"embed": nn.Embedding(2, 2)})})
    write_old(tmp_path / "old.mdl", {"model.positions.weight": torch.eye(2)}, step=9)
    state = restored(checkpoint.load_lazily(tmp_path / "old.mdl"), TrainingState(model, None, 0))
    assert state.step == 9
    assert torch.equal(model.positions.embed.weight, torch.eye(2))


def test_extra_state_is_loaded(tmp_path):
    class Keeps(nn.Linear):
        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    first, second = Keeps(1, 1), Keeps(1, 1)
    first.seen, second.seen = torch.ones(2), None
    restored(through_a_file({"model": first.state_dict()}, tmp_path), TrainingState(second, None, 0))
    assert second.seen.tolist() == [1, 1]
