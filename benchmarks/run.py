"""The run.py of every workload. `model.workload` in the params names one."""

from typing import Any

from torch import nn

from benchmarks.data import Loader
from benchmarks.workloads import WORKLOADS
from modelzoo.common.pytorch.run_utils import run


def model(params: dict[str, Any]) -> nn.Module:
    return WORKLOADS[params["model"]["workload"]].model()


def loader(params: dict[str, Any]) -> Loader:
    return WORKLOADS[params["model"]["workload"]].loader(params["train_input"]["batch_size"])


if __name__ == "__main__":
    run(model, loader)
