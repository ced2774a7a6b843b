"""The user's code that a run calls after a step, after an evaluation and at its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from csrun.errors import UserError
from csrun.user_input.messages import did_you_mean

EVENTS = ("on_step_end", "on_evaluation_end", "on_run_end")


@dataclass
class Run:
    """What a callback sees. The model and the optimizer are the real ones, and it may change them."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None  # None unless the run trains
    scheduler: Any
    model_dir: Path
    step: int = 0  # the number of updates so far
    is_stopping: bool = False

    def stop(self) -> None:
        """End training after this step. The run saves a checkpoint, and exits with status 0."""
        self.is_stopping = True


class Callback:
    """Override the methods that you need. With `state_dict` and `load_state_dict`, it is checkpointed too.

    Example:
        class StopWhenGood(Callback):
            def on_evaluation_end(self, run, metrics):
                if metrics["loss"] < 0.1:
                    run.stop()
    """

    def on_step_end(self, run: Run, metrics: dict[str, float]) -> None:
        """`metrics` has the step's `loss`, and the model's summaries."""

    def on_evaluation_end(self, run: Run, metrics: dict[str, float]) -> None:
        """`metrics` has the evaluation's `loss`, and the model's summaries and metrics."""

    def on_run_end(self, run: Run, results: dict[str, Any]) -> None:
        """Called after a run that succeeds. docs/own-training-code.md lists the results."""


def handlers_of(callbacks: Sequence[Any], event: str) -> list[Any]:
    """Return the methods for this event, without those that are only inherited from `Callback`."""
    methods = (getattr(callback, event, None) for callback in callbacks)
    return [
        each for each in methods if each and getattr(each, "__func__", None) is not getattr(Callback, event)
    ]


def check_callbacks(callbacks: Any) -> None:
    if not isinstance(callbacks, list | tuple):
        raise UserError(f"callbacks should be a list, not {type(callbacks).__name__}.")
    for callback in callbacks:
        if isinstance(callback, type):
            raise UserError(f"callbacks holds the class {callback.__name__}. Pass an instance of it.")
        name = getattr(callback, "__name__", type(callback).__name__)
        if unknown := [
            key
            for key in dir(callback)
            if key.startswith("on_") and key not in EVENTS and callable(getattr(callback, key))
        ]:
            raise UserError(
                f"csrun would never call {name}.{unknown[0]}.{did_you_mean(unknown[0], EVENTS)} "
                f"It calls {', '.join(EVENTS)}."
            )
        if hasattr(callback, "state_dict") and not hasattr(callback, "load_state_dict"):
            raise UserError(f"{name} has state_dict, so it needs load_state_dict too, for a resumed run.")
        if not any(hasattr(callback, event) for event in EVENTS):
            raise UserError(f"The callback {name} should be an object with any of {', '.join(EVENTS)}.")
