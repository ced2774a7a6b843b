"""Real calls of torch's operators, for checking rules and rewrites by experiment."""

import itertools
from contextlib import suppress
from functools import cache

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from csrun.compiler.tracing.ctc import ctc_loss
from csrun.runtime.ops.experts import expert_matmul, expert_weight_gradient

aten = torch.ops.aten
N = 4  # nearly every axis has this length, so that a rule which confuses two of them still runs
SHAPE_KEEPING = "softmax log_softmax cummax cummin cumprod cumsum logcumsumexp sort"
REDUCTIONS = "amax amin argmax argmin logsumexp max mean median min nansum prod sum"


def real(rank):
    return torch.randn([N] * rank, dtype=torch.float64, requires_grad=True)


def whole(*shape):
    return torch.randint(N, shape)


def by_schema(name):
    """Try every overload of the name on tensors that broadcast in several ways."""
    packet = getattr(aten, name)
    numbers = {"number": 0.5, "float": 0.5, "int": 2, "bool": False, "Optional[number]": 0.5, "str": "none"}
    shapes = [[(N, N, N)] * 4, [(N, N, N), (N, 1), (N,), ()], [(1, N), (N, 1, N), (N, N, 1), (N,)]]
    for target in (getattr(packet, overload) for overload in packet.overloads()):
        if target._schema.is_mutable or not torch._C._dispatch_has_kernel(target.name()):
            continue
        for sizes in map(iter, shapes):
            kind = torch.bool if name.startswith(("bitwise", "logical")) else torch.float64
            args = {}
            for argument in target._schema.arguments:
                if str(argument.type) in ("Tensor", "Optional[Tensor]"):
                    values = torch.rand(next(sizes), dtype=torch.float64) + (name == "acosh")
                    is_mask = kind == torch.bool or argument.name in ("mask", "condition")
                    args[argument.name] = values > 0.5 if is_mask else values
                elif argument.name in ("min", "max") or not argument.has_default_value():
                    args[argument.name] = numbers.get(str(argument.type))
            with suppress(RuntimeError, TypeError):
                target(**args)
                yield target, args


def along_axes():
    for dim in (0, 1, -1):
        for name in [
            "softmax",
            "log_softmax",
            "cummax",
            "cummin",
            "cumprod",
            "cumsum",
            "logcumsumexp",
            "sort",
        ]:
            yield getattr(torch, name)(real(3), dim)
        for name in [
            "amax",
            "amin",
            "argmax",
            "argmin",
            "logsumexp",
            "max",
            "mean",
            "median",
            "min",
            "nansum",
            "prod",
            "sum",
        ]:
            yield from (getattr(torch, name)(real(3), dim, keepdim=keep) for keep in (False, True))
        for reduce in (torch.std, torch.var, torch.std_mean, torch.var_mean, torch.linalg.vector_norm):
            yield reduce(real(3), dim=dim), reduce(real(4), dim=(dim, 2), keepdim=True), reduce(real(2))
        yield (real(3) > 1).any(dim), (real(3) > -1).all(dim), (real(3) > 1).any((dim,), keepdim=True)
        yield real(3).detach().aminmax(dim=dim), real(3).kthvalue(2, dim), real(3).topk(2, dim)
        yield aten._safe_softmax(real(3), dim), F.glu(real(3), dim), real(3).sort(dim=dim, stable=True)
        yield torch.cat([real(3), real(3).repeat_interleave(2, dim)], dim), torch.cat([real(1), real(1)[1:]])
        yield torch.stack([real(2), real(2)], dim)
        yield real(3).flip(dim), real(3).roll(1, dim), real(3).unfold(dim, 2, 1), real(3).select(dim, -1)
        yield real(3).narrow(dim, 1, 2), real(3).index_select(dim, whole(N))
        yield real(3).index_add(dim, whole(N), real(3)), real(3).index_fill(dim, whole(2), real(0))
        yield real(3).index_copy(dim, torch.randperm(N), real(3))
        for index in (whole(N, N, N), whole(2, N, 2)):
            yield real(3).gather(dim, index), real(3).scatter(dim, index, 2.0)
            source = real(3).detach().requires_grad_(index.shape == (N, N, N))
            yield real(3).scatter(dim, index, source), real(3).scatter_add(dim, index, source)
            yield real(3).scatter_reduce(dim, index, source, "sum")
    yield real(2).roll(1), real(3).roll((1, 1), (0, 2)), real(2).max(), real(2).median(), real(2).argmax()
    yield real(3).sum(), real(3).sum([]), real(4).sum((0, 2)), real(2).mean(), real(0).mean(), real(0).sum()
    yield aten.norm(real(3), 2, [1]), aten.norm(real(3), 1, [0], True), aten.norm(real(2), 2)
    yield real(2)[-3:], real(2)[:-1], real(2)[3:1], real(2)[9:], real(2)[-9:2], real(2)[::2]
    yield real(3).tril(), real(4).triu(1), F.pad(real(3), (1, -1)), F.pad(real(3), (0, 0, -1, 1))
    yield real(3).diagonal(0, 1, 2), real(4).diagonal(1, 0, 2), real(4).diagonal(-1, -1, 1)
    yield (
        torch.fft.irfft(torch.fft.fft(torch.fft.rfft(real(3)), dim=1)),
        torch.fft.fftn(real(3), dim=(0, 2)).real,
    )
    yield torch.view_as_real(torch.view_as_complex(real(3).view(N, N, 2, 2)).conj().resolve_conj())


