"""performance.json: what one run measured."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from csrun.results.model_dir import ModelDir, replace_text

VERSION = 1
INPUT_BOUND_SHARE = 0.25  # of the running time spent waiting for batches, or for their programs


@dataclass(frozen=True)
class Performance:
    """Times are seconds."""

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
    checkpoint_time: float = 0.0  # the part of `total_time`
    compile_wait_time: float = 0.0  # for new shapes of batch on the way; not part of `total_time`

    @property
    def samples_per_sec(self) -> float:
        return self.total_samples / self.total_time if self.total_time > 0 else 0.0

    @property
    def suspected_input_bottleneck(self) -> bool:
        return self.input_wait_time > INPUT_BOUND_SHARE * self.total_time

    @property
    def compile_wait_share(self) -> float:
        """Of the time from the first sample in to the last result out."""
        return self.compile_wait_time and self.compile_wait_time / (self.total_time + self.compile_wait_time)

    @property
    def suspected_compile_bottleneck(self) -> bool:
        return self.compile_wait_share > INPUT_BOUND_SHARE

    @property
    def skipped_token_share(self) -> float:
        return float(self.details.get("skipped_token_share", 0.0))

    @property
    def busy_shares(self) -> tuple[float, ...]:
        """Of each stage's time, if the stages have given their totals."""
        times = [(stage["busy_time"], stage["waiting_time"]) for stage in self.details.get("stages", [])]
        return tuple(busy / (busy + waiting) if busy > 0 else 0.0 for busy, waiting in times)

    def write(self, model_dir: ModelDir) -> None:
        """The mode's own folder gets a copy, so that evaluating does not erase the figures of training."""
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
            replace_text(link, text)  # stays, on a file system without links
            with suppress(OSError):
                partial = link.with_name(f".{link.name}.link")
                partial.symlink_to(latest.relative_to(model_dir.root))
                partial.replace(link)
