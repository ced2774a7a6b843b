"""Draws the line charts and the timeline. Labels are HTML, so they keep their size as a chart stretches."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from csrun.results.curves import Points
from csrun.results.report.markup import Markup, duration, joined, swatch, tag
from csrun.results.timeline import INPUT, WAIT, Span, Timeline, share_of, with_waits

MAX_POINTS, MAX_DOTS = 300, 40
COLUMNS = 1500  # the timeline's resolution; a span shorter than one column may not be drawn
LOG_RATIO = 30  # a loss that falls by a larger factor gets a logarithmic axis


class Axis(NamedTuple):
    low: float
    high: float
    logarithmic: bool = False

    def percent(self, value: float) -> float:
        low, high, value = map(math.log if self.logarithmic else float, (self.low, self.high, value))
        return round(100 * (value - low) / (high - low), 2)

    def ticks(self, min_gap: float = 0) -> list[float]:
        if self.logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            factors = (1, 3) if len(powers) < 5 else (1,)
            ticks = (factor * 10.0**power for power in powers[:: len(powers) // 8 + 1] for factor in factors)
            return [tick for tick in ticks if self.low <= tick <= self.high]
        rough = max((self.high - self.low) / 5, min_gap)
        power = 10 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]

    def label(self, tick: float) -> str:
        if tick and not self.logarithmic and 1e4 <= self.high < 1e10:
            return f"{tick / 1e6:.7g}M" if abs(tick) >= 1e6 else f"{tick / 1e3:.7g}k"
        return f"{tick:,.7g}"


class Series(NamedTuple):
    name: str
    style: str  # a CSS class
    points: Points


def line_chart(
    lines: Sequence[Series], resumes: Sequence[int], *, from_zero: bool = False, level: Series | None = None
) -> Markup:
    """Plot `lines` by step. `level` has a single value, which is drawn as a horizontal line."""
    finite = [{s: v for s, v in line.points.items() if math.isfinite(v)} for line in lines]
    steps = [step for line in lines for step in line.points]
    values = [value for points in finite for value in points.values()]
    if not values:
        return tag("p.note", "No finite value was logged." if steps else "Nothing has been logged.")
    levels = list(level.points.values()) if level else []
    margin = 0.03 * (max(steps) - min(steps)) or 1
    x, y = Axis(min(steps) - margin, max(steps) + margin), _value_axis(values + levels, from_zero)

    marks = [_straight_line("grid", y=100 - y.percent(tick)) for tick in y.ticks()]
    marks += [
        _straight_line("resume", x=place) for place in sorted({round(x.percent(step), 1) for step in resumes})
    ]
    marks += [_straight_line("predicted", y=100 - y.percent(value)) for value in levels]
    for line, points in zip(lines, finite, strict=True):
        marks += _curve(line.style, points, x, y)
    keys = [(line.style, line.name) for line in (*lines, level) if line and line.points]
    if resumes:
        keys.append(("resume", "resumed"))
    non_finite = [step for line in lines for step, value in line.points.items() if not math.isfinite(value)]
    return joined(
        [
            tag("div.legend", *(tag("span", tag(f"i.key.{style}"), name) for style, name in keys)),
            tag(
                "div.plot",
                tag("svg", *marks, viewBox="0 0 100 100", preserveAspectRatio="none", role="img"),
                *(tag("span.y", y.label(tick), style=f"bottom:{y.percent(tick)}%") for tick in y.ticks()),
                *_x_labels(x, x.ticks(min_gap=1), x.label),
            ),
            tag("p.axis", "step (the vertical axis is logarithmic)" if y.logarithmic else "step"),
            tag("p.note", f"The value at step {min(non_finite):,} is not finite.") if non_finite else None,
        ]
    )


def _value_axis(values: list[float], from_zero: bool) -> Axis:
    low, high = min(values), max(values)
    if not from_zero and 0 < low < high / LOG_RATIO:
        return Axis(low / 1.2, high * 1.2, logarithmic=True)
    if from_zero and low >= 0:
        return Axis(0, 1.08 * high or 1)
    margin = 0.08 * (high - low) or 0.1 * abs(high) or 1
    return Axis(low - margin, high + margin)


def _curve(style: str, points: Points, x: Axis, y: Axis) -> Iterator[Markup]:
    """Draw one line. Many points are averaged in groups, with a min-max band that shows any spikes."""
    width = 100 / MAX_POINTS if len(points) > MAX_POINTS else 0.01
    groups = [list(group) for _, group in groupby(points, lambda step: round(x.percent(step) / width))]

    def coordinates(reduce: Callable[[list[float]], float]) -> list[str]:
        pairs = ((fmean(steps), reduce([points[step] for step in steps])) for steps in groups)
        return [f"{x.percent(step)},{100 - y.percent(value):.2f}" for step, value in pairs]

    if len(groups) < len(points):
        yield tag(f"polygon.band.{style}", points=" ".join([*coordinates(max), *reversed(coordinates(min))]))
    yield tag(f"polyline.{style}", points=" ".join(coordinates(fmean)))
    if len(groups) <= MAX_DOTS:
        for steps, place in zip(groups, coordinates(fmean), strict=True):
            tip = f"step {steps[-1]:,}: {points[steps[-1]]:,.6g}"
            yield tag(f"path.dot.{style}", tag("title", tip), d=f"M{place}h0")


def _straight_line(style: str, x: float | None = None, y: float = 0) -> Markup:
    return tag(f"path.{style}", d=f"M0 {y:.2f}H100" if x is None else f"M{x} 0V100")


def _x_labels(axis: Axis, ticks: list[float], text: Callable[[float], str]) -> Iterator[Markup]:
    return (tag("span.x", text(tick), style=f"left:{axis.percent(tick)}%") for tick in ticks)


def timeline_chart(timeline: Timeline) -> Markup:
    axis = Axis(0, timeline.seconds or 1)
    rows = {name: with_waits(row) for name, row in timeline.rows.items()}
    kinds = dict.fromkeys(span.kind for row in rows.values() for span in row)
    keys = (tag("span", tag(f"i.swatch.{_style(kind)}"), kind) for kind in kinds)
    cells = []
    for name, row in rows.items():
        words = name.split()
        colour = swatch(int(words[1])) if words[0] == "stage" else None
        waits = tag("small", f"waits {share_of(row, {INPUT, WAIT}):.0%}")
        cells.append(tag("div.process", colour, name, waits))
        cells.append(tag("div.track", *_bars(row, timeline.start, axis)))
    labels = _x_labels(axis, axis.ticks(), lambda seconds: duration(seconds, axis.high) if seconds else "0")
    return joined([tag("div.legend", *keys), tag("div.timeline", *cells, tag("div.ticks", *labels))])


def _bars(row: list[Span], origin: float, axis: Axis) -> Iterator[Markup]:
    for kind, micro_batch, start, end in row:
        left, right = (round((time - origin) / axis.high * COLUMNS) for time in (start, end))
        if right > left:
            part = "" if micro_batch is None else f" of micro-batch {micro_batch}"
            yield tag(
                f"i.{_style(kind)}",
                str(micro_batch) if part and right - left > COLUMNS / 70 else None,
                style=f"left:{100 * left / COLUMNS:.2f}%;width:{100 * (right - left) / COLUMNS:.2f}%",
                title=f"{kind}{part}: {duration(end - start)}",
            )


def _style(kind: str) -> str:
    return kind.replace(" ", "-")
