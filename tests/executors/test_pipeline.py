"""Whole runs on the pipeline, and checkpoints between it and plain PyTorch."""

import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from csrun.checkpoint import load
from csrun.errors import UserError
from csrun.trainer.recipe import UserCode
from csrun.trainer.target import Target
from modelzoo.common.pytorch import cb_model
from modelzoo.common.pytorch.metrics import CBMetric, DeviceOutputs, FBetaScoreMetric
from modelzoo.common.pytorch.PyTorchBaseModel import PyTorchBaseModel
from tests.models import classifier, rows
from tests.parity import sgd, start_pipeline
from tests.trainer.toy import assert_identical, eval_data, run_toy, saved, saved_steps, scalars, train_data

CSX = {"target_device": "CSX", "codegen": False}
ADAMW = {"optimizer_type": "AdamW", "weight_decay": 0.1, "eps": 1e-3, "learning_rate": 0.01}


class Deep(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        )

    def forward(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


def test_a_checkpoint_from_four_stages_goes_on_anywhere(tmp_path):
    code, common = UserCode(Deep, train_data), {"optimizer": ADAMW, "train_input": {"shuffle": True}}
    run_toy(
        tmp_path / "four",
        code,
        **common,
        **CSX,
        num_stages=4,
        checkpoint_steps=1,
        save_initial_checkpoint=True,
    )
    torch.save(load(tmp_path / "four" / "checkpoint_5.mdl"), tmp_path / "resaved.pt")
    expected = saved(tmp_path / "four", 6)
    for name, where in {"two": {**CSX, "num_stages": 2}, "cpu": {}}.items():
        run_toy(tmp_path / name, code, **common, **where, checkpoint_path=str(tmp_path / "resaved.pt"))
        actual = saved(tmp_path / name, 6)
        torch.testing.assert_close(actual["model"], expected["model"])
        torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"])
    run_toy(tmp_path / "one", code, **common, **CSX, num_stages=1, max_steps=1, save_initial_checkpoint=True)
    assert_identical(saved(tmp_path / "one", 0), saved(tmp_path / "four", 0))


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "NAdam", "ASGD"])
def test_resume_is_bit_for_bit(tmp_path, optimizer):
    schedule = {"scheduler": "Linear", "initial_learning_rate": 0.1, "end_learning_rate": 0.01, "steps": 9}
    common = {
        "model": {"dropout": 0.2},
        "train_input": {"shuffle": True, "size": 44, "noise": 0.1, "num_workers": 2, "micro_batch_size": 4},
        "optimizer": {"optimizer_type": optimizer, "learning_rate": schedule, "max_gradient_norm": 1},
        **CSX,
        "codegen": True,
        "num_stages": 2,
        "compile_dir": str(tmp_path.parent / "compiled"),
    }
    run_toy(tmp_path / "unbroken", **common, max_steps=14)
    for last in (5, 8, 14):  # the first stop is just before the short batch
        run_toy(tmp_path / "broken", **common, max_steps=last)
    assert_identical(saved(tmp_path / "broken", 14), saved(tmp_path / "unbroken", 14))


@pytest.mark.parametrize("bfloat16", [False, True])
def test_train_and_eval_gives_the_loss_of_a_separate_eval(tmp_path, monkeypatch, bfloat16):
    monkeypatch.setattr(Target, "has_bfloat16", bfloat16)  # torch emulates it where the processor has none
    common = {
        "model": {"mixed_precision": True, "dropout": 0.1},
        **CSX,
        "num_stages": 2,
        "checkpoint_steps": 3,
    }
    run_toy(tmp_path, **common, mode="train_and_eval", eval_frequency=3)
    during = scalars(tmp_path / "eval")
    run_toy(tmp_path, **common, mode="eval_all", summary_dir=str(tmp_path / "again"))
    assert scalars(tmp_path / "again" / "eval") == during
    assert during["loss"].keys() == during["eval/accuracy"].keys() == during["mean_input"].keys() == {3, 6}


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"step 4 is nan.*checkpoint_2.mdl"):
        run_toy(tmp_path, train_input={"nan_at": 25}, **CSX, num_stages=2, checkpoint_steps=2)
    assert saved_steps(tmp_path) == [2]


class LargestLogit(CBMetric):
    def init_state(self):
        self.largest = -torch.inf

    def update_on_device(self, logits):
        return DeviceOutputs(args=[logits.max()])

    def update_on_host(self, value):
        self.largest = max(self.largest, value.item())

    def compute(self):
        return self.largest


class Release17(PyTorchBaseModel):
    def __init__(self, params, device=None):
        self.model = Deep(params).net
        self.largest, self.f1 = LargestLogit(name="largest"), FBetaScoreMetric(3, name="f1")
        super().__init__(params=params, model=self.model, device=device)

    def __call__(self, data):
        logits = self.model(data[0])
        if not self.model.training and cb_model.is_master_ordinal():
            self.largest(logits)
            self.f1(data[1], logits.argmax(-1))
        return nn.functional.cross_entropy(logits, data[1])


def test_a_model_of_release_1_7_with_its_own_metric(tmp_path):
    code, common = (
        UserCode(Release17, train_data, eval_data),
        {"mode": "train_and_eval", "eval_input": {"micro_batch_size": 2}},
    )
    run_toy(tmp_path / "csx", code, **common, **CSX, num_stages=3)
    run_toy(tmp_path / "cpu", code, **common)
    ours, theirs = (scalars(tmp_path / name / "eval") for name in ("csx", "cpu"))
    for tag in ("loss", "largest", "f1"):
        assert ours[tag] == pytest.approx(theirs[tag], abs=1e-5)


def test_the_example_in_the_docs_runs_as_written(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "own-models.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    (tmp_path / "run.py").write_text(blocks["python"])
    (tmp_path / "params.yaml").write_text(blocks["yaml"])
    outputs = []
    for launcher, *arguments in map(shlex.split, blocks["sh"].splitlines()):
        assert not list(tmp_path.rglob("*.mdl"))
        command = [Path(sys.executable).with_name(launcher), *arguments]
        outputs.append(
            subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        )
    assert "Parity holds" in outputs[0]
    assert float(re.findall(r"accuracy = ([\d.]+)", outputs[1])[-1]) > 0.9
    assert json.loads((tmp_path / "model_dir" / "train" / "performance.json").read_text())["num_stages"] == 2


def test_a_slow_loader_is_named_as_the_bottleneck(tmp_path):
    class Slow(list):
        def __iter__(self):
            return (time.sleep(0.3) or batch for batch in super().__iter__())

    run_toy(tmp_path, UserCode(Deep, lambda params: Slow(train_data(params))), **CSX, num_stages=2)
    figures = json.loads((tmp_path / "performance.json").read_text())
    assert figures["suspected_input_bottleneck"]
    assert [sorted(stage) for stage in figures["stages"]] == [
        ["busy_time", "peak_memory", "waiting_time"]
    ] * 2
    assert "Raise the loader's num_workers" in (tmp_path / "train" / "run.log").read_text()


def test_a_step_is_timed_when_it_ends_and_not_when_the_coordinator_hears_of_it(tmp_path):
    model = classifier()
    with start_pipeline(model, rows(), tmp_path, optimizer=sgd(model.parameters()), num_stages=2) as pipeline:
        results = list(pipeline.run(range(4)))
        rows_of_last = pipeline.measurements().timeline.rows.values()
    assert results[2].ended < max(row[-1].end for row in rows_of_last) <= results[3].ended
