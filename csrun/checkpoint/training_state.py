"""All that a run needs in order to go on, and its form as the dict in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from csrun.data.batch_source import Position
from csrun.optim.loss_scaling import LossScaler

VERSION = 1  # of the `csrun` and `dataloader` entries; the others have the Model Zoo's layout


@dataclass
class TrainingState:
    """Random numbers follow from the seed and the step, so no generator's state is kept."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None
    seed: int
    step: int = 0
    schedule_offset: int = 0  # the schedule's own count of updates, less `step`
    position: Position = field(default_factory=Position)
    plan: dict[str, Any] | None = None
    scaler: LossScaler | None = None  # only for training in float16
    # Each tensor of a loaded optimizer state passes through this, and the optimizer keeps the result.
    place: Callable[[torch.Tensor], torch.Tensor] = torch.clone

    def to_checkpoint(self) -> dict[str, Any]:
        assert self.optimizer is not None
        names = {weight: name for name, weight in self.model.named_parameters()}
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        trained = [names.get(weight, "") for weight in weights]  # a model may have replaced one since
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "lr_scheduler": {"last_epoch": self.step + self.schedule_offset},
            "global_step": self.step,
            "dataloader": {"epoch": self.position.epoch, "batch": self.position.batch},
            "csrun": {"version": VERSION, "seed": self.seed, "plan": self.plan, "trained": trained},
            **({"grad_scaler": self.scaler.state_dict()} if self.scaler else {}),
        }

    def first_non_finite(self) -> str | None:
        """Name a ruined weight. What is not trained may be infinite on purpose, as masks are."""
        for name, tensor in [*self.model.named_parameters(), *self.model.named_buffers()]:
            ends = _extremes(tensor)
            if not ends.isfinite().all() if tensor.requires_grad else ends.isnan().any():
                return name
        return None


def _extremes(tensor: torch.Tensor) -> torch.Tensor:
    """A NaN or an infinity shows in the least or the greatest value, which need no memory to find."""
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or not tensor.numel():
        return torch.zeros(0)
    if tensor.layout is not torch.strided or tensor.dtype.itemsize == 1:
        return tensor
    return torch.stack([tensor.amin(), tensor.amax()])
