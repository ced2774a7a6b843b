"""Train a workload in stock PyTorch until killed: `python -m benchmarks.peer WORKLOAD PEER`.

A peer has its batches ready in memory, uses a fused optimizer, and never reads the loss.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.data import BATCHES
from benchmarks.workloads import WORKLOADS, Workload


def loss_function(workload: Workload, model: nn.Module, peer: str) -> Callable[[Any], Tensor]:
    if peer == "packed":
        assert workload.packed_loss
        return partial(workload.packed_loss, model.model)
    return torch.compile(model) if peer == "compile" else model


def train(workload: Workload, peer: str) -> None:
    torch.manual_seed(1)
    model = workload.model().train()
    loss = loss_function(workload, model, peer)
    batches = list(itertools.islice(workload.loader(workload.batch_size), BATCHES))
    options = dict(workload.optimizer)
    optimizer_class = getattr(torch.optim, options.pop("optimizer_type"))
    optimizer = optimizer_class(model.parameters(), options.pop("learning_rate"), fused=True, **options)
    for step, batch in enumerate(itertools.cycle(batches), start=1):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % workload.log_steps == 0:
            print(f"Step={step},", flush=True)  # as in csrun's log


if __name__ == "__main__":
    train(WORKLOADS[sys.argv[1]], sys.argv[2])
