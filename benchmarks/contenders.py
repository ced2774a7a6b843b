"""The ways to train a workload. Each is measured in processes of its own."""

import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.processes import CORES, CSRUN_WSE, run_together
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Trial:
    workload: str
    data_dir: Path
    folder: Path  # the contender's own, kept from round to round
    seconds: float


@dataclass(frozen=True)
class Result:
    samples_per_sec: float
    peak_bytes: int
    plan: str


@dataclass(frozen=True)
class Csrun:
    num_stages: int | str
    codegen: bool = True

    def measure(self, trial: Trial, earlier: Result | None) -> Result:
        """A run is given in steps, so its length follows from the rate of an earlier one."""
        workload = WORKLOADS[trial.workload]
        earlier = earlier or self._train(trial, workload.trial_steps)
        return self._train(
            trial, max(4, round(trial.seconds * earlier.samples_per_sec / workload.batch_size))
        )

    def _train(self, trial: Trial, steps: int) -> Result:
        workload = WORKLOADS[trial.workload]
        data = {"data_dir": str(trial.data_dir), "batch_size": workload.batch_size}
        run = {"max_steps": steps, "log_steps": 1000, "checkpoint_steps": 0, "seed": 1}
        params = workload.params | {
            "train_input": workload.params["train_input"] | data,
            "runconfig": run | {"num_stages": self.num_stages, "codegen": self.codegen},
        }
        mounts = [f"{folder}:ro" for folder in (trial.data_dir, workload.run_script.parent)]
        (trial.folder / "params.yaml").write_text(yaml.safe_dump(params))
        (trial.folder / "site.yaml").write_text(yaml.safe_dump({"mount_dirs": mounts}))
        launcher = [*CSRUN_WSE, "--admin-defaults=site.yaml"]
        command = [*launcher, "python-pt", str(workload.run_script), "--params=params.yaml"]
        peak_bytes = run_together([command], trial.folder).peak_bytes
        figures = json.loads((trial.folder / "model_dir/performance.json").read_text())
        idle = statistics.mean(stage["waiting_time"] for stage in figures["stages"]) / figures["total_time"]
        error = figures["est_samples_per_sec"] / figures["samples_per_sec"] - 1
        plan = f"{figures['num_stages']} stage(s), {figures['num_micro_batches']} micro-batch(es)"
        plan += f", idle {idle:.0%}, predicted {error:+.0%}"
        return Result(figures["samples_per_sec"], peak_bytes, plan)


@dataclass(frozen=True)
class Peer:
    processes: int = 1
    cores: int = CORES
    pipelined: bool = False
    compiled: bool = False

    def measure(self, trial: Trial, earlier: Result | None) -> Result:
        threads = max(1, self.cores // self.processes)
        with tempfile.TemporaryDirectory(dir=trial.folder) as meeting_place:
            command = [sys.executable, "-m", "benchmarks.peer", trial.workload]
            command += [f"--seconds={trial.seconds}", f"--threads={threads}", f"--processes={self.processes}"]
            command += [f"--rendezvous=file://{meeting_place}/store"]
            command += ["--pipelined"] * self.pipelined + ["--compiled"] * self.compiled
            ranks = [[*command, f"--rank={rank}"] for rank in range(self.processes)]
            finished = run_together(ranks, trial.folder)
        plan = f"{self.processes} process(es) of {threads} thread(s)"
        return Result(float(finished.stdout.split()[-1]), finished.peak_bytes, plan)


CONTENDERS: dict[str, Csrun | Peer] = {
    "csrun-auto": Csrun("auto"),
    "csrun-2-stages": Csrun(2),
    "csrun-1-stage": Csrun(1),  # the kernels without the pipeline
    "csrun-no-codegen": Csrun(2, codegen=False),  # the pipeline without generated kernels
    "eager": Peer(),
    "eager-1-thread": Peer(cores=1),  # small models can lose more to threads than they gain
    "compiled": Peer(compiled=True),
    "ddp": Peer(processes=2),
    "ddp-compiled": Peer(processes=2, compiled=True),
    "pipelining": Peer(processes=2, pipelined=True),
    "pipelining-compiled": Peer(processes=2, pipelined=True, compiled=True),
}
