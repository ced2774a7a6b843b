"""What is trained. A new workload is one record here and one function in peer_models.py.

Nothing here imports torch: the process that measures memory would share its pages with the contenders.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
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


def random_tokens(vocabulary: int, length: int, scratch: Path) -> Path:
    tokens = np.random.default_rng(0).integers(vocabulary, size=(4000, length + 1), dtype=np.int32)
    examples = np.stack([tokens[:, :-1], np.ones_like(tokens[:, 1:]), tokens[:, 1:]], axis=1)
    with h5py.File(scratch / "examples_0.h5", "w") as file:
        file.attrs["n_examples"] = len(examples)
        file.create_dataset("data", data=examples, chunks=(1, 3, length), compression="gzip")
    return scratch


@dataclass(frozen=True)
class Transformer:
    vocabulary: int
    width: int
    depth: int
    heads: int
    length: int
    is_tied: bool = False

    @property
    def gated_width(self) -> int:
        """Llama's three feed-forward matrices then hold about as many weights as GPT's two."""
        return round(8 * self.width / 3 / 16) * 16

    def flops_per_sample(self, feed_forward_weights: int) -> int:
        """6 for each weight and token, and attention counted as if it were not causal."""
        weights = self.depth * (4 * self.width**2 + feed_forward_weights) + self.vocabulary * self.width
        return self.length * (6 * weights + 12 * self.depth * self.length * self.width)

    def gpt_params(self) -> dict[str, Any]:
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "filter_size": 4 * self.width,
            "num_hidden_layers": self.depth,
            "num_heads": self.heads,
            "max_position_embeddings": self.length,
            "dropout_rate": 0.0,
            "share_embedding_weights": self.is_tied,
        }

    def llama_params(self) -> dict[str, Any]:
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.gated_width,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "use_cache": False,
        }


MINI = Transformer(vocabulary=4096, width=256, depth=6, heads=4, length=128)
SMALL = Transformer(vocabulary=50257, width=768, depth=12, heads=12, length=256, is_tied=True)


def language_model(size: Transformer, name: str, batch_size: int, cut: int, micro_batches: int) -> Workload:
    is_llama = name.startswith("llama")
    return Workload(
        batch_size=batch_size,
        flops_per_sample=size.flops_per_sample(
            size.width * (3 * size.gated_width if is_llama else 8 * size.width)
        ),
        run_script=Path(__file__).with_name("llama.py")
        if is_llama
        else ZOO / "transformers/pytorch/gpt2/run.py",
        params={
            "train_input": {"data_processor": "GptHDF5DataProcessor", "shuffle": True},
            "model": size.llama_params() if is_llama else size.gpt_params(),
            "optimizer": {"optimizer_type": "AdamW", "learning_rate": 1e-4, "weight_decay": 0.01},
        },
        provide_data=partial(random_tokens, size.vocabulary, size.length),
        trial_steps=2,
        peer_model=name,
        first_stage_layers=cut,
        micro_batches=micro_batches,
    )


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
    "gpt2_mini": language_model(MINI, "gpt2_mini", batch_size=32, cut=5, micro_batches=16),
    "gpt2_small": language_model(SMALL, "gpt2_small", batch_size=4, cut=9, micro_batches=4),
    "llama_mini": language_model(MINI, "llama_mini", batch_size=32, cut=5, micro_batches=16),
}
