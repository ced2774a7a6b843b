"""Random graphs and losses through the real pipeline. Set CSRUN_TEST_SEEDS to try more of them."""

import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.parity import assert_parity

SEEDS = int(os.environ.get("CSRUN_TEST_SEEDS", 30))


def write_slice(m, h, old, batch):
    h = h.clone()
    h[..., 1:3] = old[..., :2].sin()
    h[:, 0] *= 2
    return h


def write_steps(m, h, old, batch):
    states, state = h.new_zeros(h.transpose(0, 1).shape), old[:, 0]
    for time, step in enumerate(h.unbind(1)):
        states[time] = state = (step + state).tanh()
    return states.transpose(0, 1)


def write_row(m, h, old, batch):
    h = h.clone()
    h[0] = old[-1]
    return h


def attend(m, h, old, batch):
    scores = (h @ old.mT).masked_fill(~batch["mask"][:, None], -1e9)
    return scores.softmax(-1) @ h


def time_major(m, h, old, batch):
    h = h.transpose(0, 1).contiguous()
    flat = m.shared(h.flatten(0, 1)) * batch["mask"].T.reshape(-1, 1)
    return flat.view(h.shape).cumsum(0).transpose(0, 1)


def heads(m, h, old, batch):
    query, key = (x.unflatten(2, (2, -1)).transpose(1, 2) for x in (h, old))
    mixed = F.scaled_dot_product_attention(query, key, key, batch["mask"][:, None, None])
    return mixed.transpose(1, 2).reshape(h.shape)


