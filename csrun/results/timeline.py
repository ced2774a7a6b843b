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


def chrome_trace(timeline: Timeline, plan: Plan | None) -> str:
    origin, titles = timeline.start, {}
    if plan:
        titles = {f"stage {n}": f"stage {n}: {layers_of(plan, stage)}" for n, stage in enumerate(plan.stages)}

    def nanoseconds(time: float) -> int:
        """Rounding both ends alike keeps neighbours from overlapping, which Perfetto would not accept."""
        return round((time - origin) * 1e9)

    events: list[dict[str, Any]] = [_name("process_name", 0, f"csrun, step {timeline.step}")]
    for number, (process, row) in enumerate(timeline.rows.items(), start=2):
        events.append(_name("thread_name", number, titles.get(process, process)))
        for kind, micro_batch, start, end in with_waits(row):
            times = {"ts": nanoseconds(start) / 1000, "dur": (nanoseconds(end) - nanoseconds(start)) / 1000}
            details = {} if micro_batch is None else {"micro_batch": micro_batch}
            events.append({"ph": "X", "name": kind, "pid": 1, "tid": number, **times, "args": details})
    return (
        json.dumps({"traceEvents": events, "otherData": {"version": VERSION, "step": timeline.step}}) + "\n"
    )


def _name(what: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": 1, "tid": thread, "args": {"name": name}}
