"""trace.json: a timeline in Chrome's Trace Event Format, which Perfetto opens."""

import json
from typing import Any

from csrun.plan.plan import Plan
from csrun.results.labels import layers_of
from csrun.results.timeline import Timeline, with_waits

VERSION = 1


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
