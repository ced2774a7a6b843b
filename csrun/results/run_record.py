"""last_run.json: what the report needs to know of a mode's latest run. It outlives the compile_dir."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from csrun.errors import UserError
from csrun.plan.plan import Plan
from csrun.results.model_dir import ModelDir, replace_text
from csrun.results.performance import Performance
from csrun.results.timeline import Timeline
from csrun.user_input.files import read_json
from csrun.user_input.yaml_file import read_yaml
from csrun.wafer.placement import Placement, placement_of

VERSION = 1
MODES = ("train", "eval")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, UserError)

Outcome = Literal["compiled", "running", "finished", "stopped", "failed", "unknown"]


@dataclass(frozen=True)
class Compiled:
    folder: str
    fabric: str
    plan: Plan

    def placement(self) -> Placement:
        return placement_of(self.plan, self.fabric)


@dataclass(frozen=True)
class RunRecord:
    mode: str
    outcome: Outcome = "running"
    time: float = 0.0  # when this was written
    error: str = ""
    summary_dir: str | None = None
    step: int | None = None  # the model's, after the latest batch
    performance: Performance | None = None
    compiled: Compiled | None = None
    timeline: Timeline | None = None
    figures_are_older: bool = False  # the run has made no step, so those of the run before are kept

    def write(self, model_dir: ModelDir) -> None:
        replace_text(model_dir.last_run(self.mode), json.dumps({"version": VERSION, **asdict(self)}) + "\n")


def read_run(model_dir: ModelDir, mode: str) -> RunRecord | None:
    """Without a record that this release can read, the other files tell most of it."""
    with suppress(*_UNREADABLE):
        content = read_json(model_dir.last_run(mode))
        if content["version"] == VERSION:
            return _adapter(RunRecord).validate_python(content)
    return _pieced_together(model_dir, mode)


def _pieced_together(model_dir: ModelDir, mode: str) -> RunRecord | None:
    performance, settings = None, _settings(model_dir, mode)
    path = model_dir.folder(mode) / model_dir.performance.name
    with suppress(*_UNREADABLE):
        content = read_json(path)
        details = {key: content[key] for key in content.keys() - {own.name for own in fields(Performance)}}
        performance = _adapter(Performance).validate_python({**content, "details": details})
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


def _settings(model_dir: ModelDir, mode: str) -> dict[str, str]:
    """Those of the saved params that are text."""
    with suppress(*_UNREADABLE):
        newest = max(model_dir.folder(mode).glob("params_*.yaml"), key=lambda path: path.stat().st_mtime)
        settings = dict(read_yaml(newest)["runconfig"])
        return {key: value for key, value in settings.items() if isinstance(value, str)}
    return {}


def _find_compiled(compile_dir: Path, mode: str, performance: Performance | None) -> Compiled | None:
    """A run's own is known by its prediction, which no two compiles share. With no run, take the newest."""
    found = {}
    with suppress(OSError):
        for folder in compile_dir.glob("cs_*"):
            with suppress(*_UNREADABLE):
                plan = Plan.from_record(read_json(folder / "plan.json"))
                fabric = read_json(folder / "placement.json")["fabric"]["name"]
                is_its_own = not performance or plan.est_samples_per_sec == performance.est_samples_per_sec
                if plan.mode == mode and is_its_own:
                    found[folder.stat().st_mtime] = Compiled(str(folder.absolute()), fabric, plan)
    return found[max(found)] if found else None


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
