"""Follows one metric over the evaluations, for the best checkpoint and for early stopping."""

import math
from collections.abc import Mapping
from typing import Any

from csrun.config.runconfig import RunConfig
from csrun.errors import UserError
from csrun.user_input.messages import unknown_key_hint


class BestMetric:
    """Its state is part of each checkpoint."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self.name = config, config.best_metric or "loss"
        self._sign = 1 if config.best_is_highest else -1
        self.value: float | None = None
        self.step = 0
        self._mark: float | None = None  # the value of the latest improvement that counted for patience
        self._num_stale = 0  # evaluations since then

    def read(self, metrics: Mapping[str, float]) -> float:
        for name, value in metrics.items():
            if _bare(name) == _bare(self.name):
                return value
        raise UserError(
            f"runconfig.best_metric is {self.name}, which the evaluation does not report."
            + unknown_key_hint(self.name, list(metrics))
        )

    def update(self, step: int, value: float) -> bool:
        """Return whether this is the best value so far."""
        self._num_stale += 1
        if self.improves(value, self._mark, self._config.early_stopping_min_delta):
            self._mark, self._num_stale = value, 0
        if is_best := self.improves(value, self.value):
            self.value, self.step = value, step
        return is_best

    def improves(self, value: float, on: float | None, by: float = 0.0) -> bool:
        return not math.isnan(value) and (on is None or self._sign * (value - on) > by)

    @property
    def has_lost_patience(self) -> bool:
        patience = self._config.early_stopping_patience
        return patience is not None and self._num_stale >= patience

    def state_dict(self) -> dict[str, Any]:
        progress = {"value": self.value, "step": self.step, "mark": self._mark, "num_stale": self._num_stale}
        return {"metric": [_bare(self.name), self._sign], **progress}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["metric"] == self.state_dict()["metric"]:  # otherwise the params have changed
            self.value, self.step = saved["value"], saved["step"]
            self._mark, self._num_stale = saved["mark"], saved["num_stale"]


def _bare(name: str) -> str:
    return name.lower().removeprefix("eval/").removeprefix("eval_")
