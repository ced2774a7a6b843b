"""torch's own layers, initialised as a params file asks."""

from typing import Annotated, Literal

from torch import nn

from modelzoo.transformers.pytorch.initializers import Initializer
from modelzoo.transformers.spelling import any_case

NormType = Annotated[Literal["layernorm", "biasless-layernorm", "rmsnorm"], any_case()]


def linear(inputs: int, outputs: int, bias: bool, initializer: Initializer) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    initializer.fill(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def embedding(entries: int, width: int, initializer: Initializer) -> nn.Embedding:
    table = nn.Embedding(entries, width)
    initializer.fill(table.weight)
    return table


def dropout(rate: float) -> nn.Module:
    return nn.Dropout(rate) if rate else nn.Identity()


def norm(norm_type: NormType, width: int, eps: float) -> nn.Module:
    if norm_type == "rmsnorm":
        return nn.RMSNorm(width, eps)
    return nn.LayerNorm(width, eps, bias=norm_type == "layernorm")
