"""`run` with the user's own optimizer, scheduler and callbacks, the best checkpoint, and predictions."""

import json
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from csrun.checkpoint import load
from csrun.errors import UserError
from modelzoo.common.pytorch.callbacks import Callback
from tests.trainer import toy
from tests.trainer.test_exact_results import CSX, everywhere

EVALUATING = {"mode": "train_and_eval", "eval_frequency": 2}


class Normalised(torch.optim.Optimizer):
    """It needs the norm of all gradients, keeps a gradient without copying it, and counts in a plain int."""

    def __init__(self, weights, rate):
        super().__init__(weights, {"lr": rate, "count": 0})

    @torch.no_grad()
    def step(self):
        norm = torch.nn.utils.get_total_norm([w.grad for group in self.param_groups for w in group["params"]])
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                earlier, self.state[weight]["earlier"] = self.state[weight].get("earlier", 0), weight.grad
                weight -= group["lr"] * (weight.grad + 0.5 * earlier) / norm / group["count"] ** 0.5


def two_optimizers(model, params):
    rest = [*model.norm.parameters(), *model.head.parameters()]
    return [Normalised(model.hidden.parameters(), 0.3), torch.optim.SGD(rest, 0.1, momentum=0.5)]


def stepwise(optimizer, params):
    return lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)


def on_plateau(optimizer, params):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)


CODES = {
    "an optimizer": {"optimizer_fn": lambda model, _: Normalised(model.parameters(), 0.3)},
    "two and a scheduler": {"optimizer_fn": two_optimizers, "scheduler_fn": stepwise},
    "torch's optimizer": {"optimizer_fn": lambda model, _: torch.optim.SGD(model.parameters(), 0.2, 0.5)},
    "a chain of schedulers": {
        "scheduler_fn": lambda optimizer, _: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1])], [6]
        )
    },
    "a plateau": {"scheduler_fn": on_plateau},
}


def plain_loop(steps, optimizer_fn=None, scheduler_fn=None):
    torch.manual_seed(1)
    model = toy.Model(toy.PARAMS)
    built = optimizer_fn(model, None) if optimizer_fn else torch.optim.SGD(model.parameters(), 0.1, 0.9)
    optimizers = built if isinstance(built, list) else [built]
    schedulers = [scheduler_fn(each, None) for each in optimizers] if scheduler_fn else []
    for step, batch in zip(range(1, steps + 1), [*toy.train_data(toy.PARAMS)] * 3, strict=False):
        model.zero_grad()
        model(batch).backward()
        for each in optimizers:
            each.step()
        for each in schedulers:
            if scheduler_fn is not on_plateau:
                each.step()
            elif step % 2 == 0:
                each.step(1.0)  # no loss here improves by the threshold
    return model.state_dict()


