"""SGD, Adam and AdamW in one call of the generated library, on the optimizer's own state."""

import ctypes
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from csrun.runtime.shared_memory import slot_for

_STATE_KEYS = {"sgd": ("momentum_buffer",), "adam": ("exp_avg", "exp_avg_sq", "step")}
_KERNELS = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.AdamW: "adam"}


class _Group(NamedTuple):
    settings: dict[str, Any]
    names: list[str]
    table: array  # an array of update.hpp's Weight


class FusedOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, weights: dict[str, Tensor], library: ctypes.CDLL | None
    ) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._kernel = _KERNELS.get(type(optimizer)) if library else None
        if any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups):
            self._kernel = None
        if self._kernel:
            self._function = getattr(library, self._kernel)
            numbers = [ctypes.c_double] * (6 if self._kernel == "sgd" else 7)
            self._function.argtypes = [ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p, *numbers]
        self._groups: dict[tuple[str, ...], list[_Group]] = {}

    def step(self, gradients: dict[str, Tensor], scale: float) -> bool:
        """False leaves the step to torch, which is also how the state comes to be."""
        names = tuple(gradients)
        if names not in self._groups:
            if not self._kernel or (groups := self._gather(names)) is None:
                return False
            self._groups[names] = groups
        for settings, members, table in self._groups[names]:
            addresses = array("q", [gradients[name].data_ptr() for name in members])
            if self._kernel == "sgd":
                numbers = [settings["momentum"], settings["dampening"], settings["nesterov"]]
            else:
                numbers = [*settings["betas"], settings["eps"], settings["decoupled_weight_decay"]]
            tables = table.buffer_info()[0], addresses.buffer_info()[0]
            self._function(len(members), *tables, scale, settings["lr"], settings["weight_decay"], *numbers)
        return True

    def blank_state(self, weight: Tensor) -> dict[str, Tensor]:
        """Adam's state before its first step, in no memory. Torch would make it with large temporaries."""
        if self._kernel != "adam" or weight.dtype != torch.float32 or not weight.is_contiguous():
            return {}
        moment = torch.zeros(()).expand(weight.shape)
        return {"step": torch.zeros(()), "exp_avg": moment, "exp_avg_sq": moment}

    def forget_addresses(self) -> None:
        self._groups.clear()

    def _gather(self, names: tuple[str, ...]) -> list[_Group] | None:
        groups = []
        for settings in self._optimizer.param_groups:
            in_group = set(settings["params"])
            members = [name for name in names if self._weights[name] in in_group]
            keys = _STATE_KEYS[str(self._kernel)] if settings.get("momentum", True) else ()
            table = array("q")
            for weight in (self._weights[name] for name in members):
                tensors = [weight, *map(self._optimizer.state.get(weight, {}).get, keys)]
                if not all(_lies_like(tensor, weight) for tensor in tensors):
                    return None
                table.extend([*(t.data_ptr() for t in tensors), *[0] * (4 - len(tensors)), weight.numel()])
            groups.append(_Group(settings, members, table))
        return groups


def _lies_like(tensor: Tensor | None, weight: Tensor) -> bool:
    if tensor is None or tensor.dtype != torch.float32:
        return False
    return tensor.dim() == 0 or tensor.stride() == slot_for(weight).strides
