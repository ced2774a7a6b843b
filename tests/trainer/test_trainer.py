import dataclasses
import json
import re
import signal
import threading

import pytest
import torch

from csrun.errors import UserError
from csrun.system.interrupts import Terminated
from tests.trainer import toy
from tests.trainer.toy import assert_identical, run_toy, saved, saved_steps, scalars

RANDOM_RUN = {
    "model": {"dropout": 0.3},
    "train_input": {"shuffle": True, "noise": 0.1},
    "optimizer": {
        "optimizer_type": "AdamW",
        "weight_decay": 0.1,
        "grad_accum_steps": 2,
        "learning_rate": {"scheduler": "Exponential", "learning_rate": 0.1, "decay_rate": 0.5, "steps": 3},
    },
}


def logged_steps(output, kind="Train"):
    line = rf"INFO:   \| {kind} Device=CPU, Step=(\d+), Loss=\d\.\d{{5}}, Rate=\S+ samples/sec, GlobalRate="
    return [int(step) for step in re.findall(line, output)]


def with_hook(hook):
    def build(params):
        model = toy.Model(params)
        model.register_forward_pre_hook(lambda module, _: hook(module))
        return model

    return dataclasses.replace(toy.CODE, model_fn=build)


def test_intervals_count_global_steps_and_include_the_last(tmp_path, capsys):
    run_toy(tmp_path, max_steps=5, log_steps=3, checkpoint_steps=4, save_initial_checkpoint=True)
    run_toy(tmp_path, max_steps=10, log_steps=3, checkpoint_steps=4, save_initial_checkpoint=True)
    output = capsys.readouterr().out
    assert logged_steps(output) == [3, 5, 6, 9, 10]
    assert saved_steps(tmp_path) == [0, 4, 5, 8, 10]
    assert list(scalars(tmp_path / "train")["loss"]) == [3, 5, 6, 9, 10]
    assert (tmp_path / "train" / "run.log").read_text() == output


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, [6]), ({"checkpoint_steps": 0}, []), ({"checkpoint_steps": 1, "max_checkpoints": 2}, [5, 6])],
)
def test_which_checkpoints_remain(tmp_path, capsys, settings, steps):
    run_toy(tmp_path, log_steps=0, **settings)
    assert saved_steps(tmp_path) == steps
    assert logged_steps(capsys.readouterr().out) == [6]


def test_events_hold_rates_norms_and_the_models_summaries(tmp_path):
    run_toy(tmp_path, **RANDOM_RUN | {"optimizer": RANDOM_RUN["optimizer"] | {"log_summaries": True}})
    events = scalars(tmp_path / "train")
    assert events["lr/0"][1] == pytest.approx(0.1)
    assert events["lr/1"][4] == pytest.approx(0.05)
    weights = torch.cat([weight.flatten() for weight in saved(tmp_path, 6)["model"].values()])
    assert events["model_wise_params_norm"][6] == pytest.approx(weights.norm().item(), rel=1e-5)
    assert {"mean_input", "model_wise_grad_norm", "local_samples_per_sec", "avg_steps_per_sec"} < set(events)


def test_performance_counts_what_ran(tmp_path):
    run_toy(tmp_path, mode="train_and_eval", train_input={"size": 20})
    record = json.loads((tmp_path / "performance.json").read_text())
    assert (record["mode"], record["total_steps"], record["total_samples"]) == ("train", 6, 40)
    assert record["samples_per_sec"] == pytest.approx(40 / record["total_time"])
    assert 0 < record["input_wait_time"] < record["total_time"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, workers):
    settings = RANDOM_RUN | {"train_input": RANDOM_RUN["train_input"] | {"num_workers": workers}}
    run_toy(tmp_path / "broken", max_steps=4, seed=None, **settings)
    run_toy(tmp_path / "broken", max_steps=9, seed=None, **settings)
    resumed = saved(tmp_path / "broken", 9)
    run_toy(tmp_path / "whole", max_steps=9, seed=resumed["csrun"]["seed"], **RANDOM_RUN)
    assert_identical(resumed, saved(tmp_path / "whole", 9))
    assert scalars(tmp_path / "broken/train")["loss"] == scalars(tmp_path / "whole/train")["loss"]


