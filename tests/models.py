"""Small models and batches that several tests share."""

import torch
from torch import nn
from torch.nn import functional as F


class Custom(nn.Module):
    """A model from a function `loss(self, batch)` and the layers, parameters and buffers that it uses."""

    def __init__(self, loss, buffers=None, **parts):
        super().__init__()
        self.loss = loss
        for name, part in parts.items():
            setattr(self, name, part)
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer)

    def forward(self, batch):
        return self.loss(self, batch)


def with_layers(loss, count=3, width=6, **parts):
    """`self.a`, `self.b` and so on are square linear layers."""
    torch.manual_seed(0)
    return Custom(loss, **{name: nn.Linear(width, width) for name in "abcd"[:count]}, **parts)


def classifier(*between, depth=4):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(6, 6), nn.Tanh(), *between)]
    return Custom(
        lambda self, batch: F.cross_entropy(self.net(batch[0]), batch[1]), net=nn.Sequential(*layers)
    )


def rows(*sizes, width=6):
    """Batches of (features, class)."""
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(size, width, generator=generator), torch.randint(width, (size,), generator=generator))
        for size in sizes or (8, 8)
    ]


class TiedLanguageModel(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.hidden, self.norm = nn.Embedding(11, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, batch):
        hidden = self.dropout(self.hidden(self.dropout(self.embed(batch["ids"]))).tanh())
        logits = self.head(self.norm(hidden))
        losses = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")
        return (losses * batch["mask"].flatten()).sum() / batch["mask"].sum()


def tokens(kept, length=16, seed=0):
    """A batch whose rows have these numbers of unmasked tokens."""
    ids, labels = torch.randint(11, (2, len(kept), length), generator=torch.Generator().manual_seed(seed))
    return {"ids": ids, "labels": labels, "mask": (torch.arange(length) < torch.tensor(kept)[:, None]).int()}
