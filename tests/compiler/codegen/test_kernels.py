"""Every generated kernel against torch's, at awkward shapes, strides and values."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from csrun.compiler.codegen.cpp import calls, pointwise, segments
from csrun.compiler.planning import planner
from csrun.model_api.host_calls import call_on_host
from tests.models import Custom
from tests.parity import sgd, start_pipeline


def compare(folder, functions, inputs, micro_batch_size, threads=1, **tolerances):
    """Each function's result and its gradient, from one build of generated code and from torch."""
    seen = []

    def loss(m, batch):
        for name, function in functions.items():
            given = [x * m.one if x.is_floating_point() else x for x in batch[name]]
            result = function(*given)
            call_on_host(lambda *pair: seen.append(pair), name, result)
            if result.requires_grad:
                ramp = torch.linspace(-1, 2, result.numel()).view(result.shape)
                wanted = [x for x in given if x.requires_grad]
                grads = torch.autograd.grad(result, wanted, ramp.to(result.dtype), materialize_grads=True)
                for index, grad in enumerate(grads):
                    call_on_host(lambda *pair: seen.append(pair), f"gradient {index} of {name}", grad)
        return (m.one * batch["rows"]).sum()

    model, batch = Custom(loss, one=nn.Parameter(torch.ones(()))), {"rows": torch.ones(6), **inputs}
    model(batch)
    expected, seen[:] = dict(seen), []
    settings = {
        "codegen": True,
        "target_cores": threads,
        "num_stages": 1,
        "micro_batch_size": micro_batch_size,
    }
    with start_pipeline(model, [batch], folder, optimizer=sgd(model.parameters()), **settings) as pipeline:
        list(pipeline.run(range(1)))
    assert dict(seen).keys() == expected.keys() >= functions.keys()
    for name, value in seen:
        torch.testing.assert_close(
            value, expected[name], equal_nan=True, msg=lambda text, name=name: f"{name}: {text}", **tolerances
        )


@pytest.fixture
def generated(monkeypatch):
    """The names of the ops that generated code ran. It gets all that it can run, whatever the timings."""
    names, kernel_calls = [], segments.kernel_calls

    def noting(ops, stored):
        names.extend(op.name for op in ops)
        return kernel_calls(ops, stored)

    monkeypatch.setattr(segments, "kernel_calls", noting)
    monkeypatch.setattr(planner, "time_units", lambda *_: {})
    return names


ELEMENTWISE = {
    "arithmetic": lambda x: (1 - x) * x / 3 - torch.add(x, x, alpha=2) + (-x).abs(),
    "powers": lambda x: x**2 + x**3,
    "nearly a square": lambda x: x**2.000004,
    "roots": lambda x: x.sqrt() + x.rsqrt() + x.reciprocal(),
    "exp": torch.exp,
    "gelu": F.gelu,
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
    "choices": lambda x: torch.where(x > 0, x, 2.0).masked_fill(x <= -1, -torch.inf) * (x != 0) * (x == x),
    "logic": lambda x: torch.logical_or(torch.logical_and(x > 1, x), torch.logical_not(x < 5)),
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
    assert {key.split()[0] for key in tables} - set(generated) <= {"accumulate", "dropout"}


def test_elementwise_in_bfloat16(tmp_path, generated):
    functions = {
        name: lambda x, name=name: ELEMENTWISE[name](x.bfloat16())
        for name in ("gelu", "relu", "silu", "strides")
    } | {"casts": lambda x: x.bfloat16().float() * x, "sum": lambda x: x.bfloat16().sum(0)}
    x = torch.linspace(-4, 4, 6 * 200).view(6, -1)
    compare(tmp_path, functions, dict.fromkeys(functions, (x,)), 6, rtol=0.02, atol=0.02)
    assert {"gelu", "_to_copy", "sum"} <= set(generated)


@pytest.mark.parametrize(("micro_batch_size", "threads", "length"), [(2, 1, 700), (6, 3, 70_000)])
def test_rows(tmp_path, generated, micro_batch_size, threads, length):
    functions = {
        "softmax": lambda x: x.masked_fill(x < -20, -torch.inf).softmax(-1),
        "safe softmax": lambda x: torch.ops.aten._safe_softmax(x.masked_fill(x[:, :1] < 0, -torch.inf), -1),
        "log softmax": lambda x: x.log_softmax(-1) / length,
        "sums": lambda x: x.view(6, -1, 70).sum(1).sum(-1, keepdim=True) + x[:, ::2].sum(1, keepdim=True),
        "pieces": lambda x: torch.cat([x[:, 5:], -x[:, :3]], 1),
        "total": lambda x: (x.sum(0) + x.t().sum(1) + x.sum()) / length,
        "batched": lambda x: x.view(6, -1, 70)[:, :90] @ x.view(6, -1, 70)[:, :50].transpose(1, 2) / 99,
        "layer norm": lambda x, gain, bias: F.layer_norm(x.view(6, -1, 350) + 3, [350], gain, bias),
    }
    torch.manual_seed(0)
    inputs = dict.fromkeys(functions, (torch.randn(6, length) * 9,))
    inputs["layer norm"] += (torch.randn(350), torch.randn(350))
    compare(tmp_path, functions, inputs, micro_batch_size, threads, rtol=2e-4, atol=5e-4 * threads)
    elsewhere = {"mm", "addmm", "accumulate_matmul", "collect", "cross_entropy"}
    assert {name for name in calls.CALLS if "attention" not in name} - set(generated) <= elsewhere


@pytest.mark.parametrize(
    ("dtype", "threads", "tolerance"), [(torch.float32, 3, 2e-5), (torch.bfloat16, 1, 0.1)]
)
def test_attention(tmp_path, generated, dtype, threads, tolerance):
    def attend(causal, scale=None):
        def function(*tensors):
            query, key, value = (x.to(dtype).transpose(1, 2) for x in tensors[:3])
            mask = tensors[3] if len(tensors) > 3 else None
            return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)

        return function

    torch.manual_seed(0)
    functions, inputs = {}, {}
    for queries, keys, size, causal in [
        (130, 130, 64, True),
        (7, 53, 20, True),
        (53, 7, 5, True),
        (50, 33, 80, False),
        (1, 1, 8, False),
    ]:
        name = f"{queries} by {keys}"
        functions[name] = attend(causal)
        inputs[name] = tuple(torch.randn(2, length, 3, size) for length in (queries, keys, keys))
    mask = torch.rand(2, 1, 50, 33) > 0.5
    mask[0, 0, 3] = False  # a query that sees nothing
    functions["masked"], inputs["masked"] = attend(False, 0.3), (*inputs["50 by 33"], mask)
    ragged = torch.arange(130) < torch.randint(131, (2, 3, 130, 1)) * (torch.arange(130)[:, None] % 20 > 7)
    ragged &= torch.arange(130) <= torch.arange(130)[:, None]
    functions["ragged"], inputs["ragged"] = attend(False), (*inputs["130 by 130"], ragged)
    compare(tmp_path, functions, inputs, 10**6, threads, rtol=tolerance, atol=tolerance)
    assert sum("attention" in name for name in generated) == 2 * len(functions)


def test_matmuls(tmp_path, generated):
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
    compare(tmp_path, functions, inputs, 10**6, threads=4, rtol=1e-4, atol=4e-4)
    assert sum(name.endswith("mm") for name in generated) == 3 * len(functions)
