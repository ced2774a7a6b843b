"""Trains each architecture on CSX and in a plain loop, and prints a verdict. `make architectures` runs it."""

import argparse
import copy
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

import csrun
from csrun.data.batch_source import MODEL_SEED, seed_generators
from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from tests.architectures.models import ARCHITECTURES, ROWS, build, make_batch

STEPS, LEARNING_RATE = 3, 0.01


def judge(name, folder):
    """Return "split", "whole" or "eager", and the reason. Raise if the result is not plain PyTorch's."""
    data = [make_batch(name, seed) for seed in range(STEPS)]
    reference, model = build(name), build(name)
    initial = copy.deepcopy(reference.state_dict())
    optimizer = torch.optim.SGD(reference.parameters(), LEARNING_RATE)
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        seed_generators(1, step, 0, MODEL_SEED)
        reference(copy.deepcopy(batch)).backward()
        optimizer.step()

    run = {"target_device": "CSX", "max_steps": STEPS, "num_stages": 2, "codegen": False, "seed": 1}
    params = {
        "train_input": {"micro_batch_size": ROWS // 2},
        "optimizer": {"optimizer_type": "SGD", "learning_rate": LEARNING_RATE},
        "runconfig": run | {"model_dir": str(folder), "checkpoint_steps": 0, "logging": "ERROR"},
    }
    Trainer.from_params(params, UserCode(lambda _: model, lambda _: data)).run()

    assert_same_weights(model, reference, initial)
    performance = json.loads((folder / "performance.json").read_text())
    if performance.get("eager_steps"):
        return "eager", performance["eager_reason"]
    plan = json.loads((folder / "train/last_run.json").read_text())["compiled"]["plan"]
    return ("whole", plan["split_obstacle"]) if plan["split_obstacle"] else ("split", "")


def judge_own_loop(name, folder):
    """The same for `csrun.compile`, in a loop that reads the logits after the optimizer's step."""
    data = [make_batch(name, seed) for seed in range(STEPS)]
    reference, model = build(name).model, csrun.compile(build(name).model)
    initial, logits = copy.deepcopy(reference.state_dict()), []
    with patch.dict(os.environ, XDG_CACHE_HOME=str(folder)), redirect_stderr(io.StringIO()) as said:
        for each in (reference, model):
            optimizer = torch.optim.SGD(each.parameters(), LEARNING_RATE)
            seed_generators(1)
            for batch in data:
                optimizer.zero_grad()
                (output := each(**copy.deepcopy(batch))).loss.backward()
                optimizer.step()
            logits.append(output.logits.detach())
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4)
    assert_same_weights(model, reference, initial)
    _, declined, reason = said.getvalue().partition("csrun: plain PyTorch")
    return ("eager", reason) if declined else ("compiled", "")


def assert_same_weights(model, reference, initial):
    for key, expected in reference.state_dict().items():
        change = (expected.double() - initial[key].double()).nan_to_num()
        error = (model.state_dict()[key].double() - expected.double()).nan_to_num(
            0 if expected.isinf().any() else 1
        )
        rounding = 1e-6 * (1 + expected.double().nan_to_num(0, 0, 0).norm())
        assert error.norm() <= 1e-3 * change.norm() + rounding, f"{key} is off by {error.norm():.1e}"


def verdict(judge, name):
    transformers.logging.set_verbosity(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        try:
            return judge(name, Path(folder))
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), help="model types; by default all")
    parser.add_argument("--own-loop", action="store_true", help="use csrun.compile in place of the Trainer")
    options = parser.parse_args()
    names, totals = options.names, Counter()
    judge_one = partial(verdict, judge_own_loop if options.own_loop else judge)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name, (result, reason) in zip(names, pool.map(judge_one, names), strict=True):
            totals[result] += 1
            print(f"{name:30} {result:8} {' '.join(reason.split())[:400]}", flush=True)
    print(f"Of {len(names)}: " + ", ".join(f"{count} {result}" for result, count in totals.most_common()))
    return totals["FAILED"]


if __name__ == "__main__":
    sys.exit(main())
