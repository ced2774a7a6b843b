"""The small interface between the training loop and whatever does the arithmetic."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch

from csrun.data.batch_source import BatchSource, Position
from csrun.optim.update_rule import UpdateRule
from csrun.results.run_record import Compiled
from csrun.results.timeline import Timeline


@dataclass(frozen=True)
class Workload:
    """A model with its data. The executor keeps `model` and the optimizer up to date in place."""

    model: torch.nn.Module
    batches: BatchSource
    seed: int
    update: UpdateRule | None = None  # None evaluates
    autocast: torch.dtype | None = None
    start: Position = field(default_factory=Position)
    max_batches: int | None = None  # nothing past this is read; evaluation also ends with its one pass


@dataclass(frozen=True, slots=True)
class StepResult:
    """One update in training, one batch in evaluation. Its host calls have been made."""

    loss: float  # the mean over the step's batches
    samples: int
    position: Position  # of the next batch
    gradient_norm: float | None = None  # before clipping; both are set if the rule `reports_norms`
    parameter_norm: float | None = None
    ended: float = field(default_factory=time.perf_counter, compare=False)  # a result may arrive later


@dataclass(frozen=True)
class Measurements:
    """An executor's part of performance.json and of the report. Times are seconds."""

    compile_time: float = 0.0  # all of it, also for batch shapes that were met on the way
    programming_time: float = 0.0
    stalled_time: float = 0.0  # the part of `compile_time` that fell inside `run`
    input_wait_time: float = 0.0
    est_samples_per_sec: float | None = None
    timeline: Timeline | None = None
    compiled: Compiled | None = None
    details: dict[str, Any] = field(default_factory=dict)  # further keys, written as they are


class Executor(Protocol):
    """Built ready to run; `close` frees all that it holds."""

    plan_record: dict[str, Any] | None  # what a checkpoint must keep for a resume to be exact

    def run(self, steps: range) -> Iterator[StepResult]:
        """Go on through the data for these steps, numbered by the updates made before each.

        Once the iterator is exhausted, the model and the optimizer hold the state after the last result.
        Evaluation ends early with its data.
        """

    def stop_early(self) -> None:
        """Make `run` end after the steps under way. Safe in a signal handler."""

    def measurements(self) -> Measurements:
        """So far. It may be called between any two results, and after a failure."""

    def close(self) -> None: ...


@runtime_checkable
class Rewindable(Protocol):
    """An executor that is worth keeping from one evaluation to the next."""

    def rewind(self) -> bool:
        """Go back to the start of the data, which has ended. False if it takes a new executor."""
