"""Pieces of models on padded tokens. Each takes its module, features [batch, token, WIDTH] and the batch."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.models import Custom

SIZE, LENGTH, WIDTH, HEADS = 4, 10, 8, 2
LOWEST = torch.finfo(torch.float32).min
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def seen(batch, causal=False):
    keys = batch["mask"].bool()[:, None, None, :]
    return keys & ~FUTURE if causal else keys


def attention(attend):
    def block(m, x, batch):
        query, key, value = map(heads, m.triple(x).chunk(3, -1))
        return x + attend(m, query, key, value, batch).transpose(1, 2).flatten(2)

    return block


def fused(mask, **options):
    return attention(lambda m, q, k, v, b: F.scaled_dot_product_attention(q, k, v, mask(m, b), **options))


def written_out(hide):
    return attention(lambda m, q, k, v, b: hide(m, q @ k.mT / 2, b).softmax(-1) @ v)


def bias(batch, value, causal=False):
    return torch.where(seen(batch, causal), 0.0, value)


def rotate(m, x, batch):
    angles = torch.arange(LENGTH)[:, None] * torch.linspace(0.1, 1, WIDTH)
    return x * angles.cos() + torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1) * angles.sin()


def overwrite(m, x, batch):
    result = x.clone()
    result[..., :3] = x[..., 3:6].tanh()
    return result


def masked_mean(x, batch):
    mask = batch["mask"][..., None]
    return (x * mask).sum(1) / mask.sum(1).clamp(min=1)


def grouped(m, query, key, value, batch):
    return F.scaled_dot_product_attention(query, key[:, :1], value[:, :1], seen(batch), enable_gqa=True)


# The compiler must find exactly the tokens that matter through these.
EXACT = {
    "linear": lambda m, x, b: x + F.gelu(m.linear(x)),
    "gate": lambda m, x, b: F.silu(m.linear(x)) * x,
    "layer norm": lambda m, x, b: m.norm(x),
    "rms norm": lambda m, x, b: F.rms_norm(x, [WIDTH], m.norm.weight),
    "normalize": lambda m, x, b: F.normalize(x, dim=-1),
    "glu": lambda m, x, b: F.glu(m.triple(x)[..., : 2 * WIDTH]),
    "softmax of features": lambda m, x, b: m.linear(x).softmax(-1) + x.log_softmax(-1),
    "time first": lambda m, x, b: m.linear(x.transpose(0, 1)).transpose(0, 1),
    "rotary": rotate,
    "overwrite": overwrite,
    "positions": lambda m, x, b: x + m.positions,
    "zeroed padding": lambda m, x, b: x * b["mask"][..., None],
    "filled padding": lambda m, x, b: x.masked_fill(b["mask"][..., None] == 0, 0.5),
    "masked centring": lambda m, x, b: x - masked_mean(x, b)[:, None] / 2,
    "shift": lambda m, x, b: x + torch.cat([x[:, :1], x[:, :-1]], 1),
    "boolean mask": fused(lambda m, b: seen(b)),
    "-inf mask": fused(lambda m, b: bias(b, -torch.inf, causal=True)),
    "finfo.min mask": fused(lambda m, b: bias(b, LOWEST)),
    "causal flag": fused(lambda m, b: None, is_causal=True),
    "grouped keys": attention(grouped),
    "added mask": written_out(lambda m, scores, b: scores + bias(b, LOWEST)),
    "filled mask": written_out(lambda m, scores, b: scores.masked_fill(~seen(b), LOWEST)),
    "chosen mask": written_out(lambda m, scores, b: torch.where(seen(b), scores, LOWEST)),
    "clamped mask": written_out(lambda m, s, b: torch.maximum(s + bias(b, LOWEST), torch.tensor(LOWEST))),
    "steep bias": fused(lambda m, b: bias(b, -torch.inf) + 100),
    "gathered features": lambda m, x, b: x + x.gather(2, b["class"][:, None, None].expand_as(x)),
    "learnt bias": written_out(lambda m, scores, b: scores + (m.relative + bias(b, LOWEST))),
}
# Through these, padding matters or cannot be proved not to.
LEAKY = {
    "mask of -3": fused(lambda m, b: bias(b, -3.0)),
    "mask of -10000": written_out(lambda m, scores, b: scores + bias(b, -10000.0)),
    "filled with -1e9": written_out(lambda m, scores, b: scores.masked_fill(~seen(b), -1e9)),
    "no mask": fused(lambda m, b: None),
    "scaled mask": written_out(lambda m, scores, b: (scores + bias(b, LOWEST)) * 1e-38),
    "two masks": written_out(lambda m, scores, b: (scores + bias(b, LOWEST)) * 1.0 + bias(b, -1.0).mT),
    "queries that see nothing": written_out(lambda m, scores, b: scores + bias(b, LOWEST, causal=True)),
    "scores hidden twice": written_out(lambda m, s, b: s.masked_fill(FUTURE, LOWEST) + bias(b, LOWEST)),
    "fused queries that see nothing": fused(lambda m, b: bias(b, LOWEST, causal=True)),
    "mask with a gradient": fused(lambda m, b: m.relative + bias(b, LOWEST)),
    "centring": lambda m, x, b: x - x.mean(1, keepdim=True) / 2,
    "convolution": lambda m, x, b: m.convolution(x.mT).mT,
    "batch norm": lambda m, x, b: x + F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x),
    "running sum": lambda m, x, b: x.cumsum(1) / LENGTH,
    "flip": lambda m, x, b: x + x.flip(1),
    "windows": lambda m, x, b: F.pad(x, (0, 0, 2, 0)).unfold(1, 3, 1).mean(-1),
    "token mixing": lambda m, x, b: x + (x.mT @ m.relative[0, 0]).mT,
    "odd reshape": lambda m, x, b: x.reshape(SIZE, WIDTH, LENGTH).softmax(-1).reshape(x.shape),
    "every other token": lambda m, x, b: x + x[:, ::2].repeat_interleave(2, 1),
}


def classify(m, pooled, batch):
    return F.cross_entropy(m.linear(pooled), batch["class"])


def token_losses(m, x, batch, **options):
    return F.cross_entropy(m.linear(x).flatten(0, 1), batch["labels"].flatten(), **options)


def weighted(m, x, batch):
    losses = F.cross_entropy(m.linear(x).mT, batch["labels"].clamp(min=0), reduction="none")
    return (losses * batch["mask"]).sum() / LENGTH


def gathered(m, x, batch):
    return masked_square(m, x.gather(1, batch["places"][..., None].expand(-1, -1, WIDTH)), 1)


def masked_square(m, x, mask):
    return (m.linear(x).square() * mask).mean()


EXACT_LOSSES = {
    "labels": token_losses,
    "smoothed labels": lambda m, x, b: token_losses(m, x, b, label_smoothing=0.1),
    "class weights": lambda m, x, b: token_losses(m, x, b, weight=torch.linspace(1, 2, WIDTH)),
    "next labels": lambda m, x, b: token_losses(m, x[:, :-1], {"labels": b["labels"][:, 1:]}),
    "weighted": weighted,
    "regression": lambda m, x, b: masked_square(m, x, b["mask"][..., None]),
    "linear": lambda m, x, b: (m.linear(x) * b["mask"][..., None]).mean(),
    "first token": lambda m, x, b: classify(m, x[:, 0], b),
    "indexed token": lambda m, x, b: classify(m, x[torch.arange(SIZE), b["places"][:, 0]], b),
    "gathered tokens": gathered,
    "selected tokens": lambda m, x, b: masked_square(m, x.index_select(1, b["places"].flatten()[:2]), 1),
    "boolean index": lambda m, x, b: F.cross_entropy(
        m.linear(x[b["labels"] >= 0]), b["labels"][b["labels"] >= 0]
    ),
    "pooling by matmul": lambda m, x, b: classify(m, torch.einsum("btd,bt->bd", x, b["mask"] / LENGTH), b),
    "masked mean": lambda m, x, b: classify(m, masked_mean(x, b), b),
}
LEAKY_LOSSES = {
    "mean": lambda m, x, b: classify(m, x.mean(1), b),
    "maximum": lambda m, x, b: classify(m, x.amax(1), b),
    "all logits": lambda m, x, b: token_losses(m, x, b) + m.linear(x).logsumexp(-1).square().mean() / 9,
}
BLOCKS, LOSSES = EXACT | LEAKY, EXACT_LOSSES | LEAKY_LOSSES


def layers():
    return Custom(
        None,
        linear=nn.Linear(WIDTH, WIDTH),
        triple=nn.Linear(WIDTH, 3 * WIDTH),
        norm=nn.LayerNorm(WIDTH),
        convolution=nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
        positions=nn.Parameter(torch.randn(LENGTH, WIDTH)),
        relative=nn.Parameter(torch.randn(1, HEADS, LENGTH, LENGTH) / 4),
    )


def model_of(blocks, loss):
    def forward(m, batch):
        x = m.first(batch["features"])
        for name, own in zip(blocks, m.blocks, strict=True):
            x = BLOCKS[name](own, x, batch)
        return LOSSES[loss](m.head, x, batch)

    torch.manual_seed(0)
    return Custom(
        forward, first=nn.Linear(WIDTH, WIDTH), blocks=nn.ModuleList(layers() for _ in blocks), head=layers()
    )


def padded_batch(seed, sides=("right", "left", "middle", "none")):
    """Its rows are padded on these sides. "all" gives a row with no token."""
    generator = torch.Generator().manual_seed(seed)
    places, mask = torch.arange(LENGTH), torch.ones(SIZE, LENGTH, dtype=torch.int64)
    for row, side in zip(mask, sides, strict=True):
        count = int(torch.randint(2, LENGTH - 3, (), generator=generator))
        padding = {"right": places >= count, "left": places < count, "middle": places % count == 1}
        row[padding.get(side, side == "all")] = 0
    labels = torch.randint(WIDTH, mask.shape, generator=generator)
    labels[(mask == 0) | (torch.rand(mask.shape, generator=generator) < 0.4)] = -100
    labels[0, 1] = labels[1, 0] = 0  # one label at least, and one on padding if that row has it on the left
    return {
        "features": torch.randn(SIZE, LENGTH, WIDTH, generator=generator),
        "mask": mask,
        "labels": labels,
        "class": torch.randint(WIDTH, (SIZE,), generator=generator),
        "places": torch.randint(LENGTH, (SIZE, 2), generator=generator),
    }
