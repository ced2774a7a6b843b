"""Reads the results in a model_dir, and writes report.html and each mode's trace.json."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from csrun.errors import UserError
from csrun.results.curves import Curves, read_curves
from csrun.results.diagnosis import TimeBreakdown, diagnose
from csrun.results.labels import plural
from csrun.results.model_dir import ModelDir, replace_text
from csrun.results.report import cards
from csrun.results.report.markup import Markup, number, prose, tag
from csrun.results.run_record import MODES, RunRecord, read_run
from csrun.results.saved_params import params_as_text
from csrun.results.timeline import chrome_trace

# The security policy backs up the escaping: injected markup could neither run nor fetch anything.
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


class ModeResults(NamedTuple):
    record: RunRecord
    curves: Curves
    times: TimeBreakdown | None


def report_on(folder: str, destination: str | None) -> Path:
    """Write the report for `csctl report`, in `destination` or else in `folder`. Return its path."""
    source, target = ModelDir(Path(folder)), ModelDir(Path(destination or folder))
    runs = read_model_dir(folder)
    with _explaining_bad_figures(folder):
        contents = _render(source, target, runs)
    for path, text in contents.items():
        replace_text(path, text, remedy="Name a folder of your own with --path.")
    return target.report.absolute()


def write_report(model_dir: ModelDir) -> None:
    for path, text in _render(model_dir, model_dir, _read_modes(model_dir)).items():
        replace_text(path, text)


def read_model_dir(folder: str) -> dict[str, ModeResults]:
    """Return the results of each mode in a folder that the user has named."""
    source = ModelDir(Path(folder))
    try:
        if not source.root.is_dir():
            raise UserError(f"{folder} is not a folder. Name a run's --model_dir.")
        next(source.root.iterdir(), None)  # raises if unreadable, where glob would find nothing
        with _explaining_bad_figures(folder):
            runs = _read_modes(source)
        if not runs:
            logs = [*source.root.glob("*/train/run.log"), *source.root.absolute().glob("run.log")]
            hint = f"Did you mean {min(logs).parent.parent}?" if logs else "Name a run's --model_dir."
            raise UserError(f"{folder} is no model_dir: no run or compile has left results in it. {hint}")
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    return runs


@contextmanager
def _explaining_bad_figures(folder: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"The figures in {folder} do not fit together ({error!r}). If a last_run.json or "
            "performance.json in train/ or eval/ was edited or damaged, remove it."
        ) from None


def _read_modes(model_dir: ModelDir) -> dict[str, ModeResults]:
    return {mode: _read_results(model_dir, record) for mode in MODES if (record := read_run(model_dir, mode))}


def _read_results(model_dir: ModelDir, record: RunRecord) -> ModeResults:
    events = ModelDir(Path(record.summary_dir or model_dir.root)).folder(record.mode)
    times = TimeBreakdown.of(record.performance, record.plan, record.timeline) if record.performance else None
    return ModeResults(record, read_curves(events, rewinds=record.mode == "train"), times)


def _render(source: ModelDir, target: ModelDir, runs: dict[str, ModeResults]) -> dict[Path, str]:
    root = source.root.resolve()
    articles = [tag("article", *_section(mode, runs), id=mode) for mode in runs]
    parts = [*articles, cards.params(params_as_text(source))]
    contents = {target.report: whole_page("/".join(root.parts[1:][-2:]), _tiles(runs), parts, str(root))}
    for mode, (record, *_) in runs.items():
        if record.timeline:
            contents[target.trace(mode)] = chrome_trace(record.timeline, record.plan)
    return contents


def whole_page(title: str, tiles: Iterable[Markup], parts: Iterable[Markup | None], folder: str) -> str:
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    header = tag("header", tag("p.brand", "csrun report"), tag("h1", title), tag("div.tiles", *tiles))
    footer = tag("footer", prose(f"Written at {_clock(time.time())}. `csctl report` renews it from "), folder)
    head = tag("head", _HEAD, tag("title", f"{title} · csrun report"), tag("style", Markup(style)))
    return f"<!doctype html>\n{tag('html', head, tag('body', header, *parts, footer), lang='en')}\n"


def _tiles(runs: dict[str, ModeResults]) -> Iterator[Markup]:
    """The headline figures: each mode's last loss, and the speed of the first mode that has one."""

    def tile(label: str, value: str, detail: str, style: str = "figure") -> Markup:
        return tag(f"div.tile.{style}", tag("small", label), tag("b", value), tag("small", detail))

    for mode, run in runs.items():
        if losses := run.curves.by_tag.get("loss"):
            label = f"{cards.ACTIVITY[mode].title()} loss"
            yield tile(label, number(losses[max(losses)]), f"at step {max(losses):,}")
    for record, _, times in runs.values():
        if record.performance and times:
            throughput, limit = number(record.performance.samples_per_sec), diagnose(times)[0]
            yield tile("Measured rate", throughput, f"samples/s in {cards.ACTIVITY[record.mode]}")
            yield tile("Limited by", limit.title, f"{limit.share:.0%} of the time", "words")
            return


def _section(mode: str, runs: dict[str, ModeResults]) -> Iterator[str | None]:
    record, curves, times = runs[mode]
    compiled, plan, measured = record.compiled, record.plan, record.performance
    yield from _heading(record)
    for path in sorted(curves.faulty):
        yield tag("div.error", tag("p", f"{path} is damaged or cannot be read, so steps may be missing."))
    if record.summary_dir and not curves.by_tag and measured:
        yield tag("p.note", f"There are no curves, as {record.summary_dir} holds no logged step of this run.")
    overview = [cards.limits(record, times)] if times else []
    if measured or plan:
        overview.append(cards.throughput(measured, plan, times))
    # Show the wafer only once, since its placement differs little between training and evaluation.
    if compiled and mode == next(name for name in runs if runs[name].record.compiled):
        overview = [tag("div", *overview), cards.wafer(compiled)]
    parts = [tag("div.columns", *overview), cards.one_step(record)]
    if mode == "train" and curves.by_tag:
        evaluated = runs["eval"].curves if "eval" in runs else Curves()
        predicted = measured.est_samples_per_sec if measured else None
        parts.append(tag("div.columns", *cards.training_curves(curves, evaluated, predicted)))
    if compiled:
        parts.append(tag("p.note.folder", "Compiled in ", tag("code", compiled.folder)))
    if mode == "eval":
        yield cards.metrics(curves)
        if "train" in runs and overview:
            parts = [tag("details", tag("summary", "The speed of evaluation"), *parts)]
    yield from parts


def _heading(record: RunRecord) -> Iterator[Markup]:
    activity = cards.ACTIVITY[record.mode].title()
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
    if best := record.best:
        yield f"best {best.metric} {number(best.value)} at step {best.step:,}"
    if record.performance and record.performance.device != "CSX":
        yield f"plain PyTorch on the {record.performance.device}"
    if record.performance and record.performance.is_eager:
        yield "plain PyTorch, because the model cannot be compiled"
    if plan := record.plan:
        yield plural(sum(region.parameters for region in plan.regions), "parameter")
        stages = plural(plan.num_stages, "stage")
        yield "weight streaming" if plan.streams_weights else f"a pipeline of {stages}"
        if plan.num_systems > 1:
            yield f"{plan.num_systems} systems on {plural(plan.num_nodes, 'node')}"
        parts = f" in {plan.num_micro_batches} micro-batches" if plan.num_micro_batches > 1 else ""
        yield f"batches of {plan.batch_size:,}{parts}"


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
