import argparse

import pytest

from csrun.config.flags import own_keys
from csrun.config.params import read_params
from csrun.config.schema import check_params
from csrun.errors import UserError

FILE = """
train_input: &input {batch_size: 4}
eval_input: *input
optimizer: {optimizer_type: SGD, learning_rate: [{scheduler: Constant, learning_rate: 1}]}
runconfig: {seed: 1}
"""


def read(folder, *words, extra=None):
    (folder / "params.yaml").write_text(FILE)
    return read_params(folder, extra, ["--params", str(folder / "params.yaml"), *words])


def test_values_are_read_as_in_a_file_and_change_one_place(tmp_path):
    changes = [
        "train_input.batch_size=8",
        "optimizer.learning_rate.0.learning_rate=1e-3",
        "model.a.b=[x=y, no]",
    ]
    params = read(
        tmp_path, *(f"--set={change}" for change in changes), "--set", "runconfig.seed=2", "--seed=0"
    )
    assert (params["train_input"], params["eval_input"]) == ({"batch_size": 8}, {"batch_size": 4})
    assert params["optimizer"]["learning_rate"][0]["learning_rate"] == 0.001
    assert params["model"] == {"a": {"b": ["x=y", False]}}
    assert check_params(params).config.runconfig.seed == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed=1", "write section.key=value"),
        ("runconfig.seed", "write section.key=value"),
        ("runconfig.seed.low=1", "runconfig.seed is 1, which has no keys"),
        ("optimizer.learning_rate.1.steps=1", "a list of 1"),
        ("model.a=[1", "Write the value as in YAML"),
        ("model.a=!!python/name:os.system", "Write the value as in YAML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, "--set", text)


def test_a_likely_typo_in_the_users_own_section_gets_a_warning(tmp_path, caplog):
    read(tmp_path, "--set", "train_input.batchsize=8")
    assert "Did you mean batch_size?" in caplog.text


def test_the_users_own_flags_win_over_newer_ones(tmp_path):
    def extra():
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--set", dest="split")
        parser.add_argument("--seed", dest="data_seed", type=int)
        parser.add_argument("--early_stopping_patience", default="long")
        return parser

    params = read(tmp_path, "--set", "valid", "--seed", "7", extra=extra)
    checked = check_params(params, own_keys=own_keys(extra))
    run = checked.params["runconfig"]
    assert (run["split"], run["data_seed"], run["seed"], run["early_stopping_patience"]) == (
        "valid",
        7,
        1,
        "long",
    )
    assert not checked.config.runconfig.keeps_best
