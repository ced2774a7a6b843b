"""The plan: how a model is divided into regions, stages, micro-batches and systems.

plan.json and checkpoints store these classes, so their fields must keep their names.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter

VERSION = 1
SYSTEM_COUNTS = (1, 2, 4, 8, 16)

NO_RULE = "csrun has no rule for"  # how such a `split_obstacle` begins


@dataclass(frozen=True)
class Region:
    """One layer, with the parameter-free work that follows it. Costs are for one sample."""

    name: str
    kernels: tuple[str, ...]
    parameters: int
    flops: float
    state_bytes: int  # weights and, when training, their gradients and optimizer state
    activation_bytes: int  # held while a sample is in the region, or kept for its backward pass
    output_bytes: int  # passed to later regions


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
    """Why the model does not fit as a pipeline."""

    reason: str
    memory_needed: int | None = None  # bytes of host memory; None if the simulated fabric is too small


@dataclass(frozen=True)
class Forecast:
    """The predicted fastest plan for another machine. Nothing in it is measured."""

    nodes: int
    cores: int  # on each node
    num_systems: int
    num_stages: int
    samples_per_sec: float


@dataclass(frozen=True)
class Plan:
    """Everything that the planner chose. Fields that start with `est_` are its estimates."""

    mode: str  # "train" or "eval"
    batch_size: int
    num_micro_batches: int
    regions: tuple[Region, ...]
    stages: tuple[Stage, ...]
    est_samples_per_sec: float
    generated_code: bool
    split_obstacle: str | None  # why the batch cannot be split exactly, with the model's file and line
    recomputes: bool = False  # whether the backward pass recomputes activations
    kernels: dict[str, str] = field(default_factory=dict)  # the fastest kernel for each timed op signature
    streams_weights: bool = False
    overflow: Overflow | None = None  # set if weight streaming is a fallback that the user did not ask for
    num_systems: int = 1  # data-parallel replicas over all nodes, which divide the micro-batches among them
    num_nodes: int = 1
    forecasts: tuple[Forecast, ...] = ()
    # The fraction of FLOPs skipped in the first batches. None if it is unknown or nothing is skipped.
    est_skipped_token_share: float | None = None
    skip_obstacle: str | None = None  # the model's line that needs every token

    @property
    def effect_of_splitting(self) -> str:
        """What `split_obstacle` means. An op without a rule may well keep the rows apart."""
        lacks_rule = str(self.split_obstacle).startswith(NO_RULE)
        return "cannot be proved exact" if lacks_rule else "would change the result"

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
        """Return the content of plan.json."""
        fields = _adapter().dump_python(self, mode="json")
        return {"version": VERSION, "num_stages": self.num_stages, **fields}

    @staticmethod
    def from_record(record: Any) -> "Plan":
        return _adapter().validate_python(record)


@cache
def _adapter() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)
