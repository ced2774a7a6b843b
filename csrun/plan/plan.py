"""What the compiler decided: a model's regions and their grouping into stages."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

VERSION = 1


@dataclass(frozen=True)
class Region:
    """One layer, with the parameter-free work that follows it. Costs are for one sample."""

    name: str
    kernels: tuple[str, ...]
    parameters: int
    flops: float
    state_bytes: int  # weights and, when training, their gradients and optimizer state
    activation_bytes: int  # held while a sample is in the region, or kept for its backward pass
    output_bytes: int  # handed on to later regions


@dataclass(frozen=True)
class Stage:
    """Consecutive regions that one process runs."""

    first_region: int
    num_regions: int
    threads: int
    est_seconds: float  # predicted busy time for one batch on this host
    est_bytes: int = 0  # predicted peak of its tensors


@dataclass(frozen=True)
class Plan:
    mode: str  # "train" or "eval"
    batch_size: int
    num_micro_batches: int
    regions: tuple[Region, ...]
    stages: tuple[Stage, ...]
    est_samples_per_sec: float
    generated_code: bool
    split_obstacle: str | None  # why the batch cannot be split exactly, with the model's file and line
    recomputes: bool = False  # activations, in the backward pass
    kernels: dict[str, str] = field(default_factory=dict)  # the winner for each op and shape that was timed

    @property
    def num_stages(self) -> int:
        return len(self.stages)

    @property
    def est_bytes(self) -> int:
        return sum(stage.est_bytes for stage in self.stages)

    @property
    def stage_of_region(self) -> list[int]:
        return [index for index, stage in enumerate(self.stages) for _ in range(stage.num_regions)]

    def to_record(self) -> dict[str, Any]:
        """The content of plan.json."""
        return {
            "version": VERSION,
            "num_stages": self.num_stages,
            **TypeAdapter(Plan).dump_python(self, mode="json"),
        }

    @staticmethod
    def from_record(record: Any) -> "Plan":
        return TypeAdapter(Plan).validate_python(record)
