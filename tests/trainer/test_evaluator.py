"""Evaluations on the pipeline keep their workers, unless that could change the result."""

import json
import os
import signal

import psutil
import pytest
import torch

from csrun.model_api.host_calls import call_on_host
from csrun.trainer.recipe import UserCode
from tests.runtime.test_coordinator import workers
from tests.trainer import toy

CSX = {"target_device": "CSX", "codegen": False, "num_stages": 2}
THRICE = {"mode": "train_and_eval", "eval_frequency": 2, "checkpoint_steps": 2}
SCALE = {"value": 1.0}


def evaluate_everywhere(folder, after_step=lambda model: None, modes=("train_and_eval",), **changes):
    """Return the job's processes in each evaluation batch. The results must be those of plain PyTorch."""
    seen = []

    class Watched(toy.Model):
        def __init__(self, params):
            super().__init__(params)
            self.factor, self.shift, SCALE["value"] = 1.0, torch.zeros(()), 1.0

        def forward(self, batch):
            loss = super().forward(batch)
            if self.training:
                call_on_host(after_step, self)
                return loss
            call_on_host(note_processes)
            return loss * (self.factor if len(batch[0]) < 4 else SCALE["value"]) + self.shift

    def note_processes():
        children = psutil.Process().children()
        seen.append(frozenset(child.pid for child in children if child.name().startswith(("stage", "input"))))

    code = UserCode(Watched, toy.train_data, toy.eval_data)
    for name, where in {"cpu": {}, "csx": CSX}.items():
        for mode in modes:
            seen.clear()
            toy.run_toy(folder / name, code, **{**THRICE, "mode": mode}, **where, **changes)
    ours, theirs = (toy.scalars(folder / name / "eval") for name in ("csx", "cpu"))
    assert ours.keys() == theirs.keys() and ours["loss"].keys() == {2, 4, 6}
    for tag in ("loss", "eval/accuracy", "mean_input"):
        assert ours[tag] == pytest.approx(theirs[tag], abs=1e-5)
    assert not workers()
    return seen


@pytest.mark.parametrize(
    ("changes", "batches"),
    [
        ({}, 3),
        ({"eval_input": {"num_workers": 2, "persistent_workers": True}}, 3),
        ({"eval_input": {"num_workers": 2, "persistent_workers": True}, "eval_steps": 1}, 1),
        ({"modes": ("train", "eval_all")}, 3),
    ],
)
def test_every_evaluation_runs_on_the_same_workers(tmp_path, changes, batches):
    seen = evaluate_everywhere(tmp_path, **changes)
    assert len(seen) == 3 * batches and len(set(seen)) == 1
    figures = json.loads((tmp_path / "csx" / "eval" / "performance.json").read_text())
    assert (figures["total_steps"], figures["num_shapes_compiled"]) == (batches, 0)
    assert all(stage["busy_time"] > 0 for stage in figures["stages"])


CHANGES = {
    "a number that only the short batch reads": lambda m: setattr(m, "factor", m.factor + 1),
    "a global": lambda m: SCALE.update(value=SCALE["value"] + 1),
    "a constant, in place": lambda m: m.shift.add_(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_a_step_closure_changed_is_compiled_again(tmp_path, name):
    assert len(set(evaluate_everywhere(tmp_path, CHANGES[name]))) == 3


def test_workers_that_died_between_evaluations_are_replaced(tmp_path):
    training = set()

    def kill_the_evaluations_stages(model):
        stages = {child for child in psutil.Process().children() if child.name().startswith("stage")}
        training.update(() if training else stages)
        for stage in stages - training:
            os.kill(stage.pid, signal.SIGKILL)
            os.waitid(os.P_PID, stage.pid, os.WEXITED | os.WNOWAIT)

    assert len(set(evaluate_everywhere(tmp_path, kill_the_evaluations_stages))) == 3
