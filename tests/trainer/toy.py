"""A small model with dropout, its data, and ways to run it. As a script, it is a user's run.py."""

import copy
import random
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset

from csrun.checkpoint import load
from csrun.model_api.metrics import AccuracyMetric
from csrun.model_api.summaries import scalar_summary
from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.common.pytorch.run_utils import run

PARAMS = {
    "model": {"width": 8, "classes": 3, "dropout": 0.0},
    "train_input": {"size": 40, "batch_size": 8, "shuffle": False},
    "eval_input": {"size": 10, "batch_size": 4, "shuffle": False},
    "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.1, "momentum": 0.9},
    "runconfig": {"target_device": "CPU", "max_steps": 6, "seed": 1},
}


class Model(nn.Module):
    def __init__(self, params):
        super().__init__()
        settings = params["model"]
        self.hidden = nn.Linear(4, settings["width"])
        self.norm = nn.LayerNorm(settings["width"])
        self.dropout = nn.Dropout(settings["dropout"])
        self.head = nn.Linear(settings["width"], settings["classes"])
        self.accuracy = AccuracyMetric(name="eval/accuracy")
        self.is_static = settings.get("is_static", True)

    def forward(self, batch):
        inputs, labels = batch
        inputs = inputs if self.is_static else inputs * random.random()

        logits = self.head(self.dropout(self.norm(self.hidden(inputs)).tanh()))
        self.accuracy(labels, logits.argmax(-1))
        scalar_summary("mean_input", inputs.mean())
        return nn.functional.cross_entropy(logits, labels)


class Points(Dataset):
    def __init__(self, settings):
        self.inputs = torch.randn(settings["size"], 4, generator=torch.Generator().manual_seed(0))
        self.labels = self.inputs[:, :3].argmax(1)
        self.settings = settings

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if index == self.settings.get("fails_at"):
            raise RuntimeError("bad " + "sample")
        point = self.inputs[index] * (torch.nan if index == self.settings.get("nan_at") else 1)
        return point + self.settings.get("noise", 0) * torch.randn(4), self.labels[index]


def loader(settings):
    keys = ("batch_size", "shuffle", "num_workers", "persistent_workers")
    options = {key: settings[key] for key in keys if key in settings}
    return DataLoader(Points(settings), **options)


def train_data(params):
    return loader(params["train_input"])


def eval_data(params):
    return loader(params["eval_input"])


CODE = UserCode(Model, train_data, eval_data)


def make_params(model_dir, model=None, train_input=None, eval_input=None, optimizer=None, **runconfig):
    params = copy.deepcopy(PARAMS)
    changes = {"model": model, "train_input": train_input, "eval_input": eval_input, "optimizer": optimizer}
    for section, change in changes.items():
        params[section] |= change or {}
    params["runconfig"] |= {"model_dir": str(model_dir), **runconfig}
    return params


def run_toy(model_dir, code=CODE, **changes):
    Trainer.from_params(make_params(model_dir, **changes), code).run()


def saved(model_dir, step):
    return load(Path(model_dir) / f"checkpoint_{step}.mdl")


def saved_steps(model_dir):
    return sorted(int(path.stem.split("_")[1]) for path in Path(model_dir).glob("checkpoint_[0-9]*.mdl"))


def scalars(folder):
    """{tag: {step: value}}, as TensorBoard reads them."""
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def assert_identical(first, second):
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
    torch.testing.assert_close(first["optimizer"]["state"], second["optimizer"]["state"], rtol=0, atol=0)


if __name__ == "__main__":
    run(Model, train_data, eval_data)
