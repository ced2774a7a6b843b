"""What a compile is asked for, besides the model and its batch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from csrun.optim.update_rule import sample_state


@dataclass(frozen=True)
class PipelineSettings:
    compile_dir: Path
    num_stages: int | Literal["auto", "per_layer"] = "auto"
    micro_batch_size: int | Literal["auto"] = "auto"
    strategy: str | None = None  # "pipeline" or "weight_streaming"; None takes a pipeline if one fits
    num_systems: int = 1  # on all the nodes
    num_nodes: int = 1
    multireplica: bool = False  # the planner may use more systems than that
    codegen: bool = True
    skip_dead_tokens: bool = True
    fabric: str = "CS-2"
    target_cores: int | None = None  # None means those of this process
    input_workers: int | None = None  # None leaves it to the loader
    resumed_plan: dict[str, Any] | None = None  # the `plan_record` in the checkpoint that is resumed
    node_plan: dict[str, Any] | None = None  # node 0's `Compilation.node_plan`, which the others follow
    shapes_vary: bool = False  # so the coordinator will compile while the stages run
    fixed_noise: bool = False  # for comparing with plain PyTorch under `FixedNoise`


@dataclass(frozen=True)
class CompileRequest:
    settings: PipelineSettings
    optimizer: torch.optim.Optimizer | None  # None compiles for evaluation
    autocast: torch.dtype | None = None

    @property
    def training(self) -> bool:
        return self.optimizer is not None

    @property
    def mode(self) -> str:
        return "train" if self.training else "eval"

    def optimizer_state_copies(self) -> int:
        """How many tensors of a matrix's size the optimizer keeps."""
        kept = sample_state(self.optimizer, rank=2).values() if self.optimizer else ()
        return sum(getattr(value, "shape", None) == (2, 2) for value in kept)
