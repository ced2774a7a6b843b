"""What models do besides calling layers: it is followed exactly, or refused by name."""

import random
from collections import UserDict, deque, namedtuple
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from csrun.errors import UserError
from tests.models import Custom, rows, with_layers
from tests.parity import assert_parity, start_pipeline


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


@torch.library.custom_op("csrun_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("csrun_tests::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("csrun_tests::gpu_only", mutates_args=(), device_types="cuda")
def gpu_only(x: torch.Tensor) -> torch.Tensor:
    return x + 1


gpu_only.register_fake(torch.empty_like)


def hooked(m, h):
    h.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return h


def without_grad(m, h):
    with torch.no_grad():
        scale = m.b(h).sigmoid()
    return h * scale


def written_in_place(m, h):
    out = torch.zeros(len(h), 6)
    out[:, :3] = h[:, 3:]
    out[:, 3:] += m.b(h).relu_()[:, :3]
    return out.mul_(2)


def running_mean(m, h):
    m.mean = 0.9 * m.mean + 0.1 * h.detach().mean(0)
    m.count += 1
    return (h - m.mean) * m.count


def clamped_weights(m, h):
    m.b.weight.data = m.b.weight.data.clamp(-0.2, 0.2)
    m.c.bias.data.mul_(0.5)
    return m.b(h)


def gradient_penalty(m, h):
    (slope,) = torch.autograd.grad(m.b(h).tanh().sum(), h, create_graph=True)
    return h + slope


def rotated(m, h):
    turn = torch.polar(torch.ones(3), torch.arange(3.0))
    return torch.view_as_real(torch.view_as_complex(h.view(-1, 3, 2)) * turn).flatten(1)


def routed(m, h):
    (chosen,) = torch.where(h[:, 0] > 0)
    return h.index_add(0, chosen, m.b(h[chosen]))


def cached(m, h):
    if m.cache is None:
        m.cache = torch.arange(6.0).cos()
    m.last = h
    return h * m.cache


def changed_literal(m, h):
    count = torch.tensor(1)
    count += (h > 0).sum()
    return h / count.item()


def read_as_numbers(m, h):
    m.count += 1
    m.mean[:] = torch.tensor([1.0, 2, 3, 4, 5, 6])
    return h * m.count.tolist() * torch.tensor([m.count, h.detach().mean(), 2.0]).sum()


def view_of_swapped_data(m, h):
    old = m.mean.data
    m.mean.data = m.mean + 1
    return h * (old + 2 * m.mean)


def moving_average(m, h):
    with torch.no_grad():
        torch._foreach_lerp_([m.mean], [m.b.bias], 0.1)
    return m.b(h) + m.mean


@lru_cache
def triangle(size):
    return torch.ones(size, size).tril()


FOLLOWED = {
    "a literal that changes": changed_literal,
    "buffers read as numbers": read_as_numbers,
    "a view of swapped data": view_of_swapped_data,
    "foreach": moving_average,
    "a custom backward": lambda m, h: Reverse.apply(m.b(h)),
    "a custom op": lambda m, h: cube(m.b(h)),
    "a hook": hooked,
    "no_grad": without_grad,
    "straight through": lambda m, h: h + (h.round() - h).detach(),
    "checkpointing": lambda m, h: checkpoint(lambda x: m.b(x).tanh(), h, use_reentrant=False),
    "reentrant checkpointing": lambda m, h: checkpoint(lambda x: m.b(x).tanh(), h, use_reentrant=True),
    "writes in place": written_in_place,
    "out=": lambda m, h: h * torch.add(h.detach(), 1, out=torch.empty(0)),
    "buffers that change": running_mean,
    "weights that change": clamped_weights,
    "a gradient in the loss": gradient_penalty,
    "complex numbers": rotated,
    "a mask as index": lambda m, h: m.b(h[h[:, 0] > -0.5]),
    "routing": routed,
    "item": lambda m, h: m.b(h) / (h > 0).sum().item() * h.detach().max().item(),
    "literals": lambda m, h: h * torch.tensor([1.0, 2, 3, 4, 5, 6]) * torch.tensor(2).item(),
    "a plain tensor attribute": lambda m, h: h * m.fixed[1:],
    "a cache": cached,
    "as_strided": lambda m, h: m.b(h).as_strided((4, 6), (7, 1), 2),
    "torch.cond": lambda m, h: torch.cond(h.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (h,)),
}


def around(middle):
    def loss(m, batch):
        return m.c(middle(m, m.a(batch[0]))).square().mean()

    buffers = {"mean": torch.zeros(6), "count": torch.zeros((), dtype=torch.int64)}
    return with_layers(
        loss,
        buffers=buffers,
        fixed=torch.arange(7.0) / 7,
        cache=None,
        calls=0,
        helper=SimpleNamespace(queue=deque(maxlen=2)),
    )


@pytest.mark.parametrize("name", FOLLOWED)
def test_followed_exactly(tmp_path, name):
    assert_parity(around(FOLLOWED[name]), rows(), tmp_path, num_stages="per_layer", micro_batch_size=4)


def test_a_nan_in_the_branch_not_taken_stays_there(tmp_path):
    model = around(
        lambda m, h: torch.cond(h.abs().sum() > 0, lambda x: m.b(x), lambda x: m.b(x).sqrt(), (h,))
    )
    assert_parity(model, rows(), tmp_path, reference=around(lambda m, h: m.b(h)))


def test_a_memoised_function_and_a_short_batch(tmp_path):
    class Masked(nn.Linear):
        def forward(self, batch):
            return (super().forward(batch[0]) @ triangle(6)).square().mean()

    assert_parity(Masked(6, 6), rows(8, 3), tmp_path)


def test_a_check_without_a_result_still_fails(tmp_path):
    model = around(lambda m, h: h + torch.linalg.cholesky(-torch.eye(6))[0])
    with start_pipeline(model, rows(), tmp_path) as pipeline, pytest.raises(torch.linalg.LinAlgError):
        list(pipeline.run(range(1)))


def test_spectral_and_weight_norm_and_sparse_embeddings(tmp_path):
    def build():
        torch.manual_seed(0)
        norms = nn.utils.parametrizations
        layers = [
            nn.Embedding(6, 6, sparse=True),
            norms.weight_norm(nn.Linear(6, 6)),
            norms.spectral_norm(nn.Linear(6, 6)),
        ]
        return Custom(lambda m, batch: F.mse_loss(m.net(batch[1]), batch[0]), net=nn.Sequential(*layers))

    def plain_sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    assert_parity(
        build(),
        rows(),
        tmp_path,
        reference=build(),
        make_optimizer=plain_sgd,
        num_stages=3,
        micro_batch_size=2,
    )


def branches(m, h):
    if h.sum() > 0:
        return h
    return -h


def counts(m, h):
    m.calls += 1
    return h * m.calls


def remembers(m, h):
    previous, m.cache = m.cache, h.detach()
    return h if previous is None else h + previous


def updates_attribute(m, h):
    m.fixed = m.fixed + 1
    return h * m.fixed[1:]


def reseeds(m, h):
    torch.manual_seed(0)
    return h + torch.randn(6)


def queues(m, h):
    result = h + sum(m.helper.queue)
    m.helper.queue.append(h.detach())
    return result


REFUSED = {
    "a queue in a helper": (queues, "carries the tensor `helper.queue.0`"),
    "a buffer given to NumPy": (lambda m, h: h * float(m.mean.numpy()[0]), "NumPy"),
    "a branch on a value": (
        branches,
        rf"test_trace.py:{branches.__code__.co_firstlineno + 1}\. Python reads a tensor",
    ),
    "a Python counter": (counts, "changes `calls` in every batch"),
    "Python's random": (lambda m, h: h * random.random(), "random numbers from `random`"),
    "a remembered tensor": (remembers, "carries the tensor `cache`"),
    "a replaced attribute": (updates_attribute, "carries the tensor `fixed`"),
    "a changed attribute": (lambda m, h: h * m.fixed.add_(1)[1:], "carries the tensor"),
    "a fixed seed": (reseeds, "seeds torch's generator"),
    "its own generator": (
        lambda m, h: h + torch.randn(6, generator=torch.Generator()),
        "its own torch.Generator",
    ),
    "NumPy": (lambda m, h: torch.from_numpy(h.detach().numpy()), r"test_trace.py:\d+"),
    "an op without shapes": (lambda m, h: shapeless(h), r"op csrun_tests.shapeless.* at .*test_trace.py:\d+"),
    "an op without a kernel": (
        lambda m, h: h * gpu_only(h.detach()),
        r"csrun_tests.gpu_only.*test_trace.py:\d+",
    ),
    "an exception": (lambda m, h: h / {}["scale"], "KeyError: 'scale'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name_and_logged(tmp_path, name):
    middle, message = REFUSED[name]
    model = around(middle)
    with pytest.raises(UserError, match=message) as raised:
        assert_parity(model, rows(), tmp_path)
    assert str(raised.value).splitlines()[0] in (tmp_path / "cs_failed" / "xla_service.log").read_text()
    assert (model.calls, model.cache) == (0, None)


Pair = namedtuple("Pair", "x names")


@dataclass(slots=True)
class Record:
    x: torch.Tensor
    names: list


@pytest.mark.parametrize(
    "kind",
    [Pair, namedtuple("Local", "x names"), Record, lambda x, names: UserDict(x=x, names=names, scale=2)],
)
def test_batches_of_any_make_with_text_beside_the_tensors(tmp_path, kind):
    model = with_layers(
        lambda m, b: m.a(b["x"] * b["scale"] if isinstance(b, UserDict) else b.x).square().mean()
    )
    batches = [kind(x, [f"sample {float(row[0])}" for row in x]) for x, _ in rows()]
    assert_parity(model, batches, tmp_path, micro_batch_size=4)


def test_reading_text_from_the_batch_is_refused(tmp_path):
    model = with_layers(lambda m, batch: (m.a if batch[1] == "a" else m.b)(batch[0]).mean())
    with pytest.raises(UserError, match="reads a str from the batch"):
        assert_parity(model, [(torch.ones(2, 6), "a")], tmp_path)


def test_a_tensor_that_is_twice_in_the_batch_stays_one(tmp_path):
    def loss(m, batch):
        batch[1].mul_(2 if isinstance(batch[2], str) else 3)
        return m.a(batch[0]).square().mean()

    assert_parity(with_layers(loss), [(x, x, "text") for x, _ in rows()], tmp_path)