def test_evaluation_counts_a_short_last_batch_and_stops_with_the_data(tmp_path, capsys):
    run_toy(tmp_path, model={"dropout": 0.5})
    run_toy(tmp_path, model={"dropout": 0.5}, mode="eval", eval_steps=1000)
    model = toy.Model(toy.PARAMS)
    model.load_state_dict(saved(tmp_path, 6)["model"])
    losses = [model(batch).item() for batch in toy.eval_data(toy.PARAMS)]
    output, events = capsys.readouterr().out, scalars(tmp_path / "eval")
    mean = (4 * losses[0] + 4 * losses[1] + 2 * losses[2]) / 10  # the last batch is short
    assert f"Avg Eval Loss: {mean}" in output
    assert f"Metric: eval/accuracy = {model.accuracy.compute()}" in output
    assert "the data ends after 3 batches" in output
    assert "Processed 10 sample(s)" in output
    assert events["loss"] == {6: pytest.approx(mean)}
    assert events["eval/accuracy"] == {6: pytest.approx(model.accuracy.compute())}


def test_evaluating_on_the_way_changes_nothing_and_equals_eval_all(tmp_path):
    settings = {**RANDOM_RUN, "max_steps": 7, "checkpoint_steps": 3}
    run_toy(tmp_path / "both", mode="train_and_eval", eval_frequency=3, **settings)
    run_toy(tmp_path / "apart", **settings)
    run_toy(tmp_path / "apart", mode="eval_all", **settings)
    assert_identical(saved(tmp_path / "both", 7), saved(tmp_path / "apart", 7))
    both, apart = scalars(tmp_path / "both/eval"), scalars(tmp_path / "apart/eval")
    assert list(both["loss"]) == [3, 6, 7]
    assert both == apart


def test_a_failed_evaluation_keeps_the_training_before_it(tmp_path):
    with pytest.raises(RuntimeError, match="bad sample"):
        run_toy(tmp_path, mode="train_and_eval", eval_input={"fails_at": 0})
    assert saved_steps(tmp_path) == [5]


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"loss at step 4 is nan.*checkpoint_3\.mdl"):
        run_toy(tmp_path, train_input={"nan_at": 25}, checkpoint_steps=1, max_checkpoints=1)
    assert saved_steps(tmp_path) == [3]
    assert "loss at step 4 is nan" in (tmp_path / "train" / "run.log").read_text()


def test_unchecked_losses_go_on_but_are_never_saved(tmp_path, capsys):
    run_toy(tmp_path, train_input={"nan_at": 25}, checkpoint_steps=2, check_loss_values=False)
    assert saved_steps(tmp_path) == [2]
    assert "Step=6, Loss=nan" in capsys.readouterr().out


def test_weights_ruined_by_a_step_with_a_finite_loss_are_not_saved(tmp_path):
    def ruin_gradient(model):
        model.head.bias.register_hook(lambda gradient: gradient * torch.inf)

    code = with_hook(ruin_gradient)
    with pytest.raises(UserError, match=r"head\.bias is not finite"):
        run_toy(tmp_path, code, max_steps=1)
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(("while_training", "step"), [(True, 1), (False, 3)])
def test_sigterm_saves_a_checkpoint_that_resumes_exactly(tmp_path, while_training, step):
    code = with_hook(lambda m: signal.raise_signal(signal.SIGTERM) if m.training == while_training else None)
    with pytest.raises(Terminated):
        run_toy(tmp_path / "broken", code, mode="train_and_eval", eval_frequency=3, **RANDOM_RUN)
    assert saved_steps(tmp_path / "broken") == [step]
    run_toy(tmp_path / "broken", **RANDOM_RUN)
    run_toy(tmp_path / "whole", **RANDOM_RUN)
    assert_identical(saved(tmp_path / "broken", 6), saved(tmp_path / "whole", 6))


def test_no_thread_is_started_even_on_a_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    before, during = set(threading.enumerate()), set()
    run_toy(tmp_path, with_hook(lambda _: during.update(threading.enumerate())), mode="train_and_eval")
    assert during <= before
    output = capsys.readouterr().out
    assert "━" in output
    assert re.search(r"Trained to.*step 6", output)
