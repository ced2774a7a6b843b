"""Trains each architecture on CSX and in a plain loop, and prints a verdict. `make architectures` runs it."""

import argparse
import copy
import json
import logging
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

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

    for key, expected in reference.state_dict().items():
        change = (expected.double() - initial[key].double()).nan_to_num()
        error = (model.state_dict()[key].double() - expected.double()).nan_to_num(
            0 if expected.isinf().any() else 1
        )
        rounding = 1e-6 * (1 + expected.double().nan_to_num(0, 0, 0).norm())
        assert error.norm() <= 1e-3 * change.norm() + rounding, f"{key} is off by {error.norm():.1e}"
    performance = json.loads((folder / "performance.json").read_text())
    if performance.get("eager_steps"):
        return "eager", performance["eager_reason"]
    plan = json.loads((folder / "train/last_run.json").read_text())["compiled"]["plan"]
    return ("whole", plan["split_obstacle"]) if plan["split_obstacle"] else ("split", "")


def verdict(name):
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
    names, totals = parser.parse_args().names, Counter()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name, (result, reason) in zip(names, pool.map(verdict, names), strict=True):
            totals[result] += 1
            print(f"{name:30} {result:7} {' '.join(reason.split())[:400]}", flush=True)
    print(f"Of {len(names)}: " + ", ".join(f"{count} {result}" for result, count in totals.most_common()))
    return totals["FAILED"]


if __name__ == "__main__":
    sys.exit(main())
