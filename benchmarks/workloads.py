"""What is trained. A new workload is one record here and one function in peer_models.py.

Nothing here imports torch: the process that measures memory would share its pages with the contenders.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import modelzoo
from modelzoo.fc_mnist.pytorch import idx

ZOO = Path(modelzoo.__file__).parent
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Workload:
    batch_size: int
    flops_per_sample: float  # in the matrix products of the forward and the backward pass
    # csrun's side
    run_script: Path
    params: dict[str, dict[str, Any]]  # without data_dir, batch_size and runconfig
    provide_data: Callable[[Path], Path]  # given a folder that it may fill, returns the data_dir
    trial_steps: int  # a short run, which fills the compile cache and shows how many steps to time
    # The peers' side
    peer_model: str  # a function of peer_models.py
    first_stage_layers: int
    micro_batches: int


def mnist_format_images(scratch: Path) -> Path:
    if FASHION_MNIST.is_dir():
        return FASHION_MNIST
    random = np.random.default_rng(0)
    images, labels = idx.file_names("train")
    (scratch / images).write_bytes(idx.encode(random.integers(256, size=(60_000, 28, 28), dtype=np.uint8)))
    (scratch / labels).write_bytes(idx.encode(random.integers(10, size=60_000)))
    return scratch


WORKLOADS = {
    "fc_mnist": Workload(
        batch_size=128,
        # 6 for each weight, but 4 in the first layer, whose input needs no gradient.
        flops_per_sample=4 * 784 * 50 + 6 * (9 * 50 * 50 + 50 * 10),
        run_script=ZOO / "fc_mnist/pytorch/run.py",
        params={
            "train_input": {"shuffle": True},
            "model": {"hidden_size": 50, "depth": 10},
            "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.001, "momentum": 0.9},
        },
        provide_data=mnist_format_images,
        trial_steps=1000,
        peer_model="fc_mnist",
        first_stage_layers=4,
        micro_batches=2,
    ),
}
