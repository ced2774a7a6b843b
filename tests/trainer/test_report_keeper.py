"""The report of a run that goes on, is stopped or fails."""

import json
import signal

import pytest

from csrun.errors import UserError
from csrun.results.model_dir import ModelDir
from csrun.results.run_record import read_run
from csrun.system.interrupts import Terminated
from csrun.trainer import report_keeper
from csrun.trainer.recipe import UserCode
from tests.trainer.toy import Model, eval_data, run_toy, saved_steps, train_data

CSX = {"target_device": "CSX", "codegen": False, "num_stages": 2}


def page(folder):
    return (folder / "report.html").read_text()


def acting_in_batch(number, action):
    def model_fn(params):
        model, batches = Model(params), iter(range(1, 1000))
        model.register_forward_hook(lambda *_: action() if next(batches) == number else None)
        return model

    return UserCode(model_fn, train_data, eval_data)


def test_an_evaluation_keeps_what_training_showed(tmp_path):
    folder, events = tmp_path / "run", tmp_path / "events\udcff"
    run_toy(folder, optimizer={"grad_accum_steps": 2}, checkpoint_steps=2, summary_dir=str(events))
    trained = read_run(ModelDir(folder), "train")
    assert (trained.outcome, trained.step, trained.timeline.step) == ("finished", 6, 4)
    kinds = [span.kind for span in trained.timeline.rows["PyTorch"]]
    assert kinds == [*["wait for input", "forward", "backward"] * 2, "update"]
    figures = json.loads((folder / "performance.json").read_text())
    assert 0 < figures["checkpoint_time"] < figures["total_time"]

    run_toy(folder, mode="eval")
    assert read_run(ModelDir(folder), "train") == trained
    assert all(words in page(folder) for words in ("Training loss", "What limits training", "eval/accuracy"))
    assert "simulated CS-2" not in page(folder)


def test_checkpoints_outside_the_measured_time_are_not_counted(tmp_path):
    run_toy(tmp_path, save_initial_checkpoint=True, checkpoint_steps=6)
    assert saved_steps(tmp_path) == [0, 6]
    assert read_run(ModelDir(tmp_path), "train").performance.checkpoint_time == 0


def test_the_report_follows_a_run_that_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(report_keeper, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(report_keeper, "TIME_SHARE", 1e9)
    seen = []
    run_toy(tmp_path, acting_in_batch(4, lambda: seen.append(page(tmp_path))))
    assert all(words in seen[0] for words in ("was under way", "Step 3 ", "What limits training", "One step"))


def test_a_run_that_is_stopped_says_so(tmp_path):
    with pytest.raises(Terminated):
        run_toy(tmp_path, acting_in_batch(3, lambda: signal.raise_signal(signal.SIGTERM)))
    assert all(words in page(tmp_path) for words in ("was stopped", "Step 3 ", "What limits training"))


def test_a_pipeline_that_fails_shows_why_and_how_far_it_came(tmp_path):
    with pytest.raises(UserError, match="step 5 is nan"):
        run_toy(tmp_path, train_input={"nan_at": 35}, **CSX)
    shown = ("It failed", "The loss at step 5 is nan", "What limits training", "One step", "simulated CS-2")
    assert all(words in page(tmp_path) for words in shown)


def test_an_evaluation_that_fails_in_training_fails_both(tmp_path):
    with pytest.raises(RuntimeError):
        run_toy(tmp_path, mode="train_and_eval", eval_input={"fails_at": 5})
    for mode in ("train", "eval"):
        record = read_run(ModelDir(tmp_path), mode)
        assert (record.outcome, record.error) == ("failed", "RuntimeError: bad sample")
        assert record.performance


def test_a_run_that_makes_no_step_keeps_the_figures_of_the_one_before(tmp_path):
    run_toy(tmp_path)
    before = read_run(ModelDir(tmp_path), "train")
    with pytest.raises(UserError, match="max_steps"):
        run_toy(tmp_path)
    assert read_run(ModelDir(tmp_path), "train").timeline == before.timeline
    assert all(words in page(tmp_path) for words in ("It failed", "max_steps", "those of the run before"))


def test_a_report_that_cannot_be_written_costs_one_warning(tmp_path, capsys):
    (tmp_path / "report.html").mkdir()
    run_toy(tmp_path, mode="train_and_eval")
    assert saved_steps(tmp_path) == [6]
    assert capsys.readouterr().out.count("The report was not written") == 1
