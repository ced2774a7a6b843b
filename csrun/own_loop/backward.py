"""Joins the outputs of a compiled call to the weights in autograd's graph.

    weights --> _Others --> the other outputs --> _Loss --> the loss
       '--------------------------------------------^

Usually `_Loss` returns the stages' gradients to the weights, and nothing to the other outputs. Anything else
needs a replay: a gradient through another output, one with respect to it, or a second derivative.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from csrun.own_loop.replay import Replay
from csrun.system import torch_private


@dataclass
class Backward:
    """What the backward pass of one call needs. An output is known by its index."""

    weights: Mapping[str, Tensor]  # all that are trained
    replay: Replay
    on_replay: Callable[[], None]
    is_linear: bool  # whether scaling the loss scales the gradients alike
    # Whether the script has asked for each other output's gradient, with a hook or with `retain_grad`.
    watchers: dict[int, Callable[[], bool]] = field(default_factory=dict)
    # The loss's gradients for those outputs. They are already part of the weights' gradients.
    counted: dict[int, Tensor] = field(default_factory=dict)

    def attach(
        self, outputs: dict[int, Tensor], loss: int, gradients: dict[str, Tensor]
    ) -> dict[int, Tensor]:
        """Return the outputs, which all need gradients, each with its `grad_fn`."""
        others = {index: output for index, output in outputs.items() if index != loss}
        if others:
            others = dict(zip(others, _Others.apply(self, others, *self.weights.values()), strict=True))
            self.watchers = {index: torch_private.gradient_watcher(each) for index, each in others.items()}
        reached = [self.weights[name] for name in gradients]
        return others | {
            loss: _Loss.apply(self, {loss: outputs[loss]}, gradients, *reached, *others.values())
        }


def _take_backward(ctx: Any) -> Backward:
    _ = ctx.saved_tensors  # raises for a second backward pass, as in plain PyTorch
    backward = ctx.call
    if not torch_private.retains_graph():  # a script that sums its losses keeps the graph for ever
        del ctx.call
    return backward


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Backward, loss: dict[int, Tensor], gradients: dict[str, Tensor], *_: Tensor
    ) -> Tensor:
        ctx.call, ctx.gradients, (ctx.index,) = call, gradients, loss
        return loss[ctx.index]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        call, gradients, scale = _take_backward(ctx), ctx.gradients, incoming[0].reshape(())
        if is_last_use := not torch_private.retains_graph():
            del ctx.gradients
        is_watched = any(watcher() for watcher in call.watchers.values())
        is_watched |= bool(call.watchers) and torch_private.backward_has_named_inputs()
        if is_watched or torch.is_grad_enabled() or not (call.is_linear or scale == 1):
            call.on_replay()
            weights = {name: call.weights[name] for name in gradients}
            watched = list(call.watchers) if is_watched else []
            of_weights, call.counted = call.replay.gradients(weights, {ctx.index: incoming[0]}, watched)
            return None, None, None, *of_weights, *map(call.counted.get, call.watchers)
        scaled = list(gradients.values())
        if scale != 1 or not is_last_use:
            scaled = [gradient.mul_(scale) if is_last_use else gradient * scale for gradient in scaled]
        return None, None, None, *scaled, *[None] * len(call.watchers)


class _Others(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Backward, outputs: dict[int, Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.indices = call, list(outputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        call, extra = _take_backward(ctx), {}
        counted, call.counted = call.counted, {}
        for index, gradient in zip(ctx.indices, incoming, strict=True):
            if gradient is not None and not (index in counted and torch.equal(gradient, counted[index])):
                extra[index] = gradient - counted.get(index, 0)
        if not extra:
            return (None,) * (2 + len(call.weights))
        call.on_replay()
        if any(watcher() and extra.keys() - {index} for index, watcher in call.watchers.items()):
            raise RuntimeError(
                "csrun.compile cannot show one output's gradient while that of another is changed or added "
                "to. Call model.forward(...) for this, which is plain PyTorch."
            )
        return None, None, *call.replay.gradients(call.weights, extra, [])[0]
