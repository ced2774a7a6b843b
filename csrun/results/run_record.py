"""last_run.json: all that the report needs about a mode's latest run, so that it needs no compile_dir."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from csrun.errors import UserError
from csrun.plan.plan import Plan
from csrun.results.model_dir import ModelDir, replace_text
from csrun.results.performance import Performance
from csrun.results.saved_params import read_saved_params
from csrun.results.timeline import Timeline
from csrun.user_input.files import read_json
from csrun.wafer.placement import Placement, placement_of

VERSION = 1
MODES = ("train", "eval")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, UserError)

Outcome = Literal["compiled", "running", "finished", "stopped", "failed", "unknown"]


@dataclass(frozen=True)
class Compiled:
    """A run's plan, with its `cs_<hash>` folder and the name of the simulated fabric."""

    folder: str
    fabric: str
    plan: Plan

    def placement(self) -> Placement:
        return placement_of(self.plan, self.fabric)


@dataclass(frozen=True)
class Best:
    """The evaluation that the best checkpoint is from."""

    metric: str
    value: float
    step: int


@dataclass(frozen=True)
class RunRecord:
    mode: str
    outcome: Outcome = "running"
    time: float = 0.0  # when this was written
    error: str = ""
    summary_dir: str | None = None
    step: int | None = None  # the global step after the latest batch
    performance: Performance | None = None
    compiled: Compiled | None = None
    timeline: Timeline | None = None
    figures_are_older: bool = False  # this run has made no step, so the figures are the previous run's
    best: Best | None = None

    @property
    def plan(self) -> Plan | None:
        return self.compiled.plan if self.compiled else None

    def write(self, model_dir: ModelDir) -> None:
        replace_text(model_dir.last_run(self.mode), json.dumps({"version": VERSION, **asdict(self)}) + "\n")


def read_run(model_dir: ModelDir, mode: str) -> RunRecord | None:
    """Read last_run.json. If it is missing or unreadable, rebuild what the other files can tell."""
    with suppress(*_UNREADABLE):
        content = read_json(model_dir.last_run(mode))
        if content["version"] == VERSION:
            return TypeAdapter(RunRecord).validate_python(content)
    return _from_other_files(model_dir, mode)


def _from_other_files(model_dir: ModelDir, mode: str) -> RunRecord | None:
    performance, settings = None, _saved_runconfig(model_dir, mode)
    path = model_dir.folder(mode) / model_dir.performance.name
    with suppress(*_UNREADABLE):
        content = read_json(path)
        details = {key: content[key] for key in content.keys() - {own.name for own in fields(Performance)}}
        performance = TypeAdapter(Performance).validate_python({**content, "details": details})
    compiled = _find_compiled(Path(settings.get("compile_dir", model_dir.root)), mode, performance)
    outcome: Outcome = "unknown"
    if not performance:
        path = model_dir.log(mode)
    if not path.is_file():
        if not compiled:
            return None
        outcome, path = "compiled", Path(compiled.folder)
    time, summary_dir = path.stat().st_mtime, settings.get("summary_dir")
    return RunRecord(mode, outcome, time, summary_dir=summary_dir, performance=performance, compiled=compiled)


def _saved_runconfig(model_dir: ModelDir, mode: str) -> dict[str, str]:
    """The string values in `runconfig` of the newest saved params."""
    with suppress(*_UNREADABLE):
        settings = dict(read_saved_params(model_dir, mode)["runconfig"])
        return {key: value for key, value in settings.items() if isinstance(value, str)}
    return {}


def _find_compiled(compile_dir: Path, mode: str, performance: Performance | None) -> Compiled | None:
    """Find a run's compile by its predicted throughput, which is unique. With no run, take the newest."""
    found = {}
    with suppress(OSError):
        for folder in compile_dir.glob("cs_*"):
            with suppress(*_UNREADABLE):
                plan = Plan.from_record(read_json(folder / "plan.json"))
                fabric = read_json(folder / "placement.json")["fabric"]["name"]
                matches = not performance or plan.est_samples_per_sec == performance.est_samples_per_sec
                if plan.mode == mode and matches:
                    found[folder.stat().st_mtime] = Compiled(str(folder.absolute()), fabric, plan)
    return found[max(found)] if found else None
