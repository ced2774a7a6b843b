"""Joins the outputs of a compiled call to the weights in autograd's graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from csrun.own_loop.replay import Replay
from csrun.system import torch_private


@dataclass
class Node:
    """How to backpropagate from some of a call's outputs."""

    weights: Mapping[str, Tensor]
    outputs: dict[int, Tensor]  # by their index
    replay: Replay
    on_replay: Callable[[], None]
    gradients: list[Tensor] | None = None  # of the only output, the loss, for each of the weights

    def attach(self) -> dict[int, Tensor]:
        """Return the outputs, each with this node as its `grad_fn`."""
        indices = list(self.outputs)
        return (
            dict(zip(indices, _Function.apply(self, *self.weights.values()), strict=True)) if indices else {}
        )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, *weights: Tensor) -> tuple[Tensor, ...]:
        outputs, node.outputs = node.outputs, {}  # or the graph would keep them alive
        ctx.node, ctx.indices = node, list(outputs)
        ctx.set_materialize_grads(False)
        # A replay reads the weights as they are then. Saving them makes torch object if they have changed.
        ctx.save_for_backward(*([] if node.gradients else weights))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises for a second backward pass, as in plain PyTorch
        node, is_last_use = ctx.node, not torch_private.retains_graph()
        if is_last_use:  # a script that sums its losses keeps this part of the graph for ever
            del ctx.node
        given = {index: each for index, each in zip(ctx.indices, incoming, strict=True) if each is not None}
        if not given:
            return (None,) * (1 + len(node.weights))
        if node.gradients is None or torch.is_grad_enabled():
            node.on_replay()
            return None, *node.replay.gradients(node.weights, given)
        (scale,) = given.values()
        if not is_last_use:
            return None, *(gradient * scale for gradient in node.gradients)
        return None, *(
            node.gradients if scale == 1 else (gradient.mul_(scale) for gradient in node.gradients)
        )
