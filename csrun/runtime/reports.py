"""What a stage reports to the coordinator: the results of batches, timings, and a summary when it is idle."""

import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from csrun.data.batch_layout import PackedTensor
from csrun.results.timeline import Span
from csrun.runtime.stream import BatchHeader
from csrun.runtime.updater import NewOptimizerState
from csrun.system.stalls import note_progress


class BatchReport(NamedTuple):
    header: BatchHeader
    outputs: list[PackedTensor]
    squared_norms: tuple[float, float] | None  # of this stage's gradients and weights, at the end of a step
    ended: float  # from time.perf_counter, which is the same clock in every process
    non_finite_gradient: str | None  # the name of its weight; see `UpdateRule.halts_at_nan`


class StateWrite(NamedTuple):
    """A batch's first change, within an accumulated step, to one of the model's tensors."""

    name: str
    batch_in_step: int
    before: PackedTensor


class StageSummary(NamedTuple):
    """Sent whenever a stage becomes idle. The times are total seconds since the start or the last rewind."""

    exported: NewOptimizerState  # new optimizer state, or in lockstep the gradients
    busy: float
    waiting: float
    waiting_for_input: float
    peak_memory: int  # resident bytes, including shared pages
    unfinished_writes: list[StateWrite]  # of a step that a bad batch cut short, to be undone


class TimedBatch(NamedTuple):
    step: int
    spans: list[Span]


class Stopwatch:
    """Times the parts of a batch for the timeline. On a batch that is not timed it only notes progress."""

    def __init__(self, coordinator: Connection) -> None:
        self._coordinator = coordinator
        self._step, self._lap_start = 0, 0.0
        self._spans: list[Span] = []

    def begin(self, timed_step: int, wait_kind: str, wait_start: float) -> None:
        """Start on a batch, and record the wait for it. If `timed_step` is 0, the batch is not timed."""
        self._step, self._lap_start = timed_step, wait_start
        self.lap(wait_kind)

    def skip_wait(self) -> None:
        """Leave the time since the last lap as a gap, which the timeline shows as a wait."""
        if self._step:
            self._lap_start = time.monotonic()

    def lap(self, kind: str, micro_batch: int | None = None) -> None:
        """Record the time since the last lap as work of this kind."""
        note_progress()
        if self._step:
            self._spans.append(Span(kind, micro_batch, self._lap_start, time.monotonic()))
            self._lap_start = self._spans[-1].end

    def end(self) -> None:
        if self._step:
            self._coordinator.send(TimedBatch(self._step, self._spans))
            self._step, self._spans = 0, []
