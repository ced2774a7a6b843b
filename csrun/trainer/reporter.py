"""Turns the results of steps into log lines, TensorBoard events, performance figures and the report."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from csrun.config.runconfig import RunConfig
from csrun.executors.interface import Executor, Measurements, StepResult
from csrun.model_api.metrics import Metric
from csrun.optim.update_rule import UpdateRule
from csrun.results.diagnosis import COMPILE_ADVICE, INPUT_ADVICE
from csrun.results.evaluations import record_evaluation
from csrun.results.events import EventFile
from csrun.results.model_dir import ModelDir
from csrun.results.performance import Performance
from csrun.results.run_record import RunRecord
from csrun.trainer.report_keeper import ReportKeeper

log = logging.getLogger(__name__)

NOTICEABLE_SECONDS = 1.0


class ThroughputMeter:
    """Counts the steps, samples and seconds of one training run or one evaluation."""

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
        """Leave the time inside the block out of the throughput."""
        start, saving_time = time.perf_counter(), self._saving_time
        yield
        self._origin += time.perf_counter() - start
        self._saving_time = saving_time

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Count the time inside the block as spent on checkpoints."""
        start = time.perf_counter()
        yield
        self._saving_time += time.perf_counter() - start

    def log_step(self, step: int, loss: float) -> dict[str, float]:
        """Log the step, and return its throughput figures by their TensorBoard tags."""
        samples, seconds = self._logged
        self._logged = (self.samples, self.seconds)
        throughput = (self.samples - samples) / (self.seconds - seconds)
        mean_throughput = self.samples / self.seconds
        log.info(
            f"| {self.mode.title()} Device={self.device}, Step={step}, Loss={loss:.5f}, "
            f"Rate={throughput:.2f} samples/sec, GlobalRate={mean_throughput:.2f} samples/sec"
        )
        return {
            "local_samples_per_sec": throughput,
            "avg_samples_per_sec": mean_throughput,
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
    """Writes a run's log lines, TensorBoard events, performance.json and report."""

    def __init__(self, run: RunConfig, device: str, metrics: list[Metric]) -> None:
        self.config, self.device, self.metrics = run, device, metrics
        self.summaries: dict[str, float] = {}  # the latest value of each `scalar_summary`
        self.summary_rows: dict[str, str] = {}
        self.report = ReportKeeper(run)
        self._events: dict[str, EventFile] = {}

    def meter(self, mode: str) -> ThroughputMeter:
        return ThroughputMeter(mode, self.device, self.report.refresh_if_due)

    @contextmanager
    def tracking(self, meter: ThroughputMeter, executor: Executor, first_step: int) -> Iterator[None]:
        """Inside the block, the report shows the figures of this meter and this executor."""

        def record() -> RunRecord:
            measured = executor.measurements()
            return RunRecord(
                meter.mode,
                step=first_step + meter.steps if meter.mode == "train" else first_step,
                performance=meter.performance(measured) if meter.steps else None,
                compiled=measured.compiled,
                timeline=measured.timeline,
            )

        with self.report.tracking(meter.mode, record):
            with meter.paused():
                self.report.refresh_if_due()
            yield

    def start_new_event_files(self) -> None:
        """TensorBoard expects the steps in one file to increase, but a restart repeats some."""
        self._events.clear()

    def log_training_step(
        self, meter: ThroughputMeter, step: int, result: StepResult, update: UpdateRule
    ) -> None:
        scalars = {**self.summaries, "loss": result.loss, **meter.log_step(step, result.loss)}
        scalars |= {f"lr/{group}": lr for group, lr in enumerate(update.learning_rates(step - 1))}
        norms = {
            "model_wise_grad_norm": result.gradient_norm,
            "model_wise_params_norm": result.parameter_norm,
        }
        scalars |= {tag: norm for tag, norm in norms.items() if norm is not None}
        self._add_scalars("train", step, scalars)
        self.reset_metrics()

    def log_evaluation(self, step: int, samples: int, means: dict[str, float]) -> dict[str, float]:
        """`means` has the loss and the model's summaries, averaged over the samples. Return all values."""
        summaries = {name: value for name, value in means.items() if name != "loss"}
        for name, value in summaries.items():
            log.info("Metric: %s = %s", name, value)
        metrics = summaries | self._metric_values()
        log.info("Avg Eval Loss: %s", means["loss"])
        self._add_scalars("eval", step, means | metrics)
        self.reset_metrics()
        self.summary_rows["Evaluated"] = f"step {step:,}, loss {means['loss']:.5f}"
        self.summary_rows |= {name: f"{value:.5g}" for name, value in metrics.items()}
        record_evaluation(
            ModelDir(self.config.model_dir), step, samples, means | metrics, rewinds=self.config.trains
        )
        return means | metrics

    def _add_scalars(self, mode: str, step: int, scalars: Mapping[str, float]) -> None:
        if mode not in self._events:
            self._events[mode] = EventFile(
                ModelDir(self.config.summary_dir or self.config.model_dir).folder(mode)
            )
        kept = {tag: value for tag, value in scalars.items() if self.config.save_losses or tag != "loss"}
        self._events[mode].add_scalars(step, kept)

    def reset_metrics(self) -> None:
        self.summaries.clear()
        for metric in self.metrics:
            metric.reset()

    def _metric_values(self) -> dict[str, float]:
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

    def finish(self, meter: ThroughputMeter, measured: Measurements) -> None:
        performance = meter.performance(measured)
        performance.write(ModelDir(self.config.model_dir))
        log.info("Processed %d sample(s) in %.3f seconds.", performance.total_samples, performance.total_time)
        self.summary_rows[f"{meter.mode.title()} speed"] = (
            f"{performance.samples_per_sec:,.1f} samples/s, measured on {self.device}"
        )
        if skipped := performance.skipped_token_share:
            log.info("Skipping dead tokens saved %.0f%% of the arithmetic.", 100 * skipped)
        if performance.suspected_input_bottleneck and performance.input_wait_time > NOTICEABLE_SECONDS:
            share = min(performance.input_wait_time / performance.total_time, 1)
            self.summary_rows[f"{meter.mode.title()} input"] = advice = (
                f"{share:.0%} of the time went to waiting for batches. {INPUT_ADVICE.replace('`', '')}"
            )
            log.info(advice)
        if performance.suspected_compile_bottleneck and performance.compile_wait_time > NOTICEABLE_SECONDS:
            self.summary_rows[f"{meter.mode.title()} compiles"] = advice = (
                f"{performance.compile_wait_share:.0%} of the time went to compiling for new shapes of "
                f"batch. {COMPILE_ADVICE.replace('`', '')}"
            )
            log.info(advice)
