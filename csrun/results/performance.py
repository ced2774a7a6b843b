"""performance.json: what one run measured."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from csrun.results.model_dir import ModelDir, replace_text

VERSION = 1
BOTTLENECK_SHARE = 0.25  # a wait that takes this fraction of the time counts as a bottleneck


@dataclass(frozen=True)
class Performance:
    """The content of performance.json. Times are in seconds."""

    mode: str
    device: str
    total_steps: int
    total_samples: int
    total_time: float
    compile_time: float
    programming_time: float
    input_wait_time: float
    est_samples_per_sec: float | None
    details: dict[str, Any] = field(default_factory=dict)
    checkpoint_time: float = 0.0  # included in `total_time`
    compile_wait_time: float = 0.0  # spent waiting for new batch shapes to compile; not in `total_time`

    @property
    def samples_per_sec(self) -> float:
        return self.total_samples / self.total_time if self.total_time > 0 else 0.0

    @property
    def suspected_input_bottleneck(self) -> bool:
        return self.input_wait_time > BOTTLENECK_SHARE * self.total_time

    @property
    def compile_wait_share(self) -> float:
        """The fraction of the time, from the first step to the last, spent waiting for the compiler."""
        waited = self.compile_wait_time
        return waited / (self.total_time + waited) if waited else 0.0

    @property
    def suspected_compile_bottleneck(self) -> bool:
        return self.compile_wait_share > BOTTLENECK_SHARE

    @property
    def is_eager(self) -> bool:
        """Whether a run on CSX fell back to plain PyTorch for every step."""
        return self.details.get("execution_strategy") == "eager"

    @property
    def skipped_token_share(self) -> float:
        return float(self.details.get("skipped_token_share", 0.0))

    @property
    def busy_shares(self) -> tuple[float, ...]:
        """The fraction of the time that each stage worked. Empty until the stages report their totals."""
        times = [(stage["busy_time"], stage["waiting_time"]) for stage in self.details.get("stages", [])]
        return tuple(busy / (busy + waiting) if busy > 0 else 0.0 for busy, waiting in times)

    def write(self, model_dir: ModelDir) -> None:
        """Write the file, and a copy in the mode's folder so that evaluation does not erase training's."""
        record = {"version": VERSION, **asdict(self)}
        record["samples_per_sec"] = self.samples_per_sec
        record["suspected_input_bottleneck"] = self.suspected_input_bottleneck
        record["suspected_compile_bottleneck"] = self.suspected_compile_bottleneck
        record.update(record.pop("details"))
        text = json.dumps(record, indent=2) + "\n"
        latest = model_dir.performance
        replace_text(latest, text)
        replace_text(model_dir.folder(self.mode) / latest.name, text)
        link = model_dir.root / latest.name
        if not link.is_symlink():
            replace_text(link, text)  # this copy remains if the file system has no symlinks
            with suppress(OSError):
                temporary = link.with_name(f".{link.name}.link")
                temporary.symlink_to(latest.relative_to(model_dir.root))
                temporary.replace(link)
