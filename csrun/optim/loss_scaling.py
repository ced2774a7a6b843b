"""Loss scaling, which keeps small gradients from rounding to zero in float16."""

import logging
import math

import torch

from csrun.errors import UserError
from csrun.optim.config import OptimizerConfig

log = logging.getLogger(__name__)

DEFAULTS = {
    "initial_loss_scale": 2.0**15,
    "steps_per_increase": 2000,
    "min_loss_scale": 2.0**-14,
    "max_loss_scale": 2.0**64,
}


class LossScaler(torch.amp.GradScaler):
    """A GradScaler whose scale stays between a minimum and a maximum. For a fixed scale the two are equal."""

    def __init__(self, config: OptimizerConfig | None, device: str) -> None:
        keys = {"loss_scaling_factor", *DEFAULTS}
        given = config.model_dump(include=keys, exclude_none=True) if config else {}
        for key, value in given.items():
            if not isinstance(value, str) and not 0 < value < math.inf:
                raise UserError(f"optimizer.{key} is {value}, but it should be a finite number above 0.")
        settings = DEFAULTS | given
        self._min_scale, self._max_scale = settings["min_loss_scale"], settings["max_loss_scale"]
        if config and isinstance(config.loss_scaling_factor, float):
            self._min_scale = self._max_scale = config.loss_scaling_factor
        if self._min_scale > self._max_scale:
            raise UserError(
                f"optimizer.min_loss_scale is above max_loss_scale ({self._max_scale:g}). Lower it."
            )
        initial = self._clamp(settings["initial_loss_scale"])
        if initial > torch.finfo(torch.float32).max:
            key = next(key for key, value in given.items() if value == initial)
            raise UserError(f"optimizer.{key} is {initial:g}, but it should be at most 3.4e+38.")
        interval = min(settings["steps_per_increase"], 2**31 - 1)  # torch counts the steps in an int32
        super().__init__(device, initial, growth_interval=int(interval))

    def step_and_adapt(self, optimizer: torch.optim.Optimizer) -> None:
        """Update the weights unless a gradient has overflowed, and then adjust the scale."""
        before = self.get_scale()
        self.step(optimizer)
        self.update()
        after = self.get_scale()
        was_at_minimum = before <= self._min_scale or math.isclose(before, self._min_scale, rel_tol=1e-6)
        if after < before and was_at_minimum:
            log.warning(
                "An update was skipped: gradients overflow float16 at the lowest loss scale allowed, %g. "
                "If this goes on, lower optimizer.loss_scaling_factor or min_loss_scale.",
                before,
            )
        self.update(self._clamp(after))

    def resume(self, scale: float, good_steps: int) -> None:
        """Restore the scale and the steps since the last overflow. The settings come from the params."""
        good_steps = min(good_steps, self.get_growth_interval() - 1)
        running = {"scale": self._clamp(scale), "_growth_tracker": good_steps}
        self.load_state_dict(self.state_dict() | running)

    def _clamp(self, scale: float) -> float:
        return float(min(max(self._min_scale, scale), self._max_scale))
