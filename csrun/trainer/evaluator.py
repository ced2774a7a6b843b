"""The evaluation loop, which is the same for every executor."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable

from csrun.errors import UserError
from csrun.executors.interface import Executor, Rewindable
from csrun.trainer.console import ProgressBar
from csrun.trainer.reporter import Reporter

log = logging.getLogger(__name__)


class Evaluator:
    """Evaluates one model any number of times, and reuses the pipeline's programs and workers for that."""

    def __init__(
        self, start_executor: Callable[[], Executor], length: int | None, reporter: Reporter
    ) -> None:
        """`length` is the number of batches in the data, if that is known."""
        self._start_executor, self._length, self._reporter = start_executor, length, reporter
        self._executor: Executor | None = None

    def run(self, global_step: int, then: Callable[[dict[str, float]], None]) -> None:
        """Go through the data once, and report the loss and the metrics at `global_step`.

        The evaluation counts as finished only once `then` has dealt with them.
        """
        self._reporter.reset_metrics()
        try:
            executor = self._executor
            if not (isinstance(executor, Rewindable) and executor.rewind()):
                self.close()
                executor = self._executor = self._start_executor()
            self._evaluate(executor, global_step, then)
        except BaseException:
            self.close()
            raise
        if not isinstance(executor, Rewindable):
            self.close()

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.close()

    def _evaluate(
        self, executor: Executor, global_step: int, then: Callable[[dict[str, float]], None]
    ) -> None:
        reporter, config = self._reporter, self._reporter.config
        sums: Counter[str] = Counter()  # each batch is weighted by its samples
        counts: Counter[str] = Counter()
        total = min(filter(None, [config.eval_steps, self._length]), default=None)
        meter = reporter.meter("eval")
        with reporter.tracking(meter, executor, global_step), ProgressBar("Evaluating", 0, total) as bar:
            for result in executor.run(range(config.eval_steps or sys.maxsize // 2)):
                meter.count(result)
                if not math.isfinite(result.loss) and config.check_loss_values:
                    raise UserError(
                        f"The loss of evaluation batch {meter.steps} is {result.loss}. {result.fault}".strip()
                        + " Check the data and "
                        "the checkpoint, or set runconfig.check_loss_values to false."
                    )
                scalars = {**reporter.summaries, "loss": result.loss}
                sums.update({tag: value * result.samples for tag, value in scalars.items()})
                counts.update(dict.fromkeys(scalars, result.samples))
                reporter.summaries.clear()
                if config.log_steps and meter.steps % config.log_steps == 0:
                    meter.log_step(meter.steps, result.loss)
                bar.show(meter.steps, result.loss)
        if not config.log_steps or meter.steps % config.log_steps:
            meter.log_step(meter.steps, result.loss)
        if config.eval_steps and meter.steps < config.eval_steps:
            log.info("eval_steps is %d, but the data ends after %d batches.", config.eval_steps, meter.steps)
        metrics = reporter.log_evaluation(
            global_step, meter.samples, {tag: sums[tag] / counts[tag] for tag in sums}
        )
        log.info("Evaluation completed successfully!")
        reporter.finish(meter, executor.measurements())
        with reporter.tracking(meter, executor, global_step):
            then(metrics)