def indexing():
    rows, every = torch.arange(N), slice(None)
    for indices in [
        (whole(N),),
        (every, whole(N, N)),
        (every, whole(N, 1), whole(N)),
        (whole(N), every, whole(N)),
        (every, whole(N), every, whole(N, N)),
        (rows, whole(N)),
        (whole(N), rows),
        (rows[:, None], whole(N, N)),
        (rows, whole(N, N)),
        (every, rows, every, whole(N)),
        (rows, rows),
        (rows[:2], whole(2)),
        (rows.flip(0), whole(N)),
        (every, torch.eye(N).bool()),
    ]:
        yield (read := real(4)[indices])
        for values in (torch.randn_like(read), torch.randn_like(read[0]), real(0)):
            target = real(4).clone()
            target[indices] = values
            yield target
    masked = real(4).clone()
    masked[:, real(2) > 0] = 0
    yield masked
    yield F.embedding(whole(N, N), real(2)), real(2)[range(N), whole(N)], real(2)[[1, 0]]


def products():
    yield real(2) @ real(2), real(3) @ real(3), real(2) @ real(1), real(1) @ real(1)
    for rank in range(3):
        yield (
            torch.addmm(real(rank), real(2), real(2), beta=2),
            torch.baddbmm(real(rank + 1), real(3), real(3)),
        )
    for mask in (None, real(2).detach(), real(4).detach(), real(4).detach()[:1]):
        yield F.scaled_dot_product_attention(real(4), real(4), real(4), mask)
    rows, weights = real(2).detach(), real(3).detach()
    yield expert_matmul(rows, weights, whole(N)), expert_weight_gradient(rows, rows + 1, whole(N), N)
    yield F.bilinear(real(2), real(2), real(3), real(1))


def norms():
    yield F.layer_norm(real(3), [N], real(1), real(1)), F.layer_norm(real(4), [N, N])
    yield F.group_norm(real(3), 2, real(1), real(1)), F.group_norm(real(4), N)
    yield F.batch_norm(real(3), None, None, real(1), real(1), training=True), F.instance_norm(real(3))
    yield F.batch_norm(real(3), real(1).detach(), real(1).detach().exp(), real(1), real(1))