# Each takes the model, the hidden state [row, time, feature], an earlier one, and the batch.
KEEPING = [
    write_slice,
    write_steps,
    attend,
    time_major,
    heads,
    lambda m, h, old, batch: h + old,
    lambda m, h, old, batch: h * old.sigmoid() * h,
    lambda m, h, old, batch: h + old.detach(),
    lambda m, h, old, batch: m.shared(h),
    lambda m, h, old, batch: h @ m.shared.weight,
    lambda m, h, old, batch: m.norm(h + m.position),
    lambda m, h, old, batch: h * batch["mask"][..., None],
    lambda m, h, old, batch: torch.where(batch["mask"][..., None], h, old),
    lambda m, h, old, batch: h + m.embed(batch["labels"].flip(0)),
    lambda m, h, old, batch: h - batch["x"].mean(0),
    lambda m, h, old, batch: h + m.by_row[:, None],
    lambda m, h, old, batch: h.mT.reshape(h.shape),
    lambda m, h, old, batch: h.permute(2, 1, 0).contiguous().sin().permute(2, 1, 0),
    lambda m, h, old, batch: h.reshape(-1).cos().view(h.shape),
    lambda m, h, old, batch: h.reshape(-1, 2).softmax(1).view(h.shape),
    lambda m, h, old, batch: torch.cat([h, old], 1)[:, 1::2],
    lambda m, h, old, batch: torch.cat([h, old]).sin().view(2, *h.shape).sum(0),
    lambda m, h, old, batch: torch.stack([h, old]).sin().mean(0),
    lambda m, h, old, batch: h.repeat_interleave(3, 0).sin().unflatten(0, (-1, 3)).sum(1),
    lambda m, h, old, batch: h.roll(1, 1).flip(2),
    lambda m, h, old, batch: h.softmax(1) + old.logsumexp(2, keepdim=True),
    lambda m, h, old, batch: h - h.mean((1, 2), keepdim=True),
    lambda m, h, old, batch: h + old[:, :1].expand_as(h),
    lambda m, h, old, batch: F.pad(h, (0, 0, 1, -1)) + old,
    lambda m, h, old, batch: m.convolution(h.mT).mT,
    lambda m, h, old, batch: h + old[torch.arange(len(h)), batch["mask"].sum(1) - 1][:, None],
    lambda m, h, old, batch: h.gather(2, batch["labels"][..., None]) + old,
    lambda m, h, old, batch: torch.einsum("btd,bse,de->btd", h, old, m.shared.weight),
    lambda m, h, old, batch: F.silu(h + 1, inplace=True).add_(old),
]
MIXING = [
    write_row,
    lambda m, h, old, batch: h.softmax(0),
    lambda m, h, old, batch: (h + 10 * batch["x"]).sort(0).values / 10,
    lambda m, h, old, batch: h.roll(1, 0),
    lambda m, h, old, batch: h.roll(1),
    lambda m, h, old, batch: h.cumsum(0),
    lambda m, h, old, batch: h.flip(0) + old,
    lambda m, h, old, batch: h - h.mean(0),
    lambda m, h, old, batch: h * old.detach().mean(),
    lambda m, h, old, batch: h + old[:1],
    lambda m, h, old, batch: m.batch_norm(h.mT).mT,
    lambda m, h, old, batch: ((h.flatten(1) @ h.flatten(1).T).softmax(1) @ old.flatten(1)).view(h.shape),
    lambda m, h, old, batch: h @ (h.flatten(0, 1).T @ old.flatten(0, 1)).tanh(),
    lambda m, h, old, batch: h.transpose(0, 1).reshape(h.shape) + old,
    lambda m, h, old, batch: h.permute(2, 1, 0).reshape(h.shape),
    lambda m, h, old, batch: h.reshape(2, -1).softmax(0).view(h.shape),
    lambda m, h, old, batch: h[batch["labels"][:, 0] % len(h)],
    lambda m, h, old, batch: h[torch.arange(len(h)) // 2, batch["mask"].sum(1) - 1][:, None] + old,
    lambda m, h, old, batch: torch.cat([h[1:], old[:1]]),
    lambda m, h, old, batch: F.pad(h, (0, 0, 0, 0, 1, -1)) + old,
    lambda m, h, old, batch: F.layer_norm(h, h.shape),
]


def each(scores, batch):
    return F.cross_entropy(scores.mT, batch["labels"], reduction="none")


LINEAR = [
    lambda m, s, batch: F.cross_entropy(s.flatten(0, 1), batch["labels"].flatten()),
    lambda m, s, batch: F.cross_entropy(s.mT, batch["labels"].masked_fill(~batch["mask"], -100)),
    lambda m, s, batch: F.cross_entropy(s.transpose(0, 1).flatten(0, 1), batch["labels"].T.flatten()),
    lambda m, s, batch: (each(s, batch) * batch["mask"]).sum() / batch["mask"].sum(),
    lambda m, s, batch: each(s, batch).mean(1).sqrt().mean(),
    lambda m, s, batch: each(s, batch).mean(0).sum() / 3,
    lambda m, s, batch: F.mse_loss(s, batch["x"]),
    lambda m, s, batch: s.mean() + m.shared.weight.square().sum(),
    lambda m, s, batch: each(s, batch).mean() * m.norm.weight.mean(),
]
NOT_LINEAR = [
    lambda m, s, batch: each(s, batch).sum().log(),
    lambda m, s, batch: each(s, batch).mean(0).square().mean(),
    lambda m, s, batch: (s.sigmoid() * batch["x"]).sum() / s.sigmoid().sum(),
    lambda m, s, batch: each(s, batch).sum() / s.detach().sigmoid().sum(),
    lambda m, s, batch: each(s, batch).mean() * s.sin().mean(),
    lambda m, s, batch: each(s, batch).logsumexp((0, 1)),
    lambda m, s, batch: s.var(0).mean(),
    lambda m, s, batch: each(s, batch)[0].mean(),
    lambda m, s, batch: each(s, batch)[batch["mask"]].mean(),
]


class RandomModel(nn.Module):
    def __init__(self, rng, shape, odd_one):
        super().__init__()
        rows, length, width = shape
        steps = rng.choices(KEEPING, k=rng.randint(3, 6))
        self.losses = rng.choices(LINEAR, k=rng.randint(1, 2))
        if odd_one is MIXING:
            steps.insert(rng.randint(0, len(steps)), rng.choice(MIXING))
        elif odd_one is NOT_LINEAR:
            self.losses[0] = rng.choice(NOT_LINEAR)
        self.steps = [(step, rng.randint(0, index)) for index, step in enumerate(steps)]
        self.layers = nn.ModuleList(rng.choice([nn.Linear, nn.Identity])(width, width) for _ in steps)
        self.embed, self.norm = nn.Embedding(width, width), nn.LayerNorm(width)
        self.first, self.shared, self.head = (nn.Linear(width, width) for _ in range(3))
        self.batch_norm, self.convolution = nn.BatchNorm1d(width), nn.Conv1d(width, width, 3, padding=1)
        self.position, self.by_row = (nn.Parameter(torch.randn(n, width)) for n in (length, rows))
        if rng.random() < 0.5:
            self.head.weight = self.embed.weight
        self.first.requires_grad_(rng.random() < 0.8)

    def forward(self, batch):
        states = [self.first(batch["x"]) + self.embed(batch["ids"])]
        for (step, earlier), layer in zip(self.steps, self.layers, strict=True):
            states.append(layer(step(self, states[-1], states[earlier], batch)).asinh())
        return sum(loss(self, self.head(states[-1]), batch) for loss in self.losses)


def random_batch(rows, length, width):
    ids, labels = torch.randint(width, (2, rows, length))
    mask = torch.arange(length) <= torch.randint(length, (rows, 1))
    return {"x": torch.randn(rows, length, width), "ids": ids, "labels": labels, "mask": mask}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_parity_always_holds_and_independent_rows_are_split(seed, tmp_path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = rng.choice([4, 6])
    shape = rng.choice([(rows, rows, rows), (rows, rows, 4), (rows, 3, rows), (rows, 1, 8), (rows, 2, 4)])
    odd_one = rng.choice([None, None, MIXING, NOT_LINEAR])
    size = rng.choice([1, 2, rows // 2])
    plan = assert_parity(
        RandomModel(rng, shape, odd_one),
        [random_batch(*shape) for _ in range(2)],
        tmp_path,
        steps=2,
        num_stages=rng.randint(1, 3),
        micro_batch_size=size,
        codegen=seed % 8 == 7,
        strategy=rng.choice([None, None, "weight_streaming"]),
        num_systems=rng.choice([1, 1, 2]),
    )
    if odd_one is None:
        assert (plan.split_obstacle, plan.num_micro_batches) == (None, rows // size)
    else:
        assert plan.num_micro_batches > 1 or __file__ in plan.split_obstacle
