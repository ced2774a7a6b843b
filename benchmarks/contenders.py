"""The command of each contender, and the files that csrun's commands read and write."""

import json
import sys
from pathlib import Path
from typing import Any

import yaml

from benchmarks import text
from benchmarks.data import FASHION_MNIST
from benchmarks.job import CSRUN_WSE, ROOT
from benchmarks.workloads import WORKLOADS

PEERS = ("eager", "compile", "packed")
ENDLESS = 10**9  # steps


def prepare(name: str, texts: list[text.Text], folder: Path) -> None:
    """Write what the commands read. Nothing tunes csrun: its stages and micro-batches are the defaults."""
    workload = WORKLOADS[name]
    params = {
        "model": {"workload": name},
        "train_input": {"batch_size": workload.batch_size},
        "optimizer": dict(workload.optimizer),
        "runconfig": {
            "max_steps": workload.command_steps or ENDLESS,
            "log_steps": workload.log_steps,
            "checkpoint_steps": 0,
            "seed": 1,
        },
    }
    site = {"python_paths": [str(ROOT)]}
    if workload.source == "fashion-mnist":
        site["mount_dirs"] = [f"{FASHION_MNIST}:ro"]
    folder.mkdir(parents=True, exist_ok=True)
    text.save(texts, folder)
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    (folder / "site.yaml").write_text(yaml.safe_dump(site))


def command(name: str, contender: str) -> list[str]:
    """A run.py keeps its results and its compile cache in the subfolder that is named after the contender."""
    run_py = ["-m", "benchmarks.run"]
    flags = ["--params=params.yaml", f"--model_dir={contender}"]
    if WORKLOADS[name].own_loop:
        return ["env", "XDG_CACHE_HOME=cache", sys.executable, "-m", "benchmarks.own_loop", name, contender]
    if contender == "csrun":
        return [*CSRUN_WSE, "--admin-defaults=site.yaml", "python-pt", *run_py, *flags]
    if WORKLOADS[name].against_cpu_run:
        return [sys.executable, *run_py, "CPU", *flags]
    return [sys.executable, "-m", "benchmarks.peer", name, contender]


def csrun_performance(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "csrun/performance.json").read_text())
