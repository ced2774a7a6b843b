"""The training loop and the evaluation loop, the same for every executor."""

import logging
import math
from collections import Counter
from collections.abc import Callable

from csrun.engine.processes import WorkerLost
from csrun.errors import UserError
from csrun.state.training_state import TrainingState
from csrun.state.update import UpdateRule
from csrun.training.checkpoints import CheckpointWriter
from csrun.training.console import ProgressBar
from csrun.training.executor import Executor, Rewindable, StepResult
from csrun.training.exits import Terminated, on_sigterm, terminate
from csrun.training.limits import Limits
from csrun.training.reporter import Reporter

log = logging.getLogger(__name__)

_ENDLESS = 2**62


class TrainingLoop:
    """The executor runs freely through each stretch of steps between checkpoints and evaluations."""

    def __init__(
        self,
        executor: Executor,
        state: TrainingState,
        update: UpdateRule,
        limits: Limits,
        reporter: Reporter,
        writer: CheckpointWriter,
    ) -> None:
        self._executor, self._state, self._update = executor, state, update
        self._limits, self._reporter, self._run = limits, reporter, reporter.run
        self._writer = writer
        self._bar = ProgressBar("Training", state.step, limits.last_step)
        self._meter = reporter.meter("train")
        self._loss = 0.0
        self._terminated = False

    def run(self, evaluate: Callable[[], None] | None = None, *, save_first: bool = False) -> None:
        state = self._state
        try:
            with on_sigterm(self._stop), self._reporter.following(self._meter, self._executor, state.step):
                self._train(evaluate, save_first)
        except WorkerLost as loss:
            if self._terminated:  # a job that was told to stop must not be restarted
                log.warning(f"{loss}\nThe steps since the last checkpoint cannot be saved.")
                raise Terminated from None
            raise

        self._reporter.closing_rows["Trained to"] = f"step {state.step:,}, loss {self._loss:.5f}"
        if self._writer.written:
            self._reporter.closing_rows["Checkpoint"] = str(self._writer.written[-1])
        if not self._terminated:
            log.info("Training completed successfully!")
        if self._meter.steps:
            self._reporter.finish(self._meter, self._executor.measurements())
        if self._terminated:
            raise Terminated

    def _train(self, evaluate: Callable[[], None] | None, save_first: bool) -> None:
        state, limits = self._state, self._limits
        checkpoint_steps = self._run.checkpoint_steps
        if save_first:
            with self._meter.paused():
                self._save()
        while state.step < limits.last_step and not self._terminated:
            checkpoint_at = self._next_multiple(checkpoint_steps)
            evaluation_at = self._next_multiple(limits.eval_interval)
            self._run_until(min(checkpoint_at, evaluation_at))
            if state.step == checkpoint_at and checkpoint_steps != 0:
                self._save()
            if evaluate and state.step == evaluation_at and not self._terminated:
                self._evaluate(evaluate)
        if self._terminated and self._meter.steps:
            self._save()

    def _next_multiple(self, interval: int | None) -> int:
        interval = interval or _ENDLESS
        return min((self._state.step // interval + 1) * interval, self._limits.last_step)

    def _run_until(self, end: int) -> None:
        state, meter, bar = self._state, self._meter, self._bar
        log_at = self._next_multiple(self._run.log_steps)
        unlogged = None
        with bar:
            for result in self._executor.run(range(state.step, end)):
                state.step += 1
                state.position, self._loss, unlogged = result.position, result.loss, result
                meter.count(result)
                if not math.isfinite(result.loss) and self._run.check_loss_values:
                    raise self._writer.divergence(f"The loss at step {state.step} is {result.loss}")
                if state.step == log_at:
                    self._log(result)
                    log_at, unlogged = self._next_multiple(self._run.log_steps), None
                bar.show(state.step, result.loss)
        assert state.step == end or self._terminated, "the executor ended a stretch of training early"
        if unlogged and self._terminated:
            self._log(unlogged)

    def _log(self, result: StepResult) -> None:
        step = self._state.step
        scalars = {**self._reporter.summaries, "loss": result.loss, **self._meter.log_step(step, result.loss)}
        scalars |= {f"lr/{group}": rate for group, rate in enumerate(self._update.rates(step - 1))}
        norms = {
            "model_wise_grad_norm": result.gradient_norm,
            "model_wise_params_norm": result.parameter_norm,
        }
        scalars |= {tag: norm for tag, norm in norms.items() if norm is not None}
        self._reporter.add_scalars("train", step, scalars)
        self._reporter.forget_model_reports()

    def _save(self) -> None:
        if not math.isfinite(self._loss):
            log.warning("Not saving step %d: its loss is %s.", self._state.step, self._loss)
            return
        self._state.plan = self._executor.plan_record
        with self._meter.saving():
            self._writer.save(self._state)

    def _evaluate(self, evaluate: Callable[[], None]) -> None:
        # SIGTERM cuts an evaluation short at once: it changes no state, and the time to save may be short.
        try:
            with self._meter.paused(), on_sigterm(terminate):
                evaluate()
        except Terminated:
            self._terminated = True
        except Exception:
            if self._run.checkpoint_steps != 0:
                self._save()  # a fault in evaluation should not cost the training before it
            raise

    def _stop(self) -> None:
        self._terminated = True
        self._executor.stop_early()


class Evaluator:
    """Evaluates one model again and again, on the same programs and workers while that is possible."""

    def __init__(self, start: Callable[[], Executor], length: int | None, reporter: Reporter) -> None:
        self._start, self._length, self._reporter = start, length, reporter
        self._executor: Executor | None = None

    def run(self, global_step: int) -> None:
        self._reporter.forget_model_reports()
        try:
            executor = self._executor
            if not (isinstance(executor, Rewindable) and executor.rewind()):
                self.close()
                executor = self._executor = self._start()
            _evaluate(executor, global_step, self._length, self._reporter)
        except BaseException:
            self.close()
            raise
        if not isinstance(executor, Rewindable):
            self.close()

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.close()


def _evaluate(executor: Executor, global_step: int, length: int | None, reporter: Reporter) -> None:
    """Go once through the data, of `length` batches if that is known, and report at `global_step`."""
    run = reporter.run
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    total = min(filter(None, [run.eval_steps, length]), default=None)
    meter = reporter.meter("eval")
    with reporter.following(meter, executor, global_step), ProgressBar("Evaluating", 0, total) as bar:
        for result in executor.run(range(run.eval_steps or _ENDLESS)):
            meter.count(result)
            if not math.isfinite(result.loss) and run.check_loss_values:
                raise UserError(
                    f"The loss of evaluation batch {meter.steps} is {result.loss}. Check the data and the "
                    "checkpoint, or set runconfig.check_loss_values to false."
                )
            scalars = {**reporter.summaries, "loss": result.loss}
            sums.update(scalars)
            counts.update(scalars.keys())
            reporter.summaries.clear()
            if run.log_steps and meter.steps % run.log_steps == 0:
                meter.log_step(meter.steps, result.loss)
            bar.show(meter.steps, result.loss)
    if not run.log_steps or meter.steps % run.log_steps:
        meter.log_step(meter.steps, result.loss)
    if run.eval_steps and meter.steps < run.eval_steps:
        log.info("eval_steps is %d, but the data ends after %d batches.", run.eval_steps, meter.steps)

    means = {tag: sums[tag] / counts[tag] for tag in sums}
    metrics = reporter.metric_values()
    log.info("Avg Eval Loss: %s", means["loss"])
    reporter.add_scalars("eval", global_step, means | metrics)
    reporter.forget_model_reports()
    reporter.closing_rows["Evaluated"] = f"step {global_step:,}, loss {means['loss']:.5f}"
    reporter.closing_rows |= {name: f"{value:.5g}" for name, value in metrics.items()}
    log.info("Evaluation completed successfully!")
    reporter.finish(meter, executor.measurements())
