"""The measured timeline of one step, and its export to trace.json."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from csrun.plan.plan import Plan
from csrun.results.labels import layers_of

TRACE_VERSION = 1
INPUT, WAIT, ALL_REDUCE = "wait for input", "wait", "add up"  # kinds of span


class Span(NamedTuple):
    """An interval in which a process did one thing."""

    kind: str  # a wait, or setup, forward, backward, weight gradient, add up, finish or update
    micro_batch: int | None
    start: float  # seconds, on a clock that the processes share
    end: float


class Timeline(NamedTuple):
    """One row of spans for each process, starting where its previous step ended. A gap is a wait."""

    step: int  # as the log numbers it
    rows: dict[str, list[Span]]  # by process, such as "stage 1" or "stage 1 of system 2"

    @property
    def start(self) -> float:
        return min(row[0].start for row in self.rows.values())

    @property
    def seconds(self) -> float:
        return max(row[-1].end for row in self.rows.values()) - self.start


def with_waits(row: Sequence[Span]) -> list[Span]:
    """Fill the row's gaps with waits, and merge neighbours of the same kind and micro-batch."""
    spans = list(row[:1])
    for span in row[1:]:
        if span.start > spans[-1].end:
            spans.append(Span(WAIT, None, spans[-1].end, span.start))
        if (span.kind, span.micro_batch) == (spans[-1].kind, spans[-1].micro_batch):
            span = span._replace(start=spans.pop().start)
        spans.append(span)
    return spans


def share_of(row: Sequence[Span], kinds: Collection[str]) -> float:
    """The fraction of the row's time that is spent in spans of these kinds."""
    seconds = sum(span.end - span.start for span in with_waits(row) if span.kind in kinds)
    return seconds / (row[-1].end - row[0].start) if seconds else 0


def chrome_trace(timeline: Timeline, plan: Plan | None) -> str:
    """The text of trace.json, in Chrome's Trace Event Format, which Perfetto opens."""
    origin, titles = timeline.start, {}
    if plan:
        titles = {f"stage {n}": f"stage {n}: {layers_of(plan, stage)}" for n, stage in enumerate(plan.stages)}

    def nanoseconds(time: float) -> int:
        """Round the ends and not the durations, since Perfetto refuses spans that overlap."""
        return round((time - origin) * 1e9)

    events: list[dict[str, Any]] = [_name_event("process_name", 0, f"csrun, step {timeline.step}")]
    for number, (process, row) in enumerate(timeline.rows.items(), start=2):
        events.append(_name_event("thread_name", number, titles.get(process, process)))
        for kind, micro_batch, start, end in with_waits(row):
            times = {"ts": nanoseconds(start) / 1000, "dur": (nanoseconds(end) - nanoseconds(start)) / 1000}
            details = {} if micro_batch is None else {"micro_batch": micro_batch}
            events.append({"ph": "X", "name": kind, "pid": 1, "tid": number, **times, "args": details})
    about = {"version": TRACE_VERSION, "step": timeline.step}
    return json.dumps({"traceEvents": events, "otherData": about}) + "\n"


def _name_event(what: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": 1, "tid": thread, "args": {"name": name}}
