"""What each process did during one step, as measured."""

from typing import NamedTuple


class Span(NamedTuple):
    kind: str  # setup, forward, backward, weight gradient, add up, finish or update; a gap is a wait
    micro_batch: int | None
    start: float  # seconds, on a clock that the processes share
    end: float


class Timeline(NamedTuple):
    step: int  # as the log numbers it
    rows: dict[str, list[Span]]  # by process, such as "stage 1" or "stage 1 of system 2"
