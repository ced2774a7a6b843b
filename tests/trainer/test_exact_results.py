"""Averages, modes and saved values that are easy to get slightly wrong, on CPU and on CSX."""

import copy
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.optim.update_rule import UpdateRule
from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from tests.models import Custom
from tests.trainer import toy

CSX = {"target_device": "CSX", "codegen": False, "num_stages": 2}
everywhere = pytest.mark.parametrize("device", [{"target_device": "CPU"}, CSX], ids=["CPU", "CSX"])


def two_layers(forward, **others):
    torch.manual_seed(0)
    return Custom(forward, net=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)), **others)


def train(model, data, folder, steps, per_step=1, **settings):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rule = UpdateRule(torch.optim.SGD(weights, 0.5), batches_per_step=per_step)
    Trainer.from_objects(model, rule, data, model_dir=folder, max_steps=steps, seed=1, **settings).run()
    return model.state_dict()


def train_plainly(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return model.state_dict()


@everywhere
def test_accumulated_token_means_equal_one_large_batch(tmp_path, device):
    model = two_layers(lambda m, batch: F.cross_entropy(m.net(batch[0]), batch[1]))
    inputs, labels = torch.randn(8, 4), torch.tensor([0, 1, 2, 1, -100, -100, 2, -100])
    expected = train_plainly(copy.deepcopy(model), [(inputs, labels)] * 2)
    model.loss_denominator = lambda batch: (batch[1] >= 0).sum()
    halves = list(zip(inputs.split(4), labels.split(4), strict=True))
    torch.testing.assert_close(train(model, halves, tmp_path, 2, 2, **device), expected)


@everywhere
def test_a_frozen_teacher_stays_in_eval_mode(tmp_path, device):
    teacher = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)).requires_grad_(False).eval()
    model = two_layers(lambda m, x: F.mse_loss(m.net(x), m.teacher(x)), teacher=teacher)
    data = list(torch.randn(3, 8, 4))
    expected = train_plainly(copy.deepcopy(model), data)
    torch.testing.assert_close(train(model, data, tmp_path, 3, **device), expected)


def test_int32_labels_are_accepted(tmp_path):
    model = two_layers(lambda m, batch: F.cross_entropy(m.net(batch[0]), batch[1]))
    inputs, labels = torch.randn(8, 4), torch.arange(8) % 3
    expected = train_plainly(copy.deepcopy(model), [(inputs, labels)])
    torch.testing.assert_close(train(model, [(inputs, labels.int())], tmp_path, 1, **CSX), expected)


def test_fields_that_the_model_never_reads_cost_no_compile(tmp_path):
    data = [
        SimpleNamespace(x=torch.ones(2, 4), mean=np.mean([n, 1]), text="a" * n, spans=[[1] * n, []])
        for n in range(9)
    ]
    train(two_layers(lambda m, batch: m.net(batch.x).square().mean()), data, tmp_path, 9, **CSX)
    performance = json.loads((tmp_path / "performance.json").read_text())
    assert performance["execution_strategy"] == "pipeline" and performance["num_shapes_compiled"] <= 2


@everywhere
@pytest.mark.parametrize("workers", [0, 2])
def test_fields_that_share_memory_see_each_others_writes(tmp_path, device, workers):
    def forward(m, batch):
        batch[0].mul_(0.5)
        return F.mse_loss(m.net(batch[0]), batch[1])

    def collate(samples):
        stacked = torch.stack(samples)
        return stacked[:, :4], stacked[:, 2:]

    model = two_layers(forward)
    loader = DataLoader(torch.randn(12, 5), 4, collate_fn=collate, num_workers=workers)
    expected = train_plainly(copy.deepcopy(model), loader)
    torch.testing.assert_close(train(model, loader, tmp_path, 3, **device), expected)


