"""Calls a model on a batch, and finds the loss in what it returns."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from csrun.errors import UserError
from csrun.model_api.summaries import scalar_summary
from csrun.system.torch_private import tree_leaves

MetricsFn = Callable[[Any, Any], Mapping[str, Any]]  # from a batch and the model's output to means by name

metrics_fns: WeakKeyDictionary[nn.Module, MetricsFn] = WeakKeyDictionary()


def call_model(
    model: nn.Module, batch: Any, wrapper: nn.Module | None = None, *, is_labelled: bool = True
) -> Any:
    """Pass the whole batch, or its fields if `forward` names them. `wrapper` stands in for the model."""
    call = model if wrapper is None else wrapper
    named, num_required, takes_any = _parameters(getattr(model.forward, "__func__", model.forward))
    if isinstance(batch, Mapping):
        matches = [name for name in named if name in batch]
        is_hugging_face = hasattr(model, "main_input_name") and len(named) != 1
        # One match may be chance, as in `forward(self, data, verbose=False)` with `data["data"]`.
        names_fields = len(named) > 1 and named[0] in batch and (len(matches) > 1 or not is_labelled)
        if num_required > 1 or is_hugging_face or names_fields:
            # Leave out ids and text, which are there for `--mode predict`.
            return call(
                **{k: v for k, v in batch.items() if k in named or (takes_any and torch.is_tensor(v))}
            )
    elif isinstance(batch, list | tuple) and num_required > 1:
        return call(*batch)
    return call(batch)


def compute_loss(model: nn.Module, batch: Any, wrapper: nn.Module | None = None) -> Tensor:
    """Call the model and return its loss. In evaluation, also report the values of its `metrics_fn`."""
    output = call_model(model, batch, wrapper)
    loss = output if isinstance(output, Tensor) else _named_loss(output)
    if loss is None and isinstance(output, list | tuple):
        loss = find_loss(output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(output).__name__
        hint = " Put `labels` in the batch." if hasattr(model, "main_input_name") else ""
        raise UserError(
            f"{type(model).__name__}.forward must return the loss as a tensor with one element, or an output "
            f"that has such a `loss`, but it returned {got}.{hint}"
        )
    if not torch.is_grad_enabled() and (metrics_fn := metrics_fns.get(model)):
        if not isinstance(metrics := metrics_fn(batch, output), Mapping):
            raise UserError(f"metrics_fn must return a dict of numbers, not {type(metrics).__name__}.")
        for name, value in metrics.items():
            scalar_summary(name, value)
    return loss


def find_loss(output: Any) -> Tensor | None:
    """Return the output's `loss`, or else its first tensor that could be one."""
    named = output if isinstance(output, Tensor) else _named_loss(output)
    for value in [named, *tree_leaves(output)]:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            continue
        if (value.dim() == 0 or (value is named and value.shape == (1,))) and (
            value.requires_grad or not torch.is_grad_enabled()
        ):
            return value
    return None


def _named_loss(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


@lru_cache
def _parameters(forward: Callable[..., Any]) -> tuple[list[str], int, bool]:
    """Return the names of the parameters, how many have no default, and whether there is a `**kwargs`."""
    try:
        given = [each for each in inspect.signature(forward).parameters.values() if each.name != "self"]
    except ValueError:  # a TorchScript method
        return [], 0, False
    named = [each for each in given if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    num_required = sum(each.default is Parameter.empty for each in named)
    return [each.name for each in named], num_required, any(p.kind is Parameter.VAR_KEYWORD for p in given)
