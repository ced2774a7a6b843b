"""Turns the results of steps into log lines, TensorBoard events, performance figures and the report."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from csrun.results.diagnosis import COMPILE_ADVICE, INPUT_ADVICE
from csrun.results.events import EventFile
from csrun.results.model_dir import ModelDir
from csrun.results.performance import Performance
from csrun.results.run_record import RunRecord
from csrun.state.metrics import Metric
from csrun.training.executor import Executor, Measurements, StepResult
from csrun.training.report_keeper import ReportKeeper
from csrun.training.run_config import RunConfig

log = logging.getLogger(__name__)

NOTICEABLE_SECONDS = 1.0


class Meter:
    """The steps, samples and time of one stream of training or evaluation."""

    def __init__(self, mode: str, device: str, after_step: Callable[[], None]) -> None:
        self.mode, self.device, self._after_step = mode, device, after_step
        self.steps = self.samples = 0
        self.seconds = self._checkpoint_time = 0.0  # up to the latest step
        self._saving_time = 0.0
        self._origin = time.perf_counter()
        self._logged = (0, 0.0)

    def count(self, result: StepResult) -> None:
        self.steps += 1
        self.samples += result.samples
        self.seconds = result.ended - self._origin
        self._checkpoint_time = self._saving_time
        self._after_step()

    @contextmanager
    def paused(self) -> Iterator[None]:
        start, saving_time = time.perf_counter(), self._saving_time
        yield
        self._origin += time.perf_counter() - start
        self._saving_time = saving_time

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._saving_time += time.perf_counter() - start

    def log_step(self, step: int, loss: float) -> dict[str, float]:
        """Write the step's line, and return the rates in it under their TensorBoard tags."""
        samples, seconds = self._logged
        self._logged = (self.samples, self.seconds)
        rate = (self.samples - samples) / (self.seconds - seconds)
        global_rate = self.samples / self.seconds
        log.info(
            f"| {self.mode.title()} Device={self.device}, Step={step}, Loss={loss:.5f}, "
            f"Rate={rate:.2f} samples/sec, GlobalRate={global_rate:.2f} samples/sec"
        )
        return {
            "local_samples_per_sec": rate,
            "avg_samples_per_sec": global_rate,
            "avg_steps_per_sec": self.steps / self.seconds,
        }

    def performance(self, measured: Measurements) -> Performance:
        return Performance(
            mode=self.mode,
            device=self.device,
            total_steps=self.steps,
            total_samples=self.samples,
            total_time=max(self.seconds - measured.stalled_time, 0.0),
            compile_time=measured.compile_time,
            programming_time=measured.programming_time,
            input_wait_time=measured.input_wait_time,
            est_samples_per_sec=measured.est_samples_per_sec,
            details=measured.details,
            checkpoint_time=self._checkpoint_time,
            compile_wait_time=measured.stalled_time,
        )


class Reporter:
    """What the training and evaluation of one run share."""

    def __init__(self, run: RunConfig, device: str, metrics: list[Metric]) -> None:
        self.run, self.device, self.metrics = run, device, metrics
        self.summaries: dict[str, float] = {}  # the latest value of each `scalar_summary`
        self.closing_rows: dict[str, str] = {}
        self.report = ReportKeeper(run)
        self._events: dict[str, EventFile] = {}

    def meter(self, mode: str) -> Meter:
        return Meter(mode, self.device, self.report.refresh_if_due)

    @contextmanager
    def following(self, meter: Meter, executor: Executor, first_step: int) -> Iterator[None]:
        """Meanwhile the report shows what these have measured."""

        def record() -> RunRecord:
            measured = executor.measurements()
            return RunRecord(
                meter.mode,
                step=first_step + meter.steps * (meter.mode == "train"),
                performance=meter.performance(measured) if meter.steps else None,
                compiled=measured.compiled,
                timeline=measured.timeline,
            )

        with self.report.following(meter.mode, record):
            with meter.paused():
                self.report.refresh_if_due()
            yield

    def start_curves_anew(self) -> None:
        """Readers expect the steps in one event file to rise, and a restart goes back."""
        self._events.clear()

    def add_scalars(self, mode: str, step: int, scalars: Mapping[str, float]) -> None:
        if mode not in self._events:
            self._events[mode] = EventFile(ModelDir(self.run.summary_dir or self.run.model_dir).folder(mode))
        kept = {tag: value for tag, value in scalars.items() if self.run.save_losses or tag != "loss"}
        self._events[mode].add_scalars(step, kept)

    def forget_model_reports(self) -> None:
        self.summaries.clear()
        for metric in self.metrics:
            metric.reset()

    def metric_values(self) -> dict[str, float]:
        """Log each metric that the model called, and return those that are single numbers."""
        values: dict[str, Any] = {}
        for metric in self.metrics:
            if metric.num_updates:
                value = metric.compute()
                parts = value.items() if isinstance(value, Mapping) else [(None, value)]
                values |= {
                    metric.name if key is None else f"{metric.name}/{key}": part for key, part in parts
                }
        numbers = {}
        for name, value in values.items():
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[name] = float(value)
            log.info("Metric: %s = %s", name, numbers.get(name, value))
        return numbers

    def finish(self, meter: Meter, measured: Measurements) -> None:
        performance = meter.performance(measured)
        performance.write(ModelDir(self.run.model_dir))
        log.info("Processed %d sample(s) in %.3f seconds.", performance.total_samples, performance.total_time)
        self.closing_rows[f"{meter.mode.title()} speed"] = (
            f"{performance.samples_per_sec:,.1f} samples/s, measured on {self.device}"
        )
        if skipped := performance.skipped_token_share:
            log.info("Skipping dead tokens saved %.0f%% of the arithmetic.", 100 * skipped)
        if performance.suspected_input_bottleneck and performance.input_wait_time > NOTICEABLE_SECONDS:
            share = min(performance.input_wait_time / performance.total_time, 1)
            self.closing_rows[f"{meter.mode.title()} input"] = advice = (
                f"{share:.0%} of the time went to waiting for batches. {INPUT_ADVICE.replace('`', '')}"
            )
            log.info(advice)
        if performance.suspected_compile_bottleneck and performance.compile_wait_time > NOTICEABLE_SECONDS:
            self.closing_rows[f"{meter.mode.title()} compiles"] = advice = (
                f"{performance.compile_wait_share:.0%} of the time went to compiling for new shapes of "
                f"batch. {COMPILE_ADVICE.replace('`', '')}"
            )
            log.info(advice)