class Counting:
    """Each copy counts its own loads, from a number that its worker sets."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loads += 1
        return torch.tensor([index, self.loads, 1.0, 2.0]) / 10


class Rotating:
    def __init__(self):
        self.order = list(range(10))

    def __iter__(self):
        self.order = self.order[3:] + self.order[:3]
        return iter(self.order)


def counting_loader(workers, **options):
    def start(worker_id):
        torch.utils.data.get_worker_info().dataset.loads = 5 * worker_id

    return DataLoader(Counting(), 2, sampler=Rotating(), num_workers=workers, worker_init_fn=start, **options)


@everywhere
@pytest.mark.parametrize(
    ("workers", "persistent"), [(1, True), (3, True), (1, False), (2, False), (7, False)]
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_last_for_one_epoch_unless_they_are_persistent(tmp_path, device, workers, persistent):
    model = two_layers(lambda m, x: (m.net(x) - x[:, :3]).square().mean() / 4)
    plain, loader = (counting_loader(workers, persistent_workers=persistent) for _ in range(2))
    expected = train_plainly(copy.deepcopy(model), [batch for _ in range(4) for batch in plain][:18])
    torch.testing.assert_close(train(model, loader, tmp_path, 18, **device), expected)


def test_the_fallback_takes_over_a_sampler_in_a_later_epoch(tmp_path):
    def forward(m, x):
        return (m.net(x) - x[:, :3]).square().mean() / (4 if len(x) == 2 else 4 + float(x.numpy().sum()))

    def make_loader():
        loader = counting_loader(2)
        loader.collate_fn = lambda rows: torch.stack(rows[: 1 if rows[0][:2].tolist() == odd else 2])
        return loader

    model, odd = two_layers(forward), torch.tensor([0.9, 0.1]).tolist()  # the first batch of epoch 3
    plain = make_loader()
    expected = train_plainly(copy.deepcopy(model), [batch for _ in range(4) for batch in plain])
    torch.testing.assert_close(train(model, make_loader(), tmp_path, 20, **CSX), expected)
    assert json.loads((tmp_path / "performance.json").read_text())["eager_steps"] == 1


@everywhere
def test_each_evaluation_gets_new_workers(tmp_path, device):
    model = two_layers(lambda m, x: m.net(x).sum() * 0 + x[:, 1].mean())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = {"mode": "train_and_eval", "max_steps": 3, "eval_frequency": 1, "model_dir": tmp_path}
    Trainer.from_objects(model, optimizer, [torch.ones(2, 4)], counting_loader(1), **settings, **device).run()
    assert list(toy.scalars(tmp_path / "eval")["loss"].values()) == pytest.approx([0.55] * 3)


@everywhere
def test_a_checkpoint_holds_the_current_learning_rate(tmp_path, device):
    warm_up = {"scheduler": "Linear", "initial_learning_rate": 0.0, "end_learning_rate": 0.1, "steps": 10}
    toy.run_toy(tmp_path, optimizer={"learning_rate": [warm_up]}, **device)
    assert toy.saved(tmp_path, 6)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.05)


def test_a_run_whose_last_evaluation_did_not_finish_completes_it(tmp_path):
    toy.run_toy(tmp_path, mode="train_and_eval", eval_frequency=6)
    expected = toy.scalars(tmp_path / "eval")["loss"]
    shutil.rmtree(tmp_path / "eval")
    toy.run_toy(tmp_path, mode="train_and_eval", eval_frequency=6)
    assert toy.scalars(tmp_path / "eval")["loss"] == expected != {}
    with pytest.raises(UserError, match="has been reached"):
        toy.run_toy(tmp_path, mode="train_and_eval", eval_frequency=6)


def test_a_method_of_another_framework_gets_a_warning(tmp_path):
    class Lightning(toy.Model):
        def configure_optimizers(self):
            raise AssertionError

    toy.run_toy(tmp_path, UserCode(Lightning, toy.train_data))
    assert "does not call Lightning.configure_optimizers" in (tmp_path / "train/run.log").read_text()