@everywhere
@pytest.mark.parametrize("name", CODES)
def test_own_code_gives_a_plain_loops_weights_and_resumes_exactly(tmp_path, name, device):
    code = replace(toy.CODE, **CODES[name])
    settings = {**EVALUATING, **device, "compile_dir": str(tmp_path)}
    toy.run_toy(tmp_path / "unbroken", code, max_steps=8, **settings)
    for steps in (4, 8):
        toy.run_toy(tmp_path / "resumed", code, max_steps=steps, **settings)
    unbroken, resumed = (toy.saved(tmp_path / run, 8)["model"] for run in ("unbroken", "resumed"))
    torch.testing.assert_close(unbroken, plain_loop(8, **CODES[name]), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert not json.loads((tmp_path / "unbroken/train/performance.json").read_text()).get("eager_steps")


class Recorder(Callback):
    def __init__(self):
        self.weights, self.evaluations, self.results, self.count = {}, {}, None, 0

    def on_step_end(self, run, metrics):
        assert metrics.keys() == {"loss", "mean_input"} and run.model.training
        self.weights[run.step] = {name: value.clone() for name, value in run.model.state_dict().items()}
        self.count += 1
        run.model.eval()
        if run.step == 5:
            run.stop()

    def on_evaluation_end(self, run, metrics):
        self.evaluations[run.step] = metrics

    def on_run_end(self, run, results):
        self.results = results

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@everywhere
def test_callbacks_see_the_true_weights_and_can_stop_the_run(tmp_path, device):
    toy.run_toy(tmp_path, replace(toy.CODE, callbacks=[seen := Recorder()]), **EVALUATING, **device)
    for step in (1, 5):
        torch.testing.assert_close(seen.weights[step], plain_loop(step))
    assert list(seen.evaluations) == [2, 4, 5] and "eval/accuracy" in seen.evaluations[4]
    assert seen.results["stopped_early"] and seen.results["eval"] == seen.evaluations[5]
    assert seen.results["checkpoint"] == tmp_path / "checkpoint_5.mdl"
    history = json.loads((tmp_path / "eval/results.json").read_text())["history"]
    assert {entry["step"]: entry["metrics"] for entry in history} == seen.evaluations

    toy.run_toy(tmp_path, replace(toy.CODE, callbacks=[again := Recorder()]), **device)
    assert (list(again.weights), again.count, again.results["stopped_early"]) == ([6], 6, False)


def test_a_learning_rate_that_a_callback_sets_stays_after_a_resume(tmp_path):
    def freeze(run, metrics):
        for group in run.optimizer.param_groups if run.step == 2 else ():
            group["lr"] = 0.0

    for steps in (3, 6):
        toy.run_toy(
            tmp_path,
            replace(toy.CODE, callbacks=[SimpleNamespace(on_step_end=freeze)]),
            max_steps=steps,
            **CSX,
        )
    torch.testing.assert_close(toy.saved(tmp_path, 6)["model"], plain_loop(2))


def changes_everything(run, metrics):
    if run.step == 1:
        run.optimizer.param_groups[0]["momentum"] = 0.2
        run.model.norm.requires_grad_(False)
    run.model.head.weight.data.add_(torch.randn(3, 8) / 50)


def test_what_callbacks_change_is_the_same_on_csx_and_after_a_resume(tmp_path):
    code = replace(toy.CODE, callbacks=[SimpleNamespace(on_step_end=changes_everything)])
    toy.run_toy(tmp_path / "cpu", code)
    for steps in (3, 6):
        toy.run_toy(tmp_path / "csx", code, max_steps=steps, **CSX)
    torch.testing.assert_close(*(toy.saved(tmp_path / run, 6)["model"] for run in ("csx", "cpu")))


def test_the_weights_that_a_stopping_callback_leaves_are_saved(tmp_path):
    def stop(run, metrics):
        run.model.head.weight.data.zero_()
        run.stop()

    results = {}
    callback = SimpleNamespace(on_evaluation_end=stop, on_run_end=lambda run, given: results.update(given))
    toy.run_toy(
        tmp_path,
        replace(toy.CODE, callbacks=[callback]),
        checkpoint_steps=2,
        best_metric="loss",
        **EVALUATING,
    )
    assert not load(results["checkpoint"])["model"]["head.weight"].any()
    assert load(results["best"]["checkpoint"])["model"]["head.weight"].any()


def test_a_callback_that_failed_in_the_last_evaluation_is_called_again(tmp_path):
    seen = []
    failing = SimpleNamespace(on_evaluation_end=lambda run, _: 1 / (6 - run.step))
    with pytest.raises(ZeroDivisionError):
        toy.run_toy(tmp_path, replace(toy.CODE, callbacks=[failing]), **EVALUATING)
    working = SimpleNamespace(on_evaluation_end=lambda run, _: seen.append(run.step))
    toy.run_toy(tmp_path, replace(toy.CODE, callbacks=[working]), **EVALUATING)
    assert seen == [6]


def test_a_forward_that_takes_the_whole_batch_still_gets_it(tmp_path):
    class Whole(toy.Model):
        main_input_name = "data"

        def forward(module, data, verbose=False):
            return super().forward(data["data"])

    toy.run_toy(
        tmp_path,
        replace(toy.CODE, model_fn=Whole, train_data_fn=lambda p: [{"data": b} for b in toy.train_data(p)]),
    )
    torch.testing.assert_close(toy.saved(tmp_path, 6)["model"], plain_loop(6))


def scripted(values):
    """An evaluation metric that takes these values at steps 2, 4, 6 and so on."""

    class Scripted(toy.Model):
        def __init__(self, params):
            super().__init__(params)
            self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

        def forward(self, batch):
            self.steps += self.training
            return {"loss": super().forward(batch), "steps": self.steps}

    def metrics(batch, output):
        return {"score": torch.tensor(values).gather(0, output["steps"][None] // 2 - 1)}

    return replace(toy.CODE, model_fn=Scripted, metrics_fn=metrics)


BEST = EVALUATING | {"best_metric": "score", "best_metric_mode": "max", "early_stopping_patience": 2}


@everywhere
@pytest.mark.parametrize("stops", [[20], [4, 8, 20, 20]])
def test_the_best_checkpoint_and_early_stopping_hold_across_resumes(tmp_path, device, stops):
    code = scripted([1.0, 0.5, 3.0, 3.05, 2.0, 9.0, 9.0])
    for steps in stops:
        toy.run_toy(
            tmp_path, code, max_steps=steps, early_stopping_min_delta=0.1, max_checkpoints=1, **BEST, **device
        )
    assert toy.saved_steps(tmp_path)[-1] == 10
    best = load(tmp_path / "checkpoint_best.mdl")
    assert best["global_step"] == 8
    torch.testing.assert_close(best["model"]["head.weight"], plain_loop(8)["head.weight"])
    assert "score has not improved in 2 evaluation(s)" in (tmp_path / "train/run.log").read_text()
    assert "best score 3.050 at step 8" in (tmp_path / "report.html").read_text()
    toy.run_toy(tmp_path, code, mode="eval")
    assert json.loads((tmp_path / "eval/results.json").read_text())["step"] == 8


class Hoarder(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["past"] = deque()


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ({"optimizer_fn": lambda m, _: None}, {}, "must return a torch optimizer"),
        ({"optimizer_fn": lambda m, _: torch.optim.LBFGS(m.parameters())}, {}, "needs a closure"),
        ({"optimizer_fn": lambda m, _: Hoarder(m.parameters())}, {}, "past' is a deque"),
        ({"scheduler_fn": on_plateau}, {}, "Use --mode train_and_eval"),
        ({"scheduler_fn": on_plateau}, EVALUATING | {"best_metric": "accuracy"}, "does not suit"),
        ({"scheduler_fn": stepwise}, CSX | {"execution_strategy": "weight_streaming"}, "its own scheduler"),
        ({"optimizer_fn": lambda m, _: torch.optim.SGD([torch.ones(1)])}, {}, "not among the model's"),
        (
            {"optimizer_fn": two_optimizers},
            {"optimizer": {"grad_acum_steps": 2}},
            "Did you mean grad_accum_steps",
        ),
        ({"callbacks": [Recorder]}, {}, "Pass an instance"),
        ({"callbacks": [print]}, {}, "should be an object with"),
        ({"callbacks": [SimpleNamespace(on_eval_end=print)]}, {}, "Did you mean on_evaluation_end"),
        ({}, {"early_stopping_patience": 1}, "Use --mode train_and_eval"),
        ({}, EVALUATING | {"best_metric": "bleu"}, "set best_metric_mode"),
        ({}, EVALUATING | {"best_metric": "val_accuracy"}, "Did you mean eval/accuracy"),
    ],
)
def test_mistakes_are_named(tmp_path, code, settings, message):
    with pytest.raises(UserError, match=message):
        toy.run_toy(tmp_path, replace(toy.CODE, **code), **settings)


def test_another_optimizers_state_is_refused(tmp_path):
    toy.run_toy(tmp_path)
    with pytest.raises(UserError, match="it is that of SGD, not of Normalised"):
        toy.run_toy(tmp_path, replace(toy.CODE, **CODES["an optimizer"]), max_steps=8)


class Tagger(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.net = nn.Linear(4, 3)

    def forward(self, points, labels=None):
        logits = self.net(points)
        return {"logits": logits} | (
            {} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}
        )


def test_predictions_are_in_the_datas_order_with_its_ids_and_text(tmp_path):
    points = torch.randn(11, 4)
    rows = [{"id": n, "text": f"é\n{n}", "points": points[n]} for n in range(11)]
    labelled = DataLoader([row | {"labels": 1} for row in rows], 4)
    unlabelled = DataLoader(rows, 4, shuffle=True, drop_last=True, num_workers=2)
    code = replace(
        toy.CODE, model_fn=Tagger, train_data_fn=lambda _: labelled, predict_data_fn=lambda _: unlabelled
    )
    for mode in ("train", "predict"):
        toy.run_toy(tmp_path, code, mode=mode, **CSX)
    lines = list(map(json.loads, (tmp_path / "predict/predictions.jsonl").read_bytes().splitlines()))
    expected = nn.functional.linear(points, *toy.saved(tmp_path, 6)["model"].values())
    torch.testing.assert_close(torch.tensor([line.pop("logits") for line in lines]), expected)
    assert lines == [{"id": row["id"], "text": row["text"]} for row in rows]
    assert json.loads((tmp_path / "predict/results.json").read_text())["samples"] == 11


def test_a_model_that_returns_only_its_loss_needs_a_method_to_predict(tmp_path):
    toy.run_toy(tmp_path)
    with pytest.raises(UserError, match=r"predict_batch\(batch\)"):
        toy.run_toy(tmp_path, mode="predict")
    assert not (tmp_path / "predict/predictions.jsonl").exists()
