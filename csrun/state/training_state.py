"""All that a run needs in order to go on, and its form as the dict in a checkpoint."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from csrun.errors import UserError
from csrun.state.batches import Position
from csrun.state.checkpoint.lazy import AnyTensor, read, read_all, same_values, shape_of
from csrun.state.checkpoint.names import match_weights, some, weights_in
from csrun.state.loss_scaling import LossScaler
from csrun.state.update import sample_state

VERSION = 1  # of the `csrun` and `dataloader` entries; the others have the Model Zoo's layout
_FACTORED = ("row_var", "col_var")  # Adafactor's, whose axis of length 1 a writer may leave out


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
    scaler: LossScaler | None = None  # only for training in float16
    # Each tensor of a loaded optimizer state passes through this, and the optimizer keeps the result.
    place: Callable[[torch.Tensor], torch.Tensor] = torch.clone

    def to_checkpoint(self) -> dict[str, Any]:
        assert self.optimizer is not None
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "lr_scheduler": {"last_epoch": self.step + self.schedule_lead},
            "global_step": self.step,
            "dataloader": {"epoch": self.position.epoch, "batch": self.position.batch},
            "csrun": {"version": VERSION, "seed": self.seed, "plan": self.plan},
            **({"grad_scaler": self.scaler.state_dict()} if self.scaler else {}),
        }

    def first_non_finite(self) -> str | None:
        """Name a ruined weight. What is not trained may be infinite on purpose, as masks are."""
        for name, tensor in [*self.model.named_parameters(), *self.model.named_buffers()]:
            ends = _extremes(tensor)
            if not ends.isfinite().all() if tensor.requires_grad else ends.isnan().any():
                return name
        return None


class SavedState:
    """The content of a checkpoint file, from csrun, the Model Zoo or `torch.save`.

    Its tensors may be lazy, and are read one at a time.
    """

    def __init__(self, content: Any, path: Path) -> None:
        self.path = path
        if (weights := weights_in(content)) is None:
            raise UserError(f"{path} holds no weights: it should be a state_dict, or have one under 'model'.")
        self._content = {"model": weights} if weights is content else content
        if self._entry("csrun", "version", int, 0) > VERSION:
            raise UserError(f"{path} was written by a newer csrun. Upgrade csrun to load it.")

    @property
    def seed(self) -> int | None:
        return self._count("csrun", "seed", None)

    @property
    def step(self) -> int:
        step = self._content.get("global_step")
        step = read(step).item() if shape_of(step) in ([], [1]) else 0 if step is None else step
        return self._whole("global_step", step)

    def restore(self, state: TrainingState, parts: Collection[str], *, strict: bool) -> list[str]:
        """Load these parts into `state`, and return remarks on whatever was left out.

        Values that turn out to be damaged raise DamagedCheckpoint, after which `state` must not be used.
        """
        fine_tunes = state.optimizer is not None and "optimizer" not in parts
        remarks = self._restore_model(state.model, strict, fine_tunes) if "model" in parts else []
        if "global_step" in parts:
            state.step = self.step
        if state.optimizer is None:
            return remarks
        if "optimizer" in parts and self._content.get("optimizer") not in (None, {}):
            try:
                self._restore_optimizer(state.optimizer, state)
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
                raise self._misfit(f"it is not laid out as torch's state_dict is ({error})") from None
        elif "optimizer" in parts:
            remarks.append(f"{self.path} holds no optimizer state, so the optimizer starts afresh.")
        if state.scaler and "grad_scaler" in parts:
            part = "grad_scaler" if "grad_scaler" in self._content else "scaler"  # as in the 1.x releases
            if scale := self._entry(part, "scale", float, None):
                state.scaler.resume(scale, self._entry(part, "_growth_tracker", int, 0))
        updates = self._count("lr_scheduler", "last_epoch", self.step) if "lr_scheduler" in parts else 0
        state.schedule_lead = updates - state.step
        if "dataloader" in parts and self.seed is not None:
            state.position = Position(*(self._count("dataloader", key, 0) for key in ("epoch", "batch")))
        elif "dataloader" in parts and self.step:
            remarks.append(f"{self.path} holds no place in the data, so the data starts from its beginning.")
        if "global_step" in parts:
            state.plan = self._entry("csrun", "plan", dict, None)
        return remarks

    def _entry(self, part: str, key: str, kind: type, default: Any) -> Any:
        entries = self._content.get(part)
        value = entries.get(key) if isinstance(entries, Mapping) else None
        return value if isinstance(value, kind) else default

    def _count(self, part: str, key: str, default: Any) -> Any:
        value = self._entry(part, key, int, None)
        return default if value in (None, -1) else self._whole(f"{part}.{key}", value)  # torch's "not yet"

    def _whole(self, name: str, value: Any) -> int:
        if not isinstance(value, int | float) or not 0 <= value < 2**63 or value % 1:
            raise UserError(f"{self.path}: {name} is {reprlib.repr(value)}, but it should be a whole number.")
        return int(value)

    def _restore_model(self, model: torch.nn.Module, strict: bool, fine_tunes: bool) -> list[str]:
        wanted, saved = model.state_dict(keep_vars=True), self._content["model"]
        adapted = getattr(model, "_adapt_pretrained", lambda same: same)(saved)  # if they are another model's
        match = match_weights(adapted if fine_tunes else saved, wanted)
        if (report := match.report()) and (strict or not match.fitting):
            remedy = "Use the params that it was trained with, or another --model_dir or --checkpoint_path."
            if match.fitting or (adapted is not saved and not fine_tunes):
                remedy += " To train from the weights that do fit, add --is_pretrained_checkpoint."
            if match.missing and match.extra:
                remedy += " convert_checkpoint.py renames the weights of Hugging Face and of older releases."
            raise UserError(f"{self.path} does not fit this model. Weights{report}\n{remedy}")
        remarks = [f"Some weights were not loaded from {self.path}:{report}"] if report else []
        if moves := [f"{old} as {new}" for old, new in match.moved.items()]:
            remarks.append(f"{self.path} has older names. Loaded {some(moves)}.")
        if odd := [name for name, value in match.fitting.items() if not _can_fill(wanted[name], value)]:
            raise UserError(
                f"{self.path} has no ordinary values for {some(odd)}. Save them as dense tensors."
            )
        if clashes := _copy_weights(match.fitting, model, wanted):
            remarks.append(
                f"The model ties weights that differ in {self.path}. It has taken {some(clashes)}."
            )
        return remarks

    def _restore_optimizer(self, optimizer: torch.optim.Optimizer, target: TrainingState) -> None:
        """Take the running state only: rates and other settings always come from the params."""
        model = target.model
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        groups = self._entry("optimizer", "param_groups", list, [])
        saved_ids = [number for group in groups for number in group.get("params", [])]
        owning_groups = [group["params"] for group in optimizer.param_groups]
        if len(groups) == 1:  # as a plain script makes it
            owning_groups = [
                [w for w in model.parameters() if w.requires_grad or len(saved_ids) > len(weights)]
            ]
        owners = [weight for group in owning_groups for weight in self._in_saved_order(group, model)]
        if len(saved_ids) != len(owners):
            raise self._misfit(f"it is for {len(saved_ids)} weights, and the model trains {len(weights)}")
        saved_state = self._entry("optimizer", "state", dict, {})
        entries = {
            id(owner): saved_state.get(number) for owner, number in zip(owners, saved_ids, strict=True)
        }
        names = {id(weight): name for name, weight in model.named_parameters()}
        samples = {rank: sample_state(optimizer, rank) for rank in {w.dim() for w in weights}}

        state = {}
        for index, weight in enumerate(weights):
            entry = {key: value for key, value in _items(entries[id(weight)]) if value is not None}
            if not entry:
                continue
            if "step" not in entry:
                entry["step"] = self._updates_behind(entry, groups[0])
            for key, sample in samples[weight.dim()].items():
                if key not in entry:
                    raise self._misfit(f"it has no {key}, which {type(optimizer).__name__} needs")
                if not isinstance(entry[key], AnyTensor | int | float) or not _can_fill(weight, entry[key]):
                    raise self._misfit(f"{key} of {names[id(weight)]} is not an ordinary tensor")
                shape = shape_of(entry[key]) or []
                sizes = zip(shape_of(sample) or [], weight.shape, strict=False)
                wanted = [size if probe > 1 else 1 for probe, size in sizes]
                if shape != wanted and not (key in _FACTORED and math.prod(shape) == math.prod(wanted)):
                    raise self._misfit(f"{key} of {names[id(weight)]} is {shape}, not {wanted}")
            state[index] = {
                key: target.place(_cast(key, entry[key], weight)) for key in samples[weight.dim()]
            }
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})

    def _in_saved_order(self, weights: list[Any], model: torch.nn.Module) -> list[Any]:
        """The state goes by position, and the vendor's model may make its layers in another order."""
        if "csrun" in self._content:
            return weights
        wanted = model.state_dict(keep_vars=True)
        places: dict[int, int] = {}
        for name in match_weights(self._content["model"], wanted).fitting:
            places.setdefault(id(wanted[name]), len(places))
        if not all(id(weight) in places for weight in weights):
            return weights
        return sorted(weights, key=lambda weight: places[id(weight)])

    def _updates_behind(self, entry: Mapping[str, Any], group: Mapping[str, Any]) -> float:
        """The Model Zoo's Adam counts no steps but keeps beta1 ** (steps + 1), until that underflows."""
        power = float(read(entry.get("beta1_power", 0)))
        beta = float(read_all(group.get("betas", [group.get("beta1", 0.9)]))[0])
        if power > 1e-30 and 0 < beta < 1:
            return float(round(math.log(power, beta)) - 1)
        return float(self.step)

    def _misfit(self, reason: str) -> UserError:
        return UserError(
            f"The optimizer state in {self.path} does not fit: {reason}. To go on with a fresh optimizer, "
            "add --load_checkpoint_states model,global_step,lr_scheduler,dataloader."
        )


