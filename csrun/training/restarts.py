"""Going on after a worker has died or stalled."""

import gc
import logging
from collections.abc import Callable

from csrun.engine.processes import WorkerLost
from csrun.training.run_config import RunConfig

log = logging.getLogger(__name__)


class Restarts:
    """One allowance for a run's training and all its evaluations."""

    def __init__(self, allowed: int) -> None:
        self._allowed, self._used = allowed, 0

    def run(self, attempt: Callable[[], None]) -> None:
        while True:
            try:
                return attempt()
            except WorkerLost as loss:
                if self._used == self._allowed:
                    raise
                self._used += 1
                log.warning(f"{loss}\nStarting again: restart {self._used} of {self._allowed}.")
            gc.collect()  # the old model must go before the new one is built


def going_on(run: RunConfig, last_step: int) -> RunConfig:
    """The settings for resuming from a checkpoint of this very run, and ending where it would have."""
    ends = {"max_steps": last_step, "num_steps": None}
    whole = {"is_pretrained_checkpoint": False, "load_checkpoint_states": None}
    return run.model_copy(update=ends | whole)
