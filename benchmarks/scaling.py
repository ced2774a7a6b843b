"""Measure weight streaming against plain PyTorch, and two systems against one. Use an idle machine."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from benchmarks.job import CSRUN_WSE, ROOT, Job
from benchmarks.models import gpt2_config
from benchmarks.results import describe_machine
from benchmarks.workloads import ADAMW, GPT2_MINI
from csrun.errors import UserError

RUN_PY = ROOT / "modelzoo/transformers/pytorch/gpt2/run.py"
MEDIUM = gpt2_config(vocab_size=50257, width=1024, depth=24, length=512, tied=True)  # 354M


class Run(NamedTuple):
    samples_per_sec: float
    anonymous_bytes: int
    plan: dict[str, Any]


def train(folder: Path, model: dict[str, Any], batch_size: int, cores: int | None = None, **run: Any) -> Run:
    params = {
        "model": model,
        "optimizer": ADAMW,
        "train_input": {"data_processor": "DummyDataProcessor", "batch_size": batch_size},
        "runconfig": {"checkpoint_steps": 0, "seed": 1, **run},
    }
    folder.mkdir(exist_ok=True)
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    launcher = ["taskset", "--cpu-list", allowed, *CSRUN_WSE, f"--mount-dirs={RUN_PY.parent}:ro"]
    with Job([*launcher, "python-pt", str(RUN_PY), "--params=params.yaml"], folder) as job:
        job.wait()
    figures = json.loads((folder / "model_dir/performance.json").read_text())
    plans = [json.loads(path.read_text()) for path in folder.glob("model_dir/cs_*/plan.json")]
    return Run(figures["samples_per_sec"], job.peak_bytes, plans[0] if plans else {})


def streaming(scratch: Path, steps: int) -> None:
    def show(name: str, run: Run) -> None:
        rate, memory = run.samples_per_sec, run.anonymous_bytes
        print(
            f"| {name} | {rate:.3f} | {rate / plain.samples_per_sec:.0%} "
            f"| {memory / 1e6:,.0f} | {memory / plain.anonymous_bytes:.1%} |",
            flush=True,
        )

    print("| Run | Samples/s | Of plain | Anonymous memory, MB | Of plain |\n|---|---|---|---|---|")
    plain = train(scratch / "plain", MEDIUM, 4, num_steps=steps, target_device="CPU")
    show("Plain PyTorch", plain)
    streamed: dict[str, Any] = {"execution_strategy": "weight_streaming", "checkpoint_steps": None}
    show("Weight streaming, with a save", train(scratch / "streamed", MEDIUM, 4, num_steps=steps, **streamed))
    show("Resumed for one step, with a save", train(scratch / "streamed", MEDIUM, 4, num_steps=1, **streamed))
    deep, streamed["checkpoint_steps"] = MEDIUM | {"num_hidden_layers": 48}, 0
    show("Twice the depth, one step", train(scratch / "deep", deep, 4, num_steps=1, **streamed))


def systems(scratch: Path, steps: int, rounds: int = 3) -> None:
    runs: dict[int, list[Run]] = {1: [], 2: []}
    for _ in range(rounds):
        for count, earlier in runs.items():
            folder = scratch / f"systems_{count}"
            earlier.append(
                train(folder, GPT2_MINI, 32, cores=count, num_csx=count, num_steps=4 * steps * count)
            )
    one, two = (statistics.median(run.samples_per_sec for run in runs[count]) for count in runs)
    forecast = next(f for f in runs[1][0].plan["forecasts"] if (f["nodes"], f["cores"]) == (1, 2))
    print(f"One system on one core: {one:.2f} samples/s. Two on two cores: {two:.2f}, {two / one:.2f} times.")
    alone, predicted = runs[1][0].plan["est_samples_per_sec"], forecast["samples_per_sec"]
    print(
        f"The one-core compile predicted {alone:.2f} ({alone / one - 1:+.0%}) and {predicted:.2f} "
        f"({predicted / two - 1:+.0%}), {predicted / alone:.2f} times."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("what", choices=["streaming", "systems"])
    parser.add_argument("--steps", type=int, default=3, help="scales the length of a run (default: 3)")
    options = parser.parse_args()
    print(f"Machine: {describe_machine()}")
    with tempfile.TemporaryDirectory(prefix="csrun-bench-") as scratch:
        try:
            (streaming if options.what == "streaming" else systems)(Path(scratch), options.steps)
        except UserError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
