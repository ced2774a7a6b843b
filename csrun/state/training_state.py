"""All that a run needs in order to go on, and its form as the dict in a checkpoint."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from csrun.errors import UserError
from csrun.state.batches import Position
from csrun.state.update import sample_state

VERSION = 1  # of the `csrun` and `dataloader` entries; the others have the Model Zoo's layout


@dataclass
class TrainingState:
    """Random numbers follow from the seed and the step, so no generator's state is kept."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None
    seed: int
    step: int = 0
    schedule_lead: int = 0  # the schedule's own count of updates, less `step`
    position: Position = field(default_factory=Position)
    plan: dict[str, Any] | None = None

    def to_checkpoint(self) -> dict[str, Any]:
        assert self.optimizer is not None
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "lr_scheduler": {"last_epoch": self.step + self.schedule_lead},
            "global_step": self.step,
            "dataloader": {"epoch": self.position.epoch, "batch": self.position.batch},
            "csrun": {"version": VERSION, "seed": self.seed, "plan": self.plan},
        }

    def first_non_finite(self) -> str | None:
        """Name a ruined weight. What is not trained may be infinite on purpose, as masks are."""
        for name, tensor in [*self.model.named_parameters(), *self.model.named_buffers()]:
            if not tensor.isfinite().all() if tensor.requires_grad else tensor.isnan().any():
                return name
        return None


