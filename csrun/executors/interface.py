"""The interface between the Trainer and the executors, which compute the steps."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch

from csrun.data.batch_source import BatchSource, Position
from csrun.optim.update_rule import UpdateRule
from csrun.results.run_record import Compiled
from csrun.results.timeline import Timeline


@dataclass(frozen=True)
class Workload:
    """A model with its data. The executor updates `model` and the optimizer in place."""

    model: torch.nn.Module
    batches: BatchSource
    seed: int
    update: UpdateRule | None = None  # None in evaluation
    autocast: torch.dtype | None = None
    start: Position = field(default_factory=Position)
    max_batches: int | None = None  # no more are loaded; an evaluation also ends with its data
    # What a batch's loss is the mean over, such as its number of tokens. Accumulation weights batches by it.
    loss_denominator: Callable[[Any], float] | None = None
    ends_at_non_finite: bool = False  # whether the caller gives up at a loss that is NaN or infinite
    lockstep_reason: str | None = None  # why the caller must see and change the state between any two steps

    def name_of(self, step: int) -> str:
        return f"step {step + 1}" if self.update else f"evaluation batch {step + 1}"


@dataclass(frozen=True, slots=True)
class StepResult:
    """The result of one training step or evaluation batch. Its metrics and step closures have run."""

    loss: float  # the mean over the step's batches
    samples: int
    position: Position  # of the next batch
    gradient_norm: float | None = None  # before clipping; both norms need `UpdateRule.reports_norms`
    parameter_norm: float | None = None
    fault: str = ""  # with `ends_at_non_finite`: where a NaN or an infinity came from, if there is one
    ended: float = field(default_factory=time.perf_counter, compare=False)  # the result may arrive later


@dataclass(frozen=True)
class Measurements:
    """An executor's part of performance.json and of the report. Times are seconds."""

    compile_time: float = 0.0  # includes compiling for new batch shapes during the run
    programming_time: float = 0.0  # starting the workers and loading their programs
    stalled_time: float = 0.0  # the part of `compile_time` that held up the steps
    input_wait_time: float = 0.0
    est_samples_per_sec: float | None = None
    timeline: Timeline | None = None
    compiled: Compiled | None = None
    details: dict[str, Any] = field(default_factory=dict)  # further keys for performance.json


class Executor(Protocol):
    """Runs the steps of a `Workload`.

    Example:
        with closing(EagerExecutor(workload)) as executor:
            for result in executor.run(range(100)):
                print(result.loss)
    """

    @property
    def plan_record(self) -> dict[str, Any] | None:
        """Saved in checkpoints, so that a resumed run uses the same plan."""

    def run(self, steps: range) -> Iterator[StepResult]:
        """Run these steps on the next batches. A step's number is the count of updates before it.

        Once the iterator is exhausted, the model and the optimizer hold the state after the last result.
        An evaluation ends early if its data runs out.
        """

    def stop_early(self) -> None:
        """Make `run` end after the steps under way. Safe in a signal handler."""

    def measurements(self) -> Measurements:
        """Return the measurements so far. This also works during `run` and after a failure."""

    def close(self) -> None: ...


@runtime_checkable
class Rewindable(Protocol):
    """An executor that is slow to start, and so is reused from one evaluation to the next."""

    def rewind(self) -> bool:
        """Go back to the start of the data, which has ended. Return False if a new executor is needed."""
