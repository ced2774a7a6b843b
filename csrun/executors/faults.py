"""Explains a failed batch or a loss that is not finite. The run is about to end, so side effects are fine."""

import math
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from csrun.data.batch_layout import take_apart
from csrun.model_api.host_calls import divert_host_calls
from csrun.model_api.model_call import compute_loss
from csrun.system.torch_private import tree_leaves


class _Found(BaseException):
    """Ends the forward pass. Its argument is the finding."""


def find_non_finite(model: nn.Module, batch: Any, autocast: torch.dtype | None) -> str:
    """Run the batch again, and return a sentence on where its first NaN or infinity appears, or ""."""
    finding = _first_layer(model, batch, autocast)
    value = _bad_value(take_apart(batch)[1])
    return f"The batch itself holds {value}. {finding}".strip() if value else finding


def _first_layer(model: nn.Module, batch: Any, autocast: torch.dtype | None) -> str:
    for name, weight in model.named_parameters():
        if value := _bad_value(weight):
            return f"The weight `{name}` already held {value}, as after a gradient that was not finite."
    running: list[str] = []
    finished: list[str] = []

    def found_in_own_code(value: str) -> _Found:
        after = f", after {finished[-1]}" if finished else ""
        return _Found(f"The first {value} comes from the forward of {running[-1]}{after}.")

    def enter(layer: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if running and (value := _bad_value((args, kwargs))):
            raise found_in_own_code(value)
        running.append(layer)

    def leave(layer: str, module: nn.Module, args: Any, output: Any) -> None:
        if value := _bad_value(output, is_loss=module is model):
            is_leaf = not next(module.children(), None)
            raise _Found(f"The first {value} comes from {layer}.") if is_leaf else found_in_own_code(value)
        finished.append(running.pop())

    with ExitStack() as stack:
        for name, module in model.named_modules():
            layer = f"`{name}` ({type(module).__name__})" if name else type(module).__name__
            stack.enter_context(module.register_forward_pre_hook(partial(enter, layer), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(partial(leave, layer)))
        try:
            run_again(model, batch, autocast)
        except _Found as found:
            return str(found)
    return ""


def run_again(model: nn.Module, batch: Any, autocast: torch.dtype | None) -> Exception | None:
    """Run the forward pass in plain PyTorch, and return what it raises."""
    device = next((weight.device.type for weight in model.parameters()), "cpu")
    try:
        with (
            torch.no_grad(),
            torch.autocast(device, autocast, enabled=autocast is not None),
            divert_host_calls(lambda _: None),
        ):
            compute_loss(model, batch)
    except Exception as error:
        return error
    return None


def describe_operands(error: BaseException) -> str:
    """For an index out of range, give the indices and the shapes of the call that failed. Torch may not."""
    if not any(words in str(error).lower() for words in ("out of range", "out of bounds")):
        return ""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    facts = list(_describe_tensors(frame.f_locals))
    return f"In `{frame.f_code.co_name}`, {'; '.join(facts[:6])}." if facts else ""


def _describe_tensors(variables: dict[str, Any]) -> Iterator[str]:
    for name, value in variables.items():
        if isinstance(value, Tensor) and value.is_cpu and value.layout is torch.strided and value.numel():
            if value.dtype in (torch.int32, torch.int64):
                yield f"`{name}` has values from {int(value.min())} to {int(value.max())}"
            else:
                yield f"`{name}` has the shape {list(value.shape)}"


def _bad_value(values: Any, *, is_loss: bool = False) -> str | None:
    """Minus infinity counts only in a loss, since masks are made of it."""
    for tensor in tree_leaves(values):
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
            if math.isnan(highest := float(tensor.detach().to_dense().max())):
                return "NaN"
            if highest == math.inf or (is_loss and highest == -math.inf):
                return "inf"
    return None
