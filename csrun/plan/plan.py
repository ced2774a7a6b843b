"""What the compiler decided: a model's regions and their grouping into stages."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter

VERSION = 1
SYSTEM_COUNTS = (1, 2, 4, 8, 16)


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
    est_bytes: int = 0  # predicted peak of its tensors, in all the systems of a node


@dataclass(frozen=True)
class Overflow:
    """Why a pipeline was not possible."""

    reason: str
    memory_needed: int | None = None  # by the job; None where the fabric is what is too small


@dataclass(frozen=True)
class Forecast:
    """The fastest plan for a machine that nothing was measured on."""

    nodes: int
    cores: int  # of each node
    num_systems: int
    num_stages: int
    samples_per_sec: float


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
    streams_weights: bool = False
    overflow: Overflow | None = None  # set where weight streaming was chosen, not asked for
    num_systems: int = 1  # on all the nodes; each has all the stages, and a share of the micro-batches
    num_nodes: int = 1
    forecasts: tuple[Forecast, ...] = ()
    est_skipped_token_share: float | None = (
        None  # in the first batches; None if unknown or nothing is skipped
    )
    skip_obstacle: str | None = None  # the model's line that needs every token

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
            **_adapter().dump_python(self, mode="json"),
        }

    @staticmethod
    def from_record(record: Any) -> "Plan":
        return _adapter().validate_python(record)


@cache
def _adapter() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)
