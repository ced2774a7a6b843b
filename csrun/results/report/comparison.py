"""The page that compares several runs: their curves, their results and the params in which they differ."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from csrun.errors import UserError
from csrun.results.curves import Curves, Points
from csrun.results.model_dir import ModelDir, replace_text
from csrun.results.report import cards
from csrun.results.report.cards import COLOURS
from csrun.results.report.charts import Series, line_chart
from csrun.results.report.markup import Markup, layer_name, number, table, tag
from csrun.results.report.page import ModeResults, read_model_dir, whole_page
from csrun.results.saved_params import params_as_text

_ONLY_PLACES = (
    "runconfig.model_dir",
    "runconfig.compile_dir",
    "runconfig.summary_dir",
    "runconfig.store_dir",
)


class _Run(NamedTuple):
    name: str
    style: str
    modes: dict[str, ModeResults]
    params: dict[str, str]

    def curves(self, mode: str) -> Curves:
        return self.modes[mode].curves if mode in self.modes else Curves()


def compare(folders: list[str], destination: str | None) -> Path:
    """Write comparison.html, in `destination` or else in the working directory. Return its path."""
    if len(folders) > COLOURS:
        raise UserError(f"One page compares up to {COLOURS} runs, and these are {len(folders)}. Name fewer.")
    roots = [Path(folder).resolve() for folder in folders]
    common = os.path.commonpath([root.parent for root in roots])
    runs = [
        _Run(str(root.relative_to(common)), f"run{n}", read_model_dir(folder), params_as_text(ModelDir(root)))
        for n, (folder, root) in enumerate(zip(folders, roots, strict=True))
    ]
    content = tag("article", _results(runs), _params(runs), tag("div.columns", *_charts(runs)))
    path = Path(destination or ".", "comparison.html").absolute()
    page = whole_page(f"A comparison of {len(runs)} runs", [], [content], common)
    replace_text(path, page, remedy="Name a folder of your own with --path.")
    return path


def _header(runs: list[_Run]) -> list[str]:
    return ["", *(tag("span", tag(f"i.key.{run.style}"), run.name) for run in runs)]


def _metric_names(runs: list[_Run]) -> list[str]:
    names = {name for run in runs for name in run.curves("eval").by_tag}
    return sorted(names, key=lambda name: (name != "loss", name))


def _results(runs: list[_Run]) -> Markup:
    def last(points: Points | None) -> str:
        return number(points[max(points)]) if points else ""

    records = [next(iter(run.modes.values())).record for run in runs]
    rows = [
        ["Outcome", *(record.outcome for record in records)],
        ["Step", *("" if record.step is None else f"{record.step:,}" for record in records)],
        [
            "Samples a second",
            *(number(r.performance.samples_per_sec) if r.performance else "" for r in records),
        ],
        ["Training loss", *(last(run.curves("train").by_tag.get("loss")) for run in runs)],
    ]
    for name in _metric_names(runs):
        curves = [run.curves("eval").by_tag.get(name) for run in runs]
        rows.append([f"Evaluation: {name}", *map(last, curves)])
    rows.append(["Best checkpoint", *map(_best, runs)])
    shown = [row for row in rows if any(row[1:])]
    return cards.card("results", "Final results", "measured", table(_header(runs), shown))


def _best(run: _Run) -> str:
    best = run.modes["train"].record.best if "train" in run.modes else None
    return f"{best.metric} {number(best.value)} at step {best.step:,}" if best else ""


def _params(runs: list[_Run]) -> Markup:
    keys = dict.fromkeys(key for run in runs for key in run.params if key not in _ONLY_PLACES)
    rows = [[layer_name(key), *(run.params.get(key, "not set") for run in runs)] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    content = table(_header(runs), differing) if differing else tag("p.note", "The params are the same.")
    return tag("section.card.params", tag("h3", "Params that differ"), content)


def _charts(runs: list[_Run]) -> Iterator[Markup]:
    wanted = [("Training loss", "train", "loss")]
    wanted += [(f"Evaluation: {name}", "eval", name) for name in _metric_names(runs)]
    charts = {title: [run.curves(mode).by_tag.get(name, {}) for run in runs] for title, mode, name in wanted}
    charts["Learning rate"] = [
        next(iter(cards.learning_rates(run.curves("train")).values()), {}) for run in runs
    ]
    for title, curves in charts.items():
        if any(curves):
            lines = [Series(run.name, run.style, points) for run, points in zip(runs, curves, strict=True)]
            yield cards.card(
                "curve", title, "measured", line_chart(lines, [], from_zero=title == "Learning rate")
            )
