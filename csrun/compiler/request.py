"""The inputs of a compile other than the model and the batch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from csrun.optim.update_rule import is_separable, sample_state


@dataclass(frozen=True)
class PipelineSettings:
    """The user's settings for the compiler and the pipeline."""

    compile_dir: Path
    num_stages: int | Literal["auto", "per_layer"] = "auto"
    micro_batch_size: int | Literal["auto"] = "auto"
    strategy: str | None = None  # "pipeline" or "weight_streaming"; None takes a pipeline if one fits
    num_systems: int = 1  # data-parallel replicas of the pipeline, over all nodes
    num_nodes: int = 1
    multireplica: bool = False  # lets the planner use more systems than `num_systems`
    codegen: bool = True
    skip_dead_tokens: bool = True
    eager_fallback: bool = True  # whether plain PyTorch may run what cannot be compiled
    assume_static: bool = False  # the user vouches that the model's Python does the same for every batch
    fabric: str = "CS-2"
    target_cores: int | None = None  # None means the cores that this process may use
    input_workers: int | None = None  # None means the loader's own `num_workers`
    resumed_plan: dict[str, Any] | None = None  # the `plan_record` in the checkpoint that is resumed
    node_plan: dict[str, Any] | None = None  # node 0's `Compilation.node_plan`, which the others follow
    shapes_vary: bool = False  # if so, the coordinator will compile new batch shapes while the stages run
    fixed_noise: bool = False  # for comparing with plain PyTorch under `FixedNoise`


@dataclass(frozen=True)
class CompileRequest:
    """What to compile a model for: training with this optimizer or evaluation, and at which precision."""

    settings: PipelineSettings
    optimizer: torch.optim.Optimizer | None  # None compiles for evaluation, unless `wants_gradients`
    autocast: torch.dtype | None = None
    is_own_loop: bool = False  # for `csrun.compile`; see tracing/own_loop.py
    wants_gradients: bool = False

    @property
    def training(self) -> bool:
        return self.wants_gradients or self.optimizer is not None

    @property
    def mode(self) -> str:
        return "train" if self.training else "eval"

    def optimizer_state_copies(self) -> int:
        """Return how many weight-sized tensors the optimizer keeps for a matrix, such as 2 for Adam."""
        if self.optimizer and not is_separable(self.optimizer):
            return 2  # a guess, since it may not run on a dummy weight
        kept = sample_state(self.optimizer, rank=2).values() if self.optimizer else ()
        return sum(getattr(value, "shape", None) == (2, 2) for value in kept)
