"""Every generated kernel against torch's, at awkward shapes, strides and values."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from csrun.compiler.native import calls, library, pointwise
from csrun.state.host_calls import call_on_host
from tests.models import Custom
from tests.parity import sgd, start_pipeline


def compare(folder, functions, inputs, micro_batch_size, **tolerances):
    """Each function's result and its gradient, from one build of generated code and from torch."""
    seen = []

    def loss(m, batch):
        for name, function in functions.items():
            given = [x * m.one if x.is_floating_point() else x for x in batch[name]]
            result = function(*given)
            call_on_host(lambda value, name=name: seen.append((name, value)), result)
            if result.requires_grad:
                ramp = torch.linspace(-1, 2, result.numel()).view(result.shape)
                for slope in torch.autograd.grad(result, given[:1], ramp):
                    call_on_host(lambda value, name=name: seen.append((f"gradient of {name}", value)), slope)
        return (m.one * batch["rows"]).sum()

    model, batch = Custom(loss, one=nn.Parameter(torch.ones(()))), {"rows": torch.ones(6), **inputs}
    model(batch)
    expected, seen[:] = dict(seen), []
    settings = {"codegen": True, "target_cores": 1, "micro_batch_size": micro_batch_size}
    with start_pipeline(model, [batch], folder, optimizer=sgd(model.parameters()), **settings) as pipeline:
        list(pipeline.run(range(1)))
    assert dict(seen).keys() == expected.keys()
    for name, value in seen:
        torch.testing.assert_close(
            value, expected[name], equal_nan=True, msg=lambda text, name=name: f"{name}: {text}", **tolerances
        )


@pytest.fixture
def generated(monkeypatch):
    """The ops that were given to generated code."""
    ops, segment = [], library.Library.segment
    monkeypatch.setattr(
        library.Library, "segment", lambda self, run, *rest: ops.extend(run) or segment(self, run, *rest)
    )
    return ops


ELEMENTWISE = {
    "arithmetic": lambda x: (1 - x) * x / 3 - torch.add(x, x, alpha=2) + (-x).abs(),
    "powers": lambda x: x**2 + x**3,
    "roots": lambda x: x.sqrt() + x.rsqrt() + x.reciprocal(),
    "exp": torch.exp,
    "gelu": F.gelu,
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
    "choices": lambda x: torch.where(x > 0, x, 2.0).masked_fill(x <= -1, -torch.inf) * (x != 0) * (x == x),
    "types": lambda x: (x < 1).long() + (x >= 3).int() + x.nan_to_num(0).long() + x.bool(),
    "fills": lambda x: (
        x.clone().fill_(2)
        + torch.ones_like(x)
        + torch.full_like(x, 3)
        + torch.zeros(1)
        + torch.ones(1)
        + torch.full([1], 5.0)
    ),
    "strides": lambda x: x.t()[1:, :, None] * x.t()[:-1, None, :],
    "empty": lambda x: torch.empty_like(x).mul(0).nan_to_num(),
}


def test_elementwise(tmp_path, generated):
    special = torch.tensor([0, torch.nan, 1e-20, -1e-4, 90, -110])
    x = torch.cat([torch.linspace(-12, 12, 6 * 200).view(6, -1), special[:, None]], 1)
    compare(tmp_path, ELEMENTWISE, dict.fromkeys(ELEMENTWISE, (x,)), 6, rtol=2e-5, atol=2e-6)
    tables = {*pointwise._ANY_TYPE, *pointwise._FLOAT, *pointwise._COMPARISONS}
    assert {key.split()[0] for key in tables} - {op.name for op in generated} <= {"accumulate"}


@pytest.mark.parametrize("micro_batch_size", [2, 6])
def test_rows(tmp_path, generated, micro_batch_size):
    functions = {
        "softmax": lambda x, _: x.masked_fill(x < -20, -torch.inf).softmax(-1),
        "loss": lambda x, target: F.cross_entropy(x, target, reduction="none"),
        "sums": lambda x, _: x.view(6, 10, 70).sum(1).sum(-1, keepdim=True) + x[:, ::2].sum(1, keepdim=True),
        "total": lambda x, _: x.sum(0) + x.t().sum(1) + x.sum(),
    }
    torch.manual_seed(0)
    inputs = dict.fromkeys(functions, (torch.randn(6, 700) * 9, torch.tensor([0, 699, -100, 5, 5, 1])))
    compare(tmp_path, functions, inputs, micro_batch_size, rtol=1e-4, atol=1e-4)
    untested = calls.CALLS.keys() - {op.name for op in generated}
    assert untested <= {"mm", "addmm", "accumulate_product", "collect"}


def test_products(tmp_path, generated):
    torch.manual_seed(0)
    pick = random.Random(0).choice
    shapes = [(1, 1, 1), (128, 50, 784), (97, 1030, 300), (200, 130, 513)]
    shapes += [tuple(pick([1, 2, 5, 6, 7, 16, 17, 33, 65, 70]) for _ in range(3)) for _ in range(8)]
    forms = {
        "plain": lambda a, b, bias: torch.addmm(bias, a, b),
        "transposed": lambda a, b, bias: a.t().contiguous().t() @ b.t().contiguous().t(),
        "strided": lambda a, b, bias: a[::2] @ b[:1, ::3].expand(len(b), -1),
    }
    functions, inputs = {}, {}
    for index, (m, n, k) in enumerate(shapes):
        for form in list(forms)[: 2 if index < 4 else 3][index % 2 :]:
            functions[f"{form} {m, n, k}"] = forms[form]
            inputs[f"{form} {m, n, k}"] = (torch.randn(m, k), torch.randn(k, n), torch.randn(n))
    compare(tmp_path, functions, inputs, 10**6, rtol=1e-4, atol=2e-4)
    assert sum(op.name.endswith("mm") for op in generated) == 2 * len(functions)
