"""A batch whose tokens are sorted by expert is split, unless the order matters. Skipped memory holds NaN."""

import pytest
import torch
from torch import nn

from tests.architectures.models import build, make_batch
from tests.models import Custom, rows
from tests.parity import assert_parity


def routed(in_order, put_back, k=1):
    def forward(m, batch):
        h = m.first(batch[0])
        experts, order = h[:, :4].topk(k).indices.flatten().sort()
        result = in_order((h[order // k, None] @ m.experts[experts])[:, 0].tanh())
        return (put_back(result, order).view(len(h), -1, 6).sum(1) - batch[0]).square().mean()

    torch.manual_seed(0)
    model = Custom(forward, first=nn.Linear(6, 6))
    model.experts = nn.Parameter(torch.randn(4, 6, 6))
    return model


def by_argsort(x, order):
    return x[order.argsort()]


def written_back(x, order):
    result = torch.zeros_like(x)
    result[order] = x
    return result


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(
    "put_back", [by_argsort, written_back, lambda x, order: torch.zeros_like(x).index_add(0, order, x)]
)
def test_rows_that_are_sorted_and_put_back_are_split(tmp_path, put_back, k):
    plan = assert_parity(routed(torch.sin, put_back, k), rows(), tmp_path, num_stages=2, micro_batch_size=2)
    assert plan.num_micro_batches > 1


@pytest.mark.parametrize(
    ("in_order", "put_back"),
    [
        (lambda x: x.cumsum(0), by_argsort),
        (lambda x: x * torch.arange(len(x))[:, None], by_argsort),  # as a capacity limit does
        (lambda x: x.flip(0), by_argsort),
        (torch.sin, lambda x, order: x),
        (torch.sin, lambda x, order: x[order]),
        (torch.sin, lambda x, order: by_argsort(x, order) * order[:, None]),
    ],
)
def test_the_sort_stays_if_the_order_matters(tmp_path, in_order, put_back):
    plan = assert_parity(routed(in_order, put_back), rows(), tmp_path, num_stages=2, micro_batch_size=2)
    assert plan.num_micro_batches == 1


@pytest.mark.parametrize(("name", "codegen"), [("mixtral", True), ("gpt_oss", False)])
def test_a_mixture_of_experts_of_transformers_is_split(tmp_path, name, codegen):
    batches = [make_batch(name, seed) for seed in range(2)]
    plan = assert_parity(build(name), batches, tmp_path, num_stages=2, micro_batch_size=2, codegen=codegen)
    assert plan.num_micro_batches == 2
