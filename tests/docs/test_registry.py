"""Follows docs/registry.md, with the code that is on the page."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from modelzoo.common.pytorch.run_utils import main, run
from modelzoo.fc_mnist.pytorch.data import get_train_dataloader
from modelzoo.fc_mnist.pytorch.model import MNISTModel
from tests.end_to_end.model_folder import ROOT, losses_in

PAGE = (ROOT / "docs/registry.md").read_text()


def block(after):
    return re.search(r"```\w+\n(.*?)```", PAGE[PAGE.index(after) :], re.DOTALL)[1]


@pytest.fixture
def lines(tmp_path, monkeypatch):
    (tmp_path / "lines/configs").mkdir(parents=True)
    for name in re.findall(r"^`(lines/\S+)`", PAGE, re.MULTILINE):
        (tmp_path / name).write_text(block(f"\n`{name}`"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "lines"


def run_here(registry, lines, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run.py", "CPU", "--params=lines/configs/params.yaml"])
    registry.register_paths("model_path", lines)
    processor = registry.get_datasetprocessor_class("LineProcessor")
    run(registry.get_model_class("line"), lambda params: processor(params["train_input"]).create_dataloader())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_folder_of_ones_own_is_listed_and_trains_in_a_job(lines):
    edit(lines / "configs/params.yaml", "seed: 1", "seed: 1, codegen: false")  # building takes long
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    listing, training = (
        subprocess.check_output(shlex.split(command), env=environment, text=True)
        for command in block("List it and train it").splitlines()
    )
    assert f"['LineProcessor']\n\tdataset: []\n\tRun Path: {lines}\n" in listing
    losses = losses_in(training)
    assert "Device=CSX" in training
    assert losses[-1] < losses[0] / 10


def test_the_constraint_stops_the_run_as_shown(registry, lines, monkeypatch, capsys):
    edit(lines / "configs/params.yaml", "width: 32", "width: 20")
    with pytest.raises(SystemExit):
        run_here(registry, lines, monkeypatch)
    assert capsys.readouterr().err == block("With `width: 20`")


def test_the_dataclasses_take_the_place_of_the_config_class(registry, lines, monkeypatch, capsys):
    (lines / "older.py").write_text(block("### Dataclasses"))
    edit(lines / "configs/params.yaml", "batch_size: 32", "batch_size: 32, examples: 64")
    run_here(registry, lines, monkeypatch)
    assert len(losses_in(capsys.readouterr().out)) == 10
    edit(lines / "configs/params.yaml", "width: 32", "width: 20")
    with pytest.raises(SystemExit):
        run_here(registry, lines, monkeypatch)
    assert re.search("params.yaml: model.width is 20: .*width % 8 == 0", capsys.readouterr().err)


def test_a_zoo_model_trains_with_an_added_key_and_a_loss_that_takes_it(registry, tmp_path, capsys):
    from torch.nn import CrossEntropyLoss

    (tmp_path / "smoothed.py").write_text(block("To add keys or constraints"))
    registry.register_paths("model_path", tmp_path)
    registry.register_loss("Smooth")(CrossEntropyLoss)

    def first_loss(name, **model):
        params = {
            "model": {"hidden_sizes": [8], **model},
            "train_input": {"batch_size": 4, "use_fake_data": True},
            "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.1},
            "runconfig": {"max_steps": 1, "seed": 1, "target_device": "CPU", "model_dir": tmp_path / name},
        }
        main(params, MNISTModel, get_train_dataloader)
        return losses_in(capsys.readouterr().out)[0]

    assert (
        first_loss("a") == first_loss("b", loss="Smooth", label_smoothing=0) != first_loss("c", loss="Smooth")
    )
    with pytest.raises(SystemExit):
        first_loss("d", label_smoothing=0.7)
    assert "model.label_smoothing is 0.7, but it should be less than 0.5" in capsys.readouterr().err
