import dataclasses

import pytest
import torch

from csrun.config.params import read_params
from csrun.errors import UserError
from csrun.trainer.target import Target
from csrun.trainer.trainer import Trainer
from tests.trainer import toy
from tests.trainer.toy import assert_identical, run_toy, saved, scalars


def test_a_run_equals_the_script_that_a_user_would_write(tmp_path):
    run_toy(tmp_path, optimizer={"optimizer_type": "adamw", "weight_decay_rate": 0.5}, max_steps=5)

    torch.manual_seed(1)
    model = toy.Model(toy.PARAMS)
    exempt = [model.hidden.bias, model.norm.weight, model.norm.bias, model.head.bias]
    groups = [{"params": [model.hidden.weight, model.head.weight]}, {"params": exempt, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, eps=1e-6, weight_decay=0.5)
    for batch in toy.train_data(toy.PARAMS):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    assert_identical(saved(tmp_path, 5), {"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def test_the_copy_of_the_params_repeats_the_run(tmp_path):
    run_toy(tmp_path / "first", seed=None, model={"dropout": 0.2, "dtype": torch.float32})
    flags = ["CPU", "-p", str(tmp_path / "first/train/params_train.yaml"), "-o", str(tmp_path / "again")]
    Trainer.from_params(read_params(tmp_path, argv=flags), toy.CODE).run()
    assert_identical(saved(tmp_path / "first", 6), saved(tmp_path / "again", 6))


def test_evaluation_in_mixed_precision_is_the_same_during_training_and_after(tmp_path, monkeypatch):
    monkeypatch.setattr(Target, "has_bfloat16", True)
    losses = {}
    for mode, mixed in [("train_and_eval", True), ("eval", True), ("eval", False)]:
        events = tmp_path / f"{mode}{mixed}"
        run_toy(tmp_path, mode=mode, model={"mixed_precision": mixed}, summary_dir=events)
        losses[mode, mixed] = scalars(events / "eval")["loss"][6]
    assert losses["train_and_eval", True] == losses["eval", True] != losses["eval", False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_fn": lambda params: None}, "must return a torch.nn.Module"),
        ({"model_fn": lambda params: torch.nn.ReLU()}, "no parameter that requires a gradient"),
        ({"train_data_fn": lambda params: None}, "must return a DataLoader"),
        ({"train_data_fn": lambda params: []}, "gave no batch"),
        ({"eval_data_fn": None}, "passes no eval_data_fn"),
    ],
)
def test_a_broken_model_folder_is_explained(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        run_toy(tmp_path, dataclasses.replace(toy.CODE, **changes), mode="train_and_eval")


def test_a_missing_input_section_is_named(tmp_path):
    params = toy.make_params(tmp_path, mode="train_and_eval")
    del params["eval_input"]
    with pytest.raises(UserError, match="needs the section eval_input"):
        Trainer.from_params(params, toy.CODE).run()


def test_a_model_dir_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write .*--model_dir"):
        run_toy(tmp_path / "file")
