"""Notes what callbacks change outside any `state_dict`, so that a resumed run has the same."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from csrun.errors import UserError
from csrun.optim.update_rule import SET_BY_CALLBACK


class CallbackChanges:
    """Its own state is the weights that callbacks have frozen or unfrozen."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._requires_grad: dict[str, bool] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        groups, weights = self._optimizer.param_groups, dict(self._model.named_parameters())
        settings = [{key: copy.copy(group[key]) for key in group.keys() - {"params"}} for group in groups]
        was_trained = {name: weight.requires_grad for name, weight in weights.items()}
        yield
        groups = self._optimizer.param_groups
        changed = {
            name: w.requires_grad for name, w in weights.items() if w.requires_grad != was_trained[name]
        }
        updated = {weight for group in groups for weight in group["params"]} if changed else set()
        if len(groups) != len(settings) or any(
            changed[name] and weights[name] not in updated for name in changed
        ):
            raise UserError(
                "A callback cannot add weights to the optimizer, since a resumed run would lack them. To "
                "unfreeze weights later, pass an optimizer_fn whose optimizer has them from the start."
            )
        self._requires_grad |= changed
        for group, before in zip(groups, settings, strict=True):
            if keys := {key for key, value in before.items() if repr(group.get(key)) != repr(value)}:
                group[SET_BY_CALLBACK] = sorted(keys.union(group.get(SET_BY_CALLBACK, ())))

    def state_dict(self) -> dict[str, bool]:
        return self._requires_grad

    def load_state_dict(self, saved: Mapping[str, bool]) -> None:
        self._requires_grad = dict(saved)
        for name, weight in self._model.named_parameters():
            weight.requires_grad_(saved.get(name, weight.requires_grad))
