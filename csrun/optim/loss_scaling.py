"""Loss scaling, which keeps small gradients from rounding to zero in float16."""

import logging
import math

import torch

from csrun.errors import UserError
from csrun.optim.config import OptimizerConfig
from csrun.optim.lr_schedules import LARGEST

log = logging.getLogger(__name__)

DEFAULTS = {
    "initial_loss_scale": 2.0**15,
    "steps_per_increase": 2000,
    "min_loss_scale": 2.0**-14,
    "max_loss_scale": 2.0**64,
}


class LossScaler(torch.amp.GradScaler):
    """torch's, kept between two bounds. For a fixed factor they are equal."""

    def __init__(self, config: OptimizerConfig | None, device: str) -> None:
        given = (
            config.model_dump(include={"loss_scaling_factor", *DEFAULTS}, exclude_none=True) if config else {}
        )
        for key, value in given.items():
            if not isinstance(value, str) and not 0 < value < math.inf:
                raise UserError(f"optimizer.{key} is {value}, but it should be a finite number above 0.")
        settings = DEFAULTS | given
        self._least, self._most = settings["min_loss_scale"], settings["max_loss_scale"]
        if config and isinstance(config.loss_scaling_factor, float):
            self._least = self._most = config.loss_scaling_factor
        if self._least > self._most:
            raise UserError(f"optimizer.min_loss_scale is above max_loss_scale ({self._most:g}). Lower it.")
        if (initial := self._bounded(settings["initial_loss_scale"])) > LARGEST:
            vast = [f"optimizer.{key}" for key, value in given.items() if value == initial]
            raise UserError(f"{vast[0]} is {initial:g}, but it should be at most {LARGEST:g}.")
        interval = min(settings["steps_per_increase"], 2**31 - 1)  # torch counts them in an int32
        super().__init__(device, initial, growth_interval=int(interval))

    def step_and_adapt(self, optimizer: torch.optim.Optimizer) -> None:
        """Update the weights, unless a gradient has overflowed."""
        before = self.get_scale()
        self.step(optimizer)
        self.update()
        after = self.get_scale()
        if after < before and (before <= self._least or math.isclose(before, self._least, rel_tol=1e-6)):
            log.warning(
                "An update was skipped: gradients overflow float16 at the lowest loss scale allowed, %g. "
                "If this goes on, lower optimizer.loss_scaling_factor or min_loss_scale.",
                before,
            )
        self.update(self._bounded(after))

    def resume(self, scale: float, good_steps: int) -> None:
        """Take the running state only: the settings always come from the params."""
        good_steps = min(good_steps, self.get_growth_interval() - 1)
        running = {"scale": self._bounded(scale), "_growth_tracker": good_steps}
        self.load_state_dict(self.state_dict() | running)

    def _bounded(self, scale: float) -> float:
        return float(min(max(self._least, scale), self._most))
