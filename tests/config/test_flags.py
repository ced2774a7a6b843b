import argparse

import pytest

from csrun.config.flags import own_keys
from csrun.config.params import read_params
from csrun.config.schema import check_params
from csrun.errors import UserError


@pytest.fixture
def read(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/params.yaml").write_text("runconfig: {num_epochs: 2, model_dir: out, colour: red}")
    (tmp_path / "configs/other.yaml").write_text("small: {runconfig: {seed: 0}}")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return lambda line, extra=None: read_params(tmp_path, extra, line.split())["runconfig"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"mode": "train", "model_dir": "out", "num_epochs": 2}),
        ("-o here -m EVAL --eval-steps=3", {"model_dir": "here", "mode": "eval", "eval_steps": 3}),
        ("--num_steps 4", {"num_steps": 4, "num_epochs": None}),
        ("CSX pipeline --check_parity", {"target_device": "CSX", "check_parity": 3}),
        ("--mode train gpu", {"target_device": "GPU"}),
        ("-cpu -cs 10.0.0.1:9000", {"target_device": "CPU", "cs_ip": "10.0.0.1:9000"}),
        ("--params other.yaml --config small", {"seed": 0, "model_dir": "./model_dir"}),
        ("--load_checkpoint_states model,optimizer", {"load_checkpoint_states": ["model", "optimizer"]}),
    ],
)
def test_flags_lie_over_the_file(read, line, expected):
    run = read(line)
    assert {key: run.get(key) for key in expected} == expected


def test_flags_for_hardware_are_accepted_and_listed(read):
    run = read("CSX -m eval -p other.yaml --config small --job_labels a=b c=d -dist_addr x --multireplica")
    listed = check_params({"runconfig": run}).ignored_keys
    assert listed == ["runconfig.job_labels", "runconfig.dist_addr"]


def test_the_users_flags_win_over_the_file_and_their_defaults_do_not(read):
    def extra():
        parser = argparse.ArgumentParser()
        parser.add_argument("--colour", default="blue")
        parser.add_argument("--size", type=int, default=5)
        return [parser]

    assert read("", extra).items() >= {"colour": "red", "size": 5}.items()
    assert read("--colour green", extra)["colour"] == "green"
    assert own_keys(extra) >= {"colour", "size"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max_stpes 3", "Did you mean --max_steps"),
        ("--max_steps 0", "--max_steps: '0' is not a whole number"),
        ("--mode trian", "Did you mean train"),
        ("CXS", "'CXS' is not one of CPU, GPU, CSX"),
        ("CPU GPU", "both CPU and GPU"),
        ("--params othr.yaml", r"no such file.*Did you mean other\.yaml"),
        ("--params other.yaml --config smal", "Did you mean small"),
        ("--model_dir=", "the path is empty"),
    ],
)
def test_a_mistake_gets_one_message(read, line, message):
    with pytest.raises(UserError, match=message):
        read(line)