class SavedState:
    """The content of a checkpoint file, from csrun, the Model Zoo or `torch.save`."""

    def __init__(self, content: Any, path: Path) -> None:
        self.path = path
        if _is_state_dict(content):
            content = {"model": content}
        if not isinstance(content, Mapping) or not isinstance(content.get("model"), Mapping):
            raise UserError(f"{path} holds no weights: it should be a state_dict, or have one under 'model'.")
        self._content = content
        if self._entry("csrun", "version", int, 0) > VERSION:
            raise UserError(f"{path} was written by a newer csrun. Upgrade csrun to load it.")

    @property
    def seed(self) -> int | None:
        return self._entry("csrun", "seed", int, None)

    @property
    def step(self) -> int:
        step = self._content.get("global_step") or 0
        if isinstance(step, torch.Tensor) and step.numel() == 1:
            step = step.item()
        if not isinstance(step, int | float) or step < 0 or step % 1:
            raise UserError(f"{self.path}: global_step is {step!r}, but it should be a whole number.")
        return int(step)

    def restore(self, state: TrainingState, parts: Collection[str], *, strict: bool) -> list[str]:
        """Load these parts into `state`, and return remarks on whatever was left out."""
        remarks = self._restore_model(state.model, strict) if "model" in parts else []
        if "global_step" in parts:
            state.step = self.step
        if state.optimizer is None:
            return remarks
        if "optimizer" in parts and self._content.get("optimizer"):
            self._restore_optimizer(state.optimizer, state.model)
        elif "optimizer" in parts:
            remarks.append(f"{self.path} holds no optimizer state, so the optimizer starts afresh.")
        updates = self._entry("lr_scheduler", "last_epoch", int, self.step) if "lr_scheduler" in parts else 0
        state.schedule_lead = updates - state.step
        if "dataloader" in parts and self.seed is not None:
            state.position = Position(*(self._entry("dataloader", key, int, 0) for key in ("epoch", "batch")))
        elif "dataloader" in parts and self.step:
            remarks.append(f"{self.path} holds no place in the data, so the data starts from its beginning.")
        if "global_step" in parts:
            state.plan = self._entry("csrun", "plan", dict, None)
        return remarks

    def _entry(self, part: str, key: str, kind: type, default: Any) -> Any:
        entries = self._content.get(part)
        value = entries.get(key) if isinstance(entries, Mapping) else None
        return value if isinstance(value, kind) else default

    def _restore_model(self, model: torch.nn.Module, strict: bool) -> list[str]:
        wanted = model.state_dict(keep_vars=True)
        saved = _renamed(self._content["model"], wanted)
        shared = [name for name in saved if name in wanted]
        reshaped = [name for name in shared if _shape(saved[name]) != _shape(wanted[name])]
        fitting = {name: saved[name] for name in shared if name not in reshaped}
        loaded = {id(wanted[name]) for name in fitting}  # one name of a tied weight is enough
        differences = {
            "only in the model": [n for n in wanted if n not in saved and id(wanted[n]) not in loaded],
            "only in the checkpoint": [name for name in saved if name not in wanted],
            "of another shape": [
                f"{name} ({_shape(saved[name])} in the checkpoint, {_shape(wanted[name])} in the model)"
                for name in reshaped
            ],
        }
        report = "".join(f"\n  {kind}: {_some(names)}" for kind, names in differences.items() if names)
        if report and (strict or not fitting):
            remedy = "Use the params that it was trained with, or another --model_dir or --checkpoint_path."
            if fitting:
                remedy += " To train from the weights that do fit, add --is_pretrained_checkpoint."
            raise UserError(f"{self.path} does not fit this model. Weights{report}\n{remedy}")
        model.load_state_dict(fitting, strict=False)
        return [f"Some weights were not loaded from {self.path}:{report}"] if report else []

    def _restore_optimizer(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        """Take the running state only: rates and other settings always come from the params."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        groups = self._entry("optimizer", "param_groups", list, [])
        saved_ids = [number for group in groups for number in group.get("params", [])]
        owners = weights
        if len(groups) == 1:  # as a plain script makes it
            owners = [w for w in model.parameters() if w.requires_grad or len(saved_ids) > len(weights)]
        if len(saved_ids) != len(owners):
            raise self._misfit(f"it is for {len(saved_ids)} weights, and the model trains {len(weights)}")
        saved_state = self._entry("optimizer", "state", dict, {})
        entries = {
            id(owner): saved_state.get(number) for owner, number in zip(owners, saved_ids, strict=True)
        }
        names = {id(weight): name for name, weight in model.named_parameters()}
        keys_by_rank = {rank: list(sample_state(optimizer, rank)) for rank in {w.dim() for w in weights}}

        state = {}
        for index, weight in enumerate(weights):
            entry = {key: value for key, value in (entries[id(weight)] or {}).items() if value is not None}
            if not entry:
                continue
            entry.setdefault("step", torch.tensor(self._updates_behind(entry, groups[0])))
            for key in keys_by_rank[weight.dim()]:
                if key not in entry:
                    raise self._misfit(f"it has no {key}, which {type(optimizer).__name__} needs")
                shape = _shape(entry[key])
                if shape and shape != _shape(weight) and key not in ("row_var", "col_var"):
                    raise self._misfit(f"{key} of {names[id(weight)]} is {shape}, not {_shape(weight)}")
            state[index] = {key: entry[key] for key in keys_by_rank[weight.dim()]}
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})

    def _updates_behind(self, entry: Mapping[str, Any], group: Mapping[str, Any]) -> float:
        """The Model Zoo's Adam counts no steps but keeps beta1 ** (steps + 1), until that underflows."""
        power = float(entry.get("beta1_power", 0))
        beta = float(group.get("betas", [group.get("beta1", 0.9)])[0])
        if power > 1e-30 and 0 < beta < 1:
            return float(round(math.log(power, beta)) - 1)
        return float(self.step)

    def _misfit(self, reason: str) -> UserError:
        return UserError(
            f"The optimizer state in {self.path} does not fit: {reason}. To go on with a fresh optimizer, "
            "add --load_checkpoint_states model,global_step,lr_scheduler,dataloader."
        )


def _is_state_dict(content: Any) -> bool:
    values = content.values() if isinstance(content, Mapping) else []
    return bool(values) and all(isinstance(value, torch.Tensor) for value in values)


def _renamed(saved: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Add or strip the prefix `model.`, whichever lets the most names match."""
    present = {str(name): value for name, value in saved.items() if value is not None}
    candidates = [
        present,
        {re.sub(r"^model\.", "", name): value for name, value in present.items()},
        {f"model.{name}": value for name, value in present.items()},
    ]
    return max(candidates, key=lambda candidate: sum(name in wanted for name in candidate))


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) else None


def _some(names: list[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
