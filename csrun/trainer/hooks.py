"""What follows a step or an evaluation: the user's scheduler and callbacks, and the best checkpoint."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from csrun import checkpoint
from csrun.checkpoint.restoring import SavedState
from csrun.checkpoint.training_state import TrainingState
from csrun.config.runconfig import RunConfig
from csrun.data.batch_source import CALLBACK_SEED, seed_generators
from csrun.errors import UserError
from csrun.model_api.callbacks import Run, handlers_of
from csrun.model_api.model_state import set_mode
from csrun.results.model_dir import ModelDir
from csrun.results.run_record import Best
from csrun.trainer.best import BestMetric
from csrun.trainer.callback_changes import CallbackChanges

log = logging.getLogger(__name__)


class Hooks:
    """Create this before restoring `state`, since it adds parts to what a checkpoint holds."""

    def __init__(
        self, config: RunConfig, state: TrainingState, scheduler: Any, callbacks: Sequence[Any]
    ) -> None:
        self._config, self._state, self._scheduler = config, state, scheduler
        self._step_handlers = handlers_of(callbacks, "on_step_end")
        self._evaluation_handlers = handlers_of(callbacks, "on_evaluation_end")
        self._end_handlers = handlers_of(callbacks, "on_run_end")
        self._run = Run(state.model, state.optimizer, scheduler, config.model_dir)
        self._best, self._best_path = BestMetric(config), ModelDir(config.model_dir).best_checkpoint
        self._keeps_best = config.keeps_best and config.trains
        self._is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        self._evaluation: dict[str, float] = {}  # the latest
        self._has_checked_state = False
        if self._is_plateau and not config.only_checks:
            self._check_plateau()
        if scheduler:
            state.parts[f"scheduler {type(scheduler).__name__}"] = scheduler
        self._changes = None
        if state.optimizer and self.has_callbacks_in_training:
            self._changes = state.parts["freezing"] = CallbackChanges(state.model, state.optimizer)
        if self._keeps_best:
            state.parts["best"] = self._best
        for number, callback in enumerate(each for each in callbacks if hasattr(each, "state_dict")):
            state.parts[f"callback {number}: {type(callback).__name__}"] = callback

    @property
    def has_callbacks_in_training(self) -> bool:
        return bool(self._step_handlers or self._evaluation_handlers)

    @property
    def lockstep_reason(self) -> str | None:
        """Free-running stages would not see what these change."""
        if self.has_callbacks_in_training:
            return "The run has callbacks."
        return "The run has its own scheduler." if self._scheduler else None

    @property
    def follows_evaluations(self) -> bool:
        """Whether an evaluation can change how training goes on."""
        return self._keeps_best or self._is_plateau or bool(self._evaluation_handlers)

    @property
    def wants_to_stop(self) -> bool:
        return self._run.is_stopping or self._best.has_lost_patience

    @property
    def has_callback_stopped(self) -> bool:
        return self._run.is_stopping

    @property
    def stop_reason(self) -> str:
        if self._run.is_stopping:
            return "a callback asked for it"
        return f"{self._best.name} has not improved in {self._config.early_stopping_patience} evaluation(s)"

    def after_restore(self) -> None:
        if not self._best_path.exists():  # as when the checkpoint is from another model_dir
            self._best.value = None

    def after_step(self, loss: float, summaries: dict[str, float]) -> None:
        if self._scheduler and not self._is_plateau:
            self._scheduler.step()
        if self._step_handlers:
            self._call(self._step_handlers, {**summaries, "loss": loss})
        if not self._has_checked_state and self._config.checkpoint_steps != 0:
            self._has_checked_state = True
            checkpoint.check_savable(self._state.own_entries())  # now, and not after hours of training

    def after_evaluation(self, metrics: dict[str, float]) -> None:
        state = self._state
        self._evaluation, state.evaluated_step = metrics, state.step
        if self._is_plateau:
            self._scheduler.step(self._best.read(metrics))
        is_best = self._keeps_best and self._best.update(state.step, self._best.read(metrics))
        if is_best and self._beats_saved_best():
            checkpoint.save(state.to_checkpoint(), self._best_path)
            log.info(
                "The best %s so far is %.5g. Saved %s", self._best.name, self._best.value, self._best_path
            )
        self._call(self._evaluation_handlers, metrics)

    def after_run(self, loss: float | None, last_checkpoint: Path | None) -> None:
        results = {
            "step": self._state.step,
            "train_loss": loss,
            "eval": self._evaluation,
            "checkpoint": last_checkpoint,
            "best": self.best and asdict(self.best) | {"checkpoint": self._best_path},
            "stopped_early": self.wants_to_stop,
        }
        self._call(self._end_handlers, results)

    @property
    def best(self) -> Best | None:
        best = self._best
        return None if best.value is None else Best(best.name, best.value, best.step)

    def _call(self, handlers: list[Any], argument: dict[str, Any]) -> None:
        if not handlers:
            return
        state, was_training = self._state, self._state.model.training
        self._run.step = state.step
        # The executors leave the generators in different states.
        seed_generators(state.seed, state.step, state.evaluated_step == state.step, CALLBACK_SEED)
        with self._changes.noting() if self._changes else nullcontext():
            for handler in handlers:
                handler(self._run, dict(argument))
        if was_training and not state.model.training:  # as after a callback that generates samples
            set_mode(state.model, True)

    def _beats_saved_best(self) -> bool:
        """The file may be from after the checkpoint that this run resumed, and so hold a better value."""
        saved = BestMetric(self._config)
        if self._state.is_resumed:
            with suppress(UserError, LookupError, TypeError):
                content = SavedState(checkpoint.load_lazily(self._best_path), self._best_path)
                saved.load_state_dict(content.part("best"))
        assert self._best.value is not None
        return self._best.improves(self._best.value, saved.value)

    def _check_plateau(self) -> None:
        if not self._config.evaluates:
            raise UserError("ReduceLROnPlateau follows the evaluations. Use --mode train_and_eval.")
        if (self._scheduler.mode == "max") != self._config.best_is_highest:
            raise UserError(
                f"ReduceLROnPlateau has mode={self._scheduler.mode!r}, which does not suit the evaluation's "
                f"{self._best.name}. Change it, or name another runconfig.best_metric."
            )
