"""Gathers what a model_dir holds, and writes the page and the traces."""

import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from csrun.errors import UserError
from csrun.results.curves import Curves, read_curves
from csrun.results.diagnosis import Figures, diagnose
from csrun.results.labels import count
from csrun.results.model_dir import ModelDir, replace_text
from csrun.results.report import sections
from csrun.results.report.markup import Markup, number, prose, tag
from csrun.results.run_record import MODES, RunRecord, read_run
from csrun.results.trace import chrome_trace

# The policy is a second guard: even markup that got past the escaping could run and fetch nothing.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    '<link rel="icon" href="data:,">'
)
_OUTCOMES = {
    "compiled": "was compiled at {time}, and has not run",
    "running": "was under way at {time}, when it last reported",
    "finished": "finished at {time}",
    "stopped": "was stopped at {time}",
    "failed": "failed at {time}",
    "unknown": "last wrote its results at {time}",
}


class _Run(NamedTuple):
    record: RunRecord
    curves: Curves
    figures: Figures | None


def report_on(folder: str, destination: str | None) -> Path:
    """For `csctl report`."""
    source, target = ModelDir(Path(folder)), ModelDir(Path(destination or folder))
    try:
        if not source.root.is_dir():
            raise UserError(f"{folder} is not a folder. Name a run's --model_dir.")
        next(source.root.iterdir(), None)  # without permission it would only look empty
        if not any(read_run(source, mode) for mode in MODES):
            logs = [*source.root.glob("*/train/run.log"), *source.root.absolute().glob("run.log")]
            hint = f"Did you mean {min(logs).parent.parent}?" if logs else "Name a run's --model_dir."
            raise UserError(f"{folder} is no model_dir: no run or compile has left results in it. {hint}")
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    try:
        contents = _contents(source, target)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"The figures in {folder} do not fit together ({error!r}). If a last_run.json or "
            "performance.json in train/ or eval/ was edited or damaged, remove it."
        ) from None
    for path, text in contents.items():
        replace_text(path, text, remedy="Name a folder of your own with --path.")
    return target.report.absolute()


def write_report(model_dir: ModelDir) -> None:
    for path, text in _contents(model_dir, model_dir).items():
        replace_text(path, text)


def _contents(source: ModelDir, target: ModelDir) -> dict[Path, str]:
    runs = {mode: _gather(source, record) for mode in MODES if (record := read_run(source, mode))}
    contents = {target.report: _page(source.root.resolve(), runs)}
    for mode, (record, *_) in runs.items():
        if record.timeline:
            plan = record.compiled.plan if record.compiled else None
            contents[target.trace(mode)] = chrome_trace(record.timeline, plan)
    return contents


def _gather(model_dir: ModelDir, record: RunRecord) -> _Run:
    events = ModelDir(Path(record.summary_dir or model_dir.root)).folder(record.mode)
    plan = record.compiled.plan if record.compiled else None
    figures = Figures.of(record.performance, plan, record.timeline) if record.performance else None
    return _Run(record, read_curves(events, rewinds=record.mode == "train"), figures)


def _page(root: Path, runs: dict[str, _Run]) -> str:
    title = "/".join(root.parts[1:][-2:])
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    header = tag("header", tag("p.brand", "csrun report"), tag("h1", title), tag("div.tiles", *_tiles(runs)))
    footer = tag(
        "footer", prose(f"Written at {_clock(time.time())}. `csctl report` renews it from "), str(root)
    )
    head = tag("head", _HEAD, tag("title", f"{title} · csrun report"), tag("style", Markup(style)))
    body = tag("body", header, *(tag("article", *_part(mode, runs), id=mode) for mode in runs), footer)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _tiles(runs: dict[str, _Run]) -> Iterator[Markup]:
    def tile(label: str, value: str, detail: str, style: str = "figure") -> Markup:
        return tag(f"div.tile.{style}", tag("small", label), tag("b", value), tag("small", detail))

    for mode, run in runs.items():
        if losses := run.curves.by_tag.get("loss"):
            label = f"{sections.ACTIVITY[mode].title()} loss"
            yield tile(label, number(losses[max(losses)]), f"at step {max(losses):,}")
    for record, _, figures in [run for run in runs.values() if run.figures][:1]:
        assert record.performance and figures
        activity, first = sections.ACTIVITY[record.mode], diagnose(figures)[0]
        yield tile("Measured rate", number(record.performance.samples_per_sec), f"samples/s in {activity}")
        yield tile("Limited by", first.title, f"{first.share:.0%} of the time", "words")


def _part(mode: str, runs: dict[str, _Run]) -> Iterator[str | None]:
    record, curves, figures = runs[mode]
    compiled, measured = record.compiled, record.performance
    plan = compiled.plan if compiled else None
    yield from _heading(record)
    for path in sorted(curves.faulty):
        yield tag("div.error", tag("p", f"{path} is damaged or cannot be read, so steps may be missing."))
    if record.summary_dir and not curves.by_tag and measured:
        yield tag("p.note", f"There are no curves, as {record.summary_dir} holds no logged step of this run.")
    cards = [sections.limits(record, figures)] if figures else []
    if measured or plan:
        cards.append(sections.rate(measured, plan, figures))
    # The wafer is shown once, as evaluation's differs little from training's.
    if compiled and mode == next(name for name in runs if runs[name].record.compiled):
        cards = [tag("div", *cards), sections.wafer(compiled)]
    parts = [tag("div.columns", *cards), sections.step(record)]
    if mode == "train" and curves.by_tag:
        evaluated = runs["eval"].curves if "eval" in runs else Curves()
        predicted = measured.est_samples_per_sec if measured else None
        parts.append(tag("div.columns", *sections.training_curves(curves, evaluated, predicted)))
    if compiled:
        parts.append(tag("p.note.folder", "Compiled in ", tag("code", compiled.folder)))
    if mode == "eval":
        yield sections.metrics(curves)
        if "train" in runs and cards:
            parts = [tag("details", tag("summary", "The speed of evaluation"), *parts)]
    yield from parts


def _heading(record: RunRecord) -> Iterator[Markup]:
    activity = sections.ACTIVITY[record.mode].title()
    badge = None if record.outcome == "unknown" else tag(f"span.badge.{record.outcome}", record.outcome)
    yield tag("h2", activity, badge)
    status = f"It {_OUTCOMES[record.outcome].format(time=_clock(record.time))}."
    if record.figures_are_older:
        status += " It had made no step, so the figures are those of the run before."
    yield tag("p.facts", " · ".join(_facts(record)))
    yield tag("p.note", status)
    if record.error:
        yield tag("div.error", *(tag("p", line) for line in record.error.splitlines()))


def _facts(record: RunRecord) -> Iterator[str]:
    if record.step is not None:
        yield f"Step {record.step:,}"
    if record.performance and record.performance.device != "CSX":
        yield f"plain PyTorch on the {record.performance.device}"
    if record.compiled:
        plan = record.compiled.plan
        yield count(sum(region.parameters for region in plan.regions), "parameter")
        yield (
            "weight streaming" if plan.streams_weights else f"a pipeline of {count(plan.num_stages, 'stage')}"
        )
        if plan.num_systems > 1:
            yield f"{plan.num_systems} systems on {count(plan.num_nodes, 'node')}"
        parts = f" in {plan.num_micro_batches} micro-batches" * (plan.num_micro_batches > 1)
        yield f"batches of {plan.batch_size:,}{parts}"


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
