"""Times the parts of a batch that was chosen for the timeline. For any other it costs one call each."""

import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from csrun.results.timeline import Span
from csrun.runtime.stalls import note_progress


class Timed(NamedTuple):
    step: int
    spans: list[Span]


class Stopwatch:
    def __init__(self, coordinator: Connection) -> None:
        self._coordinator = coordinator
        self._step, self._since = 0, 0.0
        self._spans: list[Span] = []

    def begin(self, timed_step: int, wait: str, since: float) -> None:
        """The batch has come, after a wait of that kind. Step 0 means that it is not timed."""
        self._step, self._since = timed_step, since
        self.lap(wait)

    def resume(self) -> None:
        """A wait has ended."""
        if self._step:
            self._since = time.monotonic()

    def lap(self, kind: str, micro_batch: int | None = None) -> None:
        note_progress()
        if self._step:
            self._spans.append(Span(kind, micro_batch, self._since, time.monotonic()))
            self._since = self._spans[-1].end

    def end(self) -> None:
        if self._step:
            self._coordinator.send(Timed(self._step, self._spans))
            self._step, self._spans = 0, []
