"""A checkpoint's optimizer state, fitted to this run's optimizer."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from csrun.checkpoint.lazy import AnyTensor, can_fill, read, read_all, shape_of
from csrun.checkpoint.names import match_weights
from csrun.optim.build import parameter_groups
from csrun.optim.update_rule import sample_state

_FACTORED = ("row_var", "col_var")  # Adafactor's, whose axis of length 1 a writer may leave out


class Misfit(Exception):
    """Why the state is not that of this optimizer and model."""


@dataclass(frozen=True)
class SavedOptimizer:
    groups: list[Any]
    entries: dict[Any, Any]  # by the numbers that the groups give their weights
    names: list[Any]  # of those weights, in order, if the file has them
    foreign_weights: Mapping[str, Any] | None  # those of the file, unless csrun wrote it
    global_step: Callable[[], int]  # asked for only where the entries have no count of their own

    def restore(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        place: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        """Take the running state only: rates and other settings always come from the params."""
        try:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            entries = self._by_weight(optimizer, model)
            names = {weight: name for name, weight in model.named_parameters()}
            samples = {rank: sample_state(optimizer, rank) for rank in {weight.dim() for weight in weights}}
            state = {}
            for index, weight in enumerate(weights):
                if not (entry := entries.get(weight)):
                    continue
                if "step" not in entry:
                    entry["step"] = self._updates_behind(entry)
                for key, sample in samples[weight.dim()].items():
                    if key not in entry:
                        raise Misfit(f"it has no {key}, which {type(optimizer).__name__} needs")
                    _check(key, entry[key], sample, weight, names[weight])
                state[index] = {key: place(_cast(key, entry[key], weight)) for key in samples[weight.dim()]}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            raise Misfit(f"it is not laid out as torch's state_dict is ({error})") from None

    def _by_weight(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module
    ) -> dict[torch.Tensor, dict[str, Any]]:
        numbers = [number for group in self.groups for number in group.get("params", [])]
        owners = self._owners(optimizer, model, len(numbers))
        return {
            owner: {key: value for key, value in entry.items() if value is not None}
            for owner, entry in zip(owners, map(self.entries.get, numbers), strict=True)
            if entry is not None
        }

    def _owners(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module, count: int) -> list[Any]:
        """By name where that is possible, since the params decide how the weights are grouped."""
        named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if len(self.names) == count and sorted(self.names) == sorted(named):
            return [named[name] for name in self.names]
        for name, weight in model.named_parameters():
            if not weight.requires_grad and name in self.names:
                raise Misfit(f"it is for {name}, which the model does not train")
        groups = [group["params"] for group in optimizer.param_groups]
        trained = sum(map(len, groups))
        if len(self.groups) == 1:  # as a plain script makes it, perhaps with the frozen weights
            groups = [[w for w in model.parameters() if w.requires_grad or count > trained]]
        elif not self._is_grouped_as(groups) and self._is_grouped_as(unadjusted := parameter_groups(model)):
            groups = list(unadjusted)
        owners = [weight for group in groups for weight in self._in_saved_order(group, model)]
        if len(owners) != count:
            raise Misfit(f"it is for {count} weights, and the model trains {trained}")
        if self.foreign_weights is None and not self._is_grouped_as(groups):
            raise Misfit("it was saved with another optimizer.adjust_learning_rate, or other frozen weights")
        if len(self.names) == count and all(self.names):
            self._check_owners(owners, named)
        return owners

    def _check_owners(self, owners: list[Any], named: Mapping[str, Any]) -> None:
        """Position may stand in for a name that has changed, but not overrule one that has stayed."""
        bare = {name.removeprefix("model."): weight for name, weight in named.items()}
        for name, owner in zip(self.names, owners, strict=True):
            if named.get(name, bare.get(name.removeprefix("model."), owner)) is not owner:
                raise Misfit(f"the model has gained or lost weights before {name}")

    def _is_grouped_as(self, groups: Iterable[list[Any]]) -> bool:
        return [len(group.get("params", [])) for group in self.groups] == list(map(len, groups))

    def _in_saved_order(self, weights: list[Any], model: torch.nn.Module) -> list[Any]:
        """The state goes by position, and the vendor's model may make its layers in another order."""
        if self.foreign_weights is None:
            return weights
        wanted = model.state_dict(keep_vars=True)
        places: dict[int, int] = {}
        for name in match_weights(self.foreign_weights, wanted).fitting:
            places.setdefault(id(wanted[name]), len(places))
        if not all(id(weight) in places for weight in weights):
            return weights
        return sorted(weights, key=lambda weight: places[id(weight)])

    def _updates_behind(self, entry: Mapping[str, Any]) -> float:
        """The Model Zoo's Adam counts no steps but keeps beta1 ** (steps + 1), until that underflows."""
        group = self.groups[0]
        power = float(read(entry.get("beta1_power", 0)))
        beta = float(read_all(group.get("betas", [group.get("beta1", 0.9)]))[0])
        if power > 1e-30 and 0 < beta < 1:
            return float(round(math.log(power, beta)) - 1)
        return float(self.global_step())


def _check(key: str, value: Any, sample: Any, weight: torch.Tensor, name: str) -> None:
    """An axis that has length 2 in the sample has the weight's own length, and any other has length 1."""
    if not isinstance(value, AnyTensor | int | float) or not can_fill(weight, value):
        raise Misfit(f"{key} of {name} is not an ordinary tensor")
    shape = shape_of(value) or []
    sizes = zip(shape_of(sample) or [], weight.shape, strict=False)
    wanted = [size if probe > 1 else 1 for probe, size in sizes]
    if shape != wanted and not (key in _FACTORED and math.prod(shape) == math.prod(wanted)):
        raise Misfit(f"{key} of {name} is {shape}, not {wanted}")


def _cast(key: str, value: Any, weight: torch.Tensor) -> torch.Tensor:
    """As `Optimizer.load_state_dict` would, so that it finds nothing to copy."""
    tensor = torch.as_tensor(read(value)).detach()
    if key == "step":
        if not tensor >= 0:
            raise ValueError(f"a step is {tensor.item()}")
        return tensor if tensor.is_floating_point() else tensor.float()
    return tensor.to(weight.device, weight.dtype if weight.is_floating_point() else None)