def images():
    yield F.conv1d(real(3), real(3), real(1)), F.conv_transpose2d(real(4), real(4), real(1))
    yield F.conv2d(real(4), real(4)[:, :2], padding=1, groups=2)
    for rank in (3, 4):  # without a batch axis, and with one
        for pool in (F.avg_pool2d, F.max_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d):
            yield pool(real(rank), 3)
        for pool in (F.avg_pool3d, F.max_pool3d, F.adaptive_avg_pool3d):
            yield pool(real(rank + 1), 3)
        for mode in ("reflect", "replicate"):
            yield F.pad(real(rank - 1), (1, 1), mode), F.pad(real(rank), (1, 1, 1, 1), mode)
        yield F.max_unpool2d(*F.max_pool2d(real(rank), 2, return_indices=True), 2)
        yield F.pixel_shuffle(real(rank), 2), F.pixel_unshuffle(real(rank), 2), F.unfold(real(rank), 2)
    for rank, modes in {3: "linear", 4: "bilinear bicubic nearest-exact", 5: "trilinear"}.items():
        yield [F.interpolate(real(rank), scale_factor=1.5, mode=mode) for mode in ["nearest", *modes.split()]]
    yield F.grid_sample(real(4), real(4)[..., :2], align_corners=False)


def losses():
    for reduction in ("none", "mean", "sum"):
        for rank, weight in itertools.product((1, 2, 4), (None, real(1).detach().exp())):
            target = whole(*[N] * (rank - 1))
            yield F.nll_loss(real(rank), target, weight, ignore_index=1, reduction=reduction)
        yield F.nll_loss(real(2), torch.full([N], -100), reduction=reduction)
        scores = torch.randn(N, 256, dtype=torch.float64)  # as a byte, 156 is -100
        yield F.nll_loss(scores, torch.tensor([0, 156, 1, 2], dtype=torch.uint8), reduction=reduction)
        for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss):
            yield loss(real(2), real(2).detach(), reduction=reduction)
        truth, weight = real(2).detach().sigmoid(), real(1).detach().exp()
        sure = real(2).sigmoid().where(torch.eye(N) == 0, 1)
        yield F.binary_cross_entropy(sure, truth, weight, reduction=reduction)
        yield F.binary_cross_entropy_with_logits(
            real(2), truth, weight, reduction=reduction, pos_weight=weight
        )
    lengths = torch.tensor([4, 3, 4, 2])
    yield ctc_loss(real(3).log_softmax(2), whole(N, 2).clamp(min=1), lengths, lengths // 2)


def others():
    x, pair = real(2), torch.randn(N, dtype=torch.complex128)
    yield (
        x.repeat(2, 1, 3),
        x.unsafe_split(2),
        x.unsafe_split_with_sizes([1, 3]),
        aten._neg_view(x),
        pair.conj(),
    )
    yield (
        x.new_zeros(2),
        x.new_ones(2, dtype=torch.int32),
        x.new_full([2], 3),
        x.new_empty(2),
        x.clone().zero_(),
    )
    yield x.new_empty_strided((2, 3), (1, 2)), torch.zeros_like(x.T), torch.zeros_like(x[0, 0])
    yield torch.cat([torch.tensor([], dtype=torch.float64), x.float()], 1), F.logsigmoid(x)
    yield real(3).unbind(1)
    for other in (x, x + 1e-10, x + 1):
        torch.equal(x, other), torch.allclose(x, other)
    yield F.prelu(real(3), real(1)), x.T.reshape(-1), aten.native_dropout(x, 0.5, True)


class _Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        self.calls.append((func, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), given)))
        return func(*args, **kwargs)


@cache
def recorded():
    """The operator and the named arguments of every call in the samples' forward and backward passes."""
    torch.manual_seed(0)
    with _Listener() as listener:
        for source in (along_axes, indexing, products, norms, images, losses, others):
            for result in tree_leaves(list(source())):
                if result.requires_grad:
                    result.backward(torch.randn_like(result), retain_graph=True)
    return listener.calls
