"""Feed-forward networks and their activations."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from modelzoo.transformers.pytorch.initializers import Initializer
from modelzoo.transformers.spelling import any_case

from .basics import dropout, linear


class QuickGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, approximate="tanh"),
    "gelu_fast": partial(nn.GELU, approximate="tanh"),
    "quick_gelu": QuickGELU,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "squared_relu": SquaredReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "linear": nn.Identity,
}
# Each gated unit, and the activation on its gate.
GATES = {"geglu": "gelu", "geglu_new": "gelu_new", "reglu": "relu", "swiglu": "silu", "liglu": "linear"}

# For config classes. A Nonlinearity may be gated.
Activation = Annotated[Literal[*ACTIVATIONS], any_case()]  # type: ignore[valid-type]
Nonlinearity = Annotated[Literal[*ACTIVATIONS, *GATES], any_case()]  # type: ignore[valid-type]


def dense(layer: nn.Linear, *then: nn.Module) -> nn.Module:
    """One step of a FeedForward: a linear layer and the activation or dropout that follows it."""
    follower = then[0] if len(then) == 1 else nn.Sequential(*then)
    return nn.Sequential(OrderedDict(linear_layer=layer, then=follower))


class GatedDense(nn.Module):
    def __init__(self, layer: nn.Linear, gate: nn.Linear, activation: nn.Module, then: nn.Module) -> None:
        super().__init__()
        self.linear_layer, self.linear_layer_for_glu = layer, gate
        self.activation, self.then = activation, then

    def forward(self, hidden_BSH: Tensor) -> Tensor:
        return self.then(
            self.linear_layer(hidden_BSH) * self.activation(self.linear_layer_for_glu(hidden_BSH))
        )


class FeedForward(nn.Module):
    def __init__(self, *steps: nn.Module) -> None:
        super().__init__()
        self.ffn = nn.Sequential(*steps)

    def forward(self, hidden_BSH: Tensor) -> Tensor:
        return self.ffn(hidden_BSH)


def feed_forward(
    width: int,
    inner_width: int,
    nonlinearity: str,
    *,
    bias: bool,
    dropout_rate: float,
    initializer: Initializer,
    output_initializer: Initializer,
    inner_dropout_rate: float = 0.0,
) -> FeedForward:
    """Build a transformer layer's feed-forward network: width -> `inner_width` -> nonlinearity -> width."""
    widen = partial(linear, width, inner_width, bias, initializer)
    activation = ACTIVATIONS[GATES.get(nonlinearity, nonlinearity)]()
    if nonlinearity in GATES:
        first: nn.Module = GatedDense(widen(), widen(), activation, dropout(inner_dropout_rate))
    else:
        first = dense(widen(), activation, dropout(inner_dropout_rate))
    second = dense(linear(inner_width, width, bias, output_initializer), dropout(dropout_rate))
    return FeedForward(first, second)