def _items(entry: Any) -> Any:
    return () if entry is None else entry.items()


def _can_fill(tensor: Any, value: Any) -> bool:
    """torch.save also keeps sparse and quantized tensors, and meta ones, which have no values."""
    if not isinstance(value, torch.Tensor):
        return True
    return not value.is_meta and (value.layout, value.is_quantized) == (tensor.layout, tensor.is_quantized)


@torch.no_grad()
def _copy_weights(saved: Mapping[str, Any], model: torch.nn.Module, wanted: Mapping[str, Any]) -> list[str]:
    """Fill the model's own tensors in turn. Return the names that overwrote another value of a tied one."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    sources: dict[int, Any] = {}
    loaded, clashes = {}, []
    for name, value in saved.items():
        if id(tensor := wanted[name]) not in own:
            loaded[name] = read_all(value)
            continue
        if id(tensor) not in sources:
            tensor.copy_(read(value))
        elif not same_values(sources[id(tensor)], value):
            tensor.copy_(read(value))
            clashes.append(name)
        sources[id(tensor)], loaded[name] = value, tensor
    model.load_state_dict(loaded, strict=False)  # for hooks and extra state: a copy onto itself costs nothing
    return clashes


def _cast(key: str, value: Any, weight: torch.Tensor) -> torch.Tensor:
    """As `Optimizer.load_state_dict` would, so that it finds nothing to copy."""
    tensor = torch.as_tensor(read(value)).detach()
    if key == "step":
        if not tensor >= 0:
            raise ValueError(f"a step is {tensor.item()}")
        return tensor if tensor.is_floating_point() else tensor.float()
    return tensor.to(weight.device, weight.dtype if weight.is_floating_point() else None)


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
