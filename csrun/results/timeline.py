"""What each process did during one step, as measured."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

INPUT, WAIT = "wait for input", "wait"


class Span(NamedTuple):
    kind: str  # a wait, or setup, forward, backward, weight gradient, add up, finish or update
    micro_batch: int | None
    start: float  # seconds, on a clock that the processes share
    end: float


class Timeline(NamedTuple):
    """A row runs from the end of its process's step before. A gap inside it is a wait."""

    step: int  # as the log numbers it
    rows: dict[str, list[Span]]  # by process, such as "stage 1" or "stage 1 of system 2"

    @property
    def start(self) -> float:
        return min(row[0].start for row in self.rows.values())

    @property
    def seconds(self) -> float:
        return max(row[-1].end for row in self.rows.values()) - self.start


def with_waits(row: Sequence[Span]) -> list[Span]:
    """The row with its gaps as waits, and with the pieces of one job joined."""
    spans = list(row[:1])
    for span in row[1:]:
        if span.start > spans[-1].end:
            spans.append(Span(WAIT, None, spans[-1].end, span.start))
        if span[:2] == spans[-1][:2]:
            span = span._replace(start=spans.pop().start)
        spans.append(span)
    return spans


def share_of(row: Sequence[Span], kinds: Collection[str]) -> float:
    seconds = sum(span.end - span.start for span in with_waits(row) if span.kind in kinds)
    return seconds and seconds / (row[-1].end - row[0].start)
