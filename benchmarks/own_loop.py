"""A hand-written loop that trains until killed: `python -m benchmarks.own_loop WORKLOAD csrun|eager`."""

import itertools
import sys
from typing import Any

import torch
from torch.nn import functional as F

import csrun
from benchmarks.workloads import WORKLOADS, Workload


def train(workload: Workload, contender: str) -> None:
    torch.manual_seed(1)
    model: Any = workload.model().train().model
    if contender == "csrun":
        model = csrun.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), workload.optimizer["learning_rate"])
    epochs = itertools.repeat(workload.loader(workload.batch_size))
    for step, batch in enumerate(itertools.chain.from_iterable(epochs), start=1):
        if workload.own_loop == "loss outside":
            inputs = {name: value for name, value in batch.items() if name != "labels"}
            loss = F.cross_entropy(model(**inputs).logits, batch["labels"])
        else:
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step={step}, Loss={loss.item():.5f}", flush=True)  # as in csrun's log


if __name__ == "__main__":
    train(WORKLOADS[sys.argv[1]], sys.argv[2])
