import math

import pytest
import torch
from torch import tensor

from csrun.errors import UserError
from csrun.model_api.host_calls import divert_host_calls
from csrun.model_api.metrics import collect_metrics
from modelzoo.common.pytorch.metrics import (
    AccuracyMetric,
    CBMetric,
    DeviceOutputs,
    FBetaScoreMetric,
    PerplexityMetric,
)


class WorstError(CBMetric):
    def init_state(self):
        self.errors = []

    def update_on_device(self, labels, predictions):
        return DeviceOutputs(kwargs={"error": (labels - predictions).abs()})

    def update_on_host(self, error):
        self.errors.append(error)

    def compute(self):
        return float(torch.cat(self.errors).max())


def test_accuracy_counts_samples_not_batches():
    metric = AccuracyMetric(name="accuracy")
    metric(labels=tensor([1, 2, 3]), predictions=tensor([[1], [2], [0]]))
    metric(tensor([4, 5]), tensor([0, 5]), weights=tensor([2.0, 0.0]), dtype=torch.float16)
    assert (metric.compute(), metric.num_updates) == (2 / 5, 2)
    metric.reset()
    assert math.isnan(metric.compute())


def test_perplexity_pools_unmasked_tokens():
    metric = PerplexityMetric()
    metric(labels=torch.zeros(2, 2), loss=tensor(3.0), weights=tensor([[1, 0], [0, 0]]))
    metric(labels=torch.zeros(2, 2), loss=tensor(7.0))
    assert metric.compute() == pytest.approx(math.exp(10 / 5))
    metric(labels=torch.zeros(1), loss=tensor(1e9))
    assert metric.compute() == math.inf


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 3 / 6),
        ({"average_type": "macro"}, (4 / 5 + 2 / 5 + 0) / 3),
        ({"ignore_labels": [0]}, 2 / 7),
        ({"ignore_labels": [1, 2], "beta": 2}, 5 * (2 / 3) / (4 + 2 / 3)),
    ],
)
def test_f_score(options, expected):
    metric = FBetaScoreMetric(num_classes=3, **options)
    metric(labels=tensor([0, 0, 0, -100]), predictions=tensor([0, 0, 1, 2]))
    metric(labels=tensor([1, 1, 2]), predictions=tensor([1, 2, 1]))
    assert metric.compute() == pytest.approx(expected)


def test_misuse_is_named():
    with pytest.raises(UserError, match=r"shape \[4, 10\] for labels of shape \[4\].*argmax"):
        AccuracyMetric()(torch.zeros(4), torch.zeros(4, 10))
    with pytest.raises(UserError, match="class 2, but its num_classes is 2"):
        FBetaScoreMetric(2)(tensor([2]), tensor([0]))
    with pytest.raises(UserError, match="'micro' or 'macro'"):
        FBetaScoreMetric(2, average_type="mean")


def test_only_metrics_made_in_the_block_are_collected():
    with collect_metrics() as metrics:
        AccuracyMetric(name="a"), AccuracyMetric(name="a"), WorstError()
    AccuracyMetric(name="later")
    assert [metric.name for metric in metrics] == ["a", "a_1", "WorstError"]


def test_a_users_metric_accumulates_only_on_the_host_and_keeps_its_own_copy():
    metric, calls = WorstError(), []
    with divert_host_calls(calls.append):
        metric(tensor([1.0, 5.0]), tensor([2.0, 2.0]))
    assert metric.num_updates == 0
    (call,) = calls
    call.function(*call.args, **call.kwargs)
    call.args[1]["error"].zero_()
    assert metric.compute() == 3
    metric.reset()
    assert metric.errors == []
