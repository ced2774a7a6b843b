import itertools

import pytest
import torch
from torch import nn

from csrun.compiler.request import PipelineSettings
from csrun.data.batch_source import BatchSource
from csrun.executors.interface import Workload
from csrun.executors.parity import check_parity
from csrun.model_api.fixed_noise import FixedNoise
from csrun.optim.update_rule import UpdateRule
from csrun.runtime.updater import Updater
from tests.compiler.tracing.test_trace import around, clamped_weights, running_mean
from tests.models import Custom, classifier, rows

MODELS = {
    "dropout and BatchNorm": lambda: classifier(nn.Dropout(0.3), nn.Linear(6, 6), nn.BatchNorm1d(6), depth=2),
    "noise": lambda: around(lambda m, h: h + torch.randn_like(h) * torch.rand(6).add_(1)),
    "a rebound buffer": lambda: around(running_mean),
    "rebound weights": lambda: around(clamped_weights),
    "attention": lambda: Custom(
        lambda m, batch: m.layer(batch[0].view(-1, 3, 2))[..., 0].square().mean(),
        layer=nn.TransformerEncoderLayer(2, 1, 8, dropout=0.2, batch_first=True, norm_first=True),
    ),
}


def check(model, folder, training=True):
    rule = UpdateRule(torch.optim.Adam(model.parameters()), lambda _: 1e-3, 2, max_gradient_norm=0.5)
    workload = Workload(model, BatchSource(rows(), 0, repeat=training), 0, rule if training else None)
    return check_parity(workload, PipelineSettings(folder, 3, 4, codegen=False), 3)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_parity_holds(tmp_path, capsys, name, training):
    torch.manual_seed(0)
    assert check(MODELS[name](), tmp_path, training), capsys.readouterr().out


def test_a_gradient_that_is_off_by_a_thousandth_is_found(tmp_path, monkeypatch, capsys):
    apply = Updater.apply

    def skewed(self, gradients, *rest):
        return apply(
            self, {n: g * (1.001 if n == "net.2.weight" else 1) for n, g in gradients.items()}, *rest
        )

    monkeypatch.setattr(Updater, "apply", skewed)
    assert not check(classifier(), tmp_path)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("net.2 ")]
    assert line.endswith("past the tolerance")


def test_a_fault_in_the_order_of_the_data_is_found(tmp_path, monkeypatch):
    read = BatchSource.read
    monkeypatch.setattr(
        BatchSource, "read", lambda source, *args: itertools.islice(read(source, *args), 1, None)
    )
    assert not check(classifier(), tmp_path)


def test_dropout_is_off_and_noise_repeats():
    x = torch.randn(100)
    with FixedNoise():
        torch.testing.assert_close(nn.functional.dropout(x, 0.3), x)
        assert torch.equal(torch.randn(5), torch.randn(5))
