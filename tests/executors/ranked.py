"""A toy model for several ranks, with faults to order and a record of what each rank was given."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, DistributedSampler

from csrun.trainer.exits import reported_exits
from csrun.trainer.recipe import UserCode
from csrun.trainer.target import Target
from csrun.trainer.trainer import Trainer
from modelzoo.common.pytorch import cb_model
from tests.trainer import toy


class Model(toy.Model):
    """One layer is never used, and another only for some batches."""

    def __init__(self, params):
        super().__init__(params)
        self.never, self.sometimes = nn.Linear(4, 4), nn.Linear(4, 4)
        self.batch_norm = nn.BatchNorm1d(4) if params["model"].get("batch_norm") else nn.Identity()
        self.settings, self.calls = params["model"], 0
        if self.settings.get("weighted"):
            self.loss_denominator = lambda batch: 1 + batch[1].sum()

    def forward(self, batch):
        inputs, labels = batch
        self.calls += 1
        if folder := self.settings.get("record"):
            name = f"{os.environ['RANK']}-{cb_model.is_master_ordinal()}-{self.training}"
            with Path(folder, name).open("a") as record:
                print(*inputs[:, 0].tolist(), file=record)
        rank, call, fault = self.settings.get("fault", (None, None, None))
        if (str(rank), call) == (os.environ.get("RANK"), self.calls):
            inputs = FAULTS[fault](inputs)
        inputs = self.batch_norm(inputs)
        return super().forward((self.sometimes(inputs) if inputs[0, 0] > 0.5 else inputs, labels))


FAULTS = {
    "nan": lambda inputs: inputs * torch.nan,
    "error": lambda inputs: 1 / 0,
    "term": lambda inputs: signal.raise_signal(signal.SIGTERM) or inputs,
    "kill": lambda inputs: signal.raise_signal(signal.SIGKILL),
}


def train_data(params):
    settings = params["train_input"]
    if settings.get("shards_itself") and dist.is_initialized():
        points = toy.Points(settings)
        return DataLoader(points, settings["batch_size"], sampler=DistributedSampler(points))
    return toy.loader(settings)


CODE = UserCode(Model, train_data, toy.eval_data)


def code_for(params):
    schedulers = {
        "step": lambda optimizer, _: StepLR(optimizer, 1, 0.7),
        "plateau": lambda optimizer, _: ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
    }
    return replace(CODE, scheduler_fn=schedulers.get(params["model"].get("scheduler")))


def run_as_rank(rank, count, params, log, float16):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if float16:  # which only a GPU would choose
        Target.autocast = torch.float16
    with reported_exits():
        Trainer.from_params(params, code_for(params)).run()
