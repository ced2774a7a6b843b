"""A Trainer made from a model, an optimizer and loaders, with no params."""

import copy

import pytest
import torch

from csrun.errors import UserError
from csrun.optim.update_rule import UpdateRule
from csrun.trainer.trainer import Trainer
from tests.parity import plain_step
from tests.trainer import toy


def two_groups(model):
    rest = [*model.hidden.parameters(), *model.norm.parameters()]
    return torch.optim.SGD([{"params": model.head.parameters(), "lr": 0.3}, {"params": rest}], 0.1, 0.9)


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_the_callers_model_ends_with_plain_pytorchs_weights(tmp_path, device):
    model, loader = toy.Model(toy.PARAMS), toy.train_data(toy.PARAMS)
    reference = copy.deepcopy(model)
    settings = {"target_device": device, "model_dir": tmp_path, "codegen": False, "num_stages": 2}
    Trainer.from_objects(model, two_groups(model), loader, compile_only=True, **settings).run()
    trainer = Trainer.from_objects(
        model, two_groups(model), loader, loader, mode="train_and_eval", max_steps=5, **settings
    )
    trainer.run()

    optimizer = two_groups(reference)
    for batch in loader:
        plain_step(reference, optimizer, [batch])
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    hits = [reference.head(reference.norm(reference.hidden(x)).tanh()).argmax(1) == y for x, y in loader]
    assert toy.scalars(tmp_path / "eval")["eval/accuracy"][5] == pytest.approx(torch.cat(hits).float().mean())


def test_a_resume_goes_on_with_the_schedule_and_the_optimizers_state(tmp_path):
    def train(folder, steps):
        torch.manual_seed(0)
        model = toy.Model(toy.PARAMS)
        rule = UpdateRule(two_groups(model), lambda step: 0.1 / (1 + step))
        settings = {"target_device": "CPU", "model_dir": folder, "max_steps": steps}
        Trainer.from_objects(model, rule, toy.train_data(toy.PARAMS), **settings).run()

    train(tmp_path / "whole", 4)
    train(tmp_path / "resumed", 2)
    train(tmp_path / "resumed", 4)
    toy.assert_identical(toy.saved(tmp_path / "whole", 4), toy.saved(tmp_path / "resumed", 4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "needs an optimizer"), ({"max_restarts": 1}, "needs a model_fn"), ({"max_step": 1}, "max_steps")],
)
def test_what_is_missing_or_misspelt_is_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        Trainer.from_objects(toy.Model(toy.PARAMS), target_device="CPU", model_dir=tmp_path, **settings).run()
