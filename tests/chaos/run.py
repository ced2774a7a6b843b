"""The job that the faults strike: a user's run.py with dropout, shuffling, noise and two shapes of batch."""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from modelzoo.common.pytorch.run_utils import run


class Model(nn.Module):
    def __init__(self, params):
        super().__init__()
        width = params["model"]["width"]
        self.layers = nn.Sequential(
            *(nn.Linear(8, width), nn.LayerNorm(width), nn.ReLU(), nn.Dropout(0.2)),
            *(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.2)),
            nn.Linear(width, 4),
        )
        self.shift = torch.linspace(-1, 1, 8)  # the compiler stores a constant in a file of its own

    def forward(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self.layers(points + self.shift), labels)


class Points(Dataset):
    def __init__(self, settings):
        self.points = torch.randn(settings["size"], 8, generator=torch.Generator().manual_seed(0))
        self.seconds, self.gate = settings["seconds_per_batch"], Path(settings["gate"])

    def __len__(self):
        return len(self.points)

    def __getitems__(self, indices):
        time.sleep(self.seconds)  # so that the job lasts long enough to be struck, and costs no more
        self.wait_at_the_gate()
        return [(point + 0.1 * torch.randn(8), point[:4].argmax()) for point in self.points[indices]]

    def wait_at_the_gate(self):
        while self.gate.exists():
            time.sleep(0.05)


def loader(settings):
    options = {key: settings[key] for key in ("batch_size", "shuffle", "num_workers")}
    return DataLoader(Points(settings), **options)


if __name__ == "__main__":
    run(Model, lambda params: loader(params["train_input"]), lambda params: loader(params["eval_input"]))
