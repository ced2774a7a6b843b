"""Calls a model on a batch, and finds the loss in what it returns."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from csrun.errors import UserError
from csrun.model_api.summaries import scalar_summary
from csrun.system.torch_private import tree_leaves

MetricsFn = Callable[[Any, Any], Mapping[str, Any]]  # from a batch and the model's output to means by name

metrics_fns: WeakKeyDictionary[nn.Module, MetricsFn] = WeakKeyDictionary()


class _Signature(NamedTuple):
    names: list[str]
    num_required: int
    takes_any_keyword: bool
    takes_positional: bool


def call_model(
    model: nn.Module, batch: Any, wrapper: nn.Module | None = None, *, predicts: bool = False
) -> Any:
    """Pass the whole batch, or its fields if `forward` names them. `wrapper` stands in for the model."""
    call, function = model if wrapper is None else wrapper, getattr(model.forward, "__func__", None)
    signature = _signature_of(function or model.forward, is_method=function is not None)
    if isinstance(batch, Mapping) and _takes_fields(model, signature, batch, predicts):
        # Leave out ids and text, which are there for `--mode predict`.
        names, takes_any = signature.names, signature.takes_any_keyword
        return call(**{k: v for k, v in batch.items() if k in names or (takes_any and torch.is_tensor(v))})
    if isinstance(batch, list | tuple) and signature.num_required > 1:
        return call(*batch)
    return call(batch)


def _takes_fields(model: nn.Module, signature: _Signature, batch: Mapping[str, Any], predicts: bool) -> bool:
    names, is_hugging_face = signature.names, hasattr(model, "main_input_name")
    if signature.num_required > 1 or not signature.takes_positional or (is_hugging_face and not names):
        return True
    if len(names) < 2 or not (matches := [name for name in names if name in batch]):
        return False
    if len(matches) > 1:
        return is_hugging_face or matches[0] == names[0]
    # One match may be chance, as in `forward(self, data, verbose=False)`. Or the batch has no labels.
    return matches[0] not in ("batch", "data", "inputs") and (
        is_hugging_face or (predicts and matches == names[:1])
    )


def compute_loss(model: nn.Module, batch: Any, wrapper: nn.Module | None = None) -> Tensor:
    """Call the model and return its loss. In evaluation, also report the values of its `metrics_fn`."""
    output = call_model(model, batch, wrapper)
    loss = output if isinstance(output, Tensor) else _named_loss(output)
    if loss is None and isinstance(output, list | tuple):
        loss = next((each for each in output if isinstance(each, Tensor) and each.dim() == 0), None)
        if loss is not None and torch.is_grad_enabled() and not loss.requires_grad:
            raise UserError(
                "The first scalar in the tuple that the model returns has no gradient. Put the loss first."
            )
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
        if "loss" in metrics:
            raise UserError("metrics_fn returns `loss`, which is the model's own. Give it another name.")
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
def _signature_of(forward: Callable[..., Any], *, is_method: bool) -> _Signature:
    try:
        given = list(inspect.signature(forward).parameters.values())
    except ValueError:  # a TorchScript method
        return _Signature([], 0, takes_any_keyword=False, takes_positional=True)
    if is_method and given and given[0].kind is not Parameter.VAR_POSITIONAL:
        del given[0]  # self
    named = [each for each in given if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    kinds = {each.kind for each in given}
    return _Signature(
        [each.name for each in named],
        sum(each.default is Parameter.empty for each in named),
        takes_any_keyword=Parameter.VAR_KEYWORD in kinds,
        takes_positional=bool(kinds - {Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD}),
    )
