"""Each workload as one would write it for stock PyTorch, with nothing of csrun's in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class PeerModel:
    layers: nn.Sequential
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    inputs: Tensor
    targets: Tensor


def fc_mnist(batch_size: int) -> PeerModel:
    hidden = [nn.Sequential(nn.Linear(width, 50), nn.ReLU()) for width in [784] + [50] * 9]
    return PeerModel(
        layers=nn.Sequential(*hidden, nn.Linear(50, 10)),
        loss=nn.functional.cross_entropy,
        optimizer=partial(torch.optim.SGD, lr=0.001, momentum=0.9, fused=True),
        inputs=torch.randn(batch_size, 784),
        targets=torch.randint(10, (batch_size,)),
    )
