"""What people commonly write is really split. What cannot be is refused with the line to blame."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.models import Custom
from tests.parity import assert_parity, start_pipeline

N = 4  # rows, positions, features and classes alike, so that no axis can be told by its length


def batches():
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "x": torch.randn(N, N, N, generator=generator),
            "image": torch.randn(N, 2, 8, 8, generator=generator),
            "pixels": torch.randint(N, (N, 8, 8), generator=generator),
            "y": torch.randint(N, (N,), generator=generator),
            "last": torch.tensor([3, 0, 2, 1]),
            "padding": torch.arange(N) > torch.tensor([3, 0, 2, 1])[:, None],
        }
        for _ in range(2)
    ]


def around(middle, loss=None, **parts):
    """`middle(self, hidden, batch)` lies between two linear layers."""

    def forward(self, batch):
        scores = self.head(middle(self, self.first(batch["x"]).tanh(), batch))
        scores = scores.mean(1) if scores.dim() == 3 else scores
        return loss(self, scores, batch["y"]) if loss else F.cross_entropy(scores, batch["y"])

    return Custom(forward, first=nn.Linear(N, N), head=nn.Linear(N, N), **parts)


def with_loss(loss, **parts):
    return around(lambda self, h, batch: h, loss, **parts)


def with_layer(layer):
    return around(lambda self, h, batch: self.layer(h), layer=layer)


def transformer(batch_first, norm_first=False):
    def middle(self, h, batch):
        h, padding = h if batch_first else h.transpose(0, 1), batch["padding"]
        masks = {f"{side}_key_padding_mask": padding for side in ("src", "tgt", "memory")}
        h = self.net(h, h.cos(), tgt_mask=torch.ones(N, N).triu(1).bool(), tgt_is_causal=True, **masks)
        return h if batch_first else h.transpose(0, 1)

    return around(
        middle, net=nn.Transformer(N, 2, 1, 1, 8, 0, batch_first=batch_first, norm_first=norm_first)
    )


def recurrent(kind, batch_first):
    def middle(self, h, batch):
        outputs, final = self.net(h if batch_first else h.transpose(0, 1))
        final = final[0] if kind is nn.LSTM else final
        return (outputs[:, -1] if batch_first else outputs[-1]) + torch.cat([final[-2], final[-1]], 1)

    return around(middle, net=kind(N, N // 2, 2, batch_first=batch_first, bidirectional=True))


def vision_transformer():
    def forward(self, batch):
        patches = self.patch(batch["image"]).flatten(2).transpose(1, 2)
        h = torch.cat([self.token.expand(N, -1, -1), patches], 1) + self.position
        return F.cross_entropy(self.block(h)[:, 0], batch["y"])

    return Custom(
        forward,
        patch=nn.Conv2d(2, N, 4, 4),
        token=nn.Parameter(torch.randn(1, 1, N)),
        position=nn.Parameter(torch.randn(1, 5, N)),
        block=nn.TransformerEncoderLayer(N, 2, 8, 0, "gelu", batch_first=True, norm_first=True),
    )


def u_net(norm, up):
    def forward(self, batch):
        skip = self.down(batch["image"])
        h = self.up(self.bottom(F.max_pool2d(skip, 2)))
        return F.cross_entropy(self.out(torch.cat([h, skip], 1)), batch["pixels"])

    down = nn.Sequential(nn.Conv2d(2, N, 3, padding=1, bias=False), norm, nn.ReLU(inplace=True))
    bottom = nn.Conv2d(N, N, 3, padding=1, padding_mode="reflect")
    return Custom(forward, down=down, bottom=bottom, up=up, out=nn.Conv2d(2 * N, N, 1))


class FrozenBatchNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


ANGLES = torch.outer(torch.arange(N), torch.tensor([1.0, 0.1]))


def rotary_halves(self, h, batch):
    left, right = h.chunk(2, -1)
    return h * ANGLES.repeat(1, 2).cos() + torch.cat([-right, left], -1) * ANGLES.repeat(1, 2).sin()


def rotary_complex(self, h, batch):
    pairs = torch.view_as_complex(h.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(ANGLES), ANGLES)).flatten(2)


def rotary_in_place(self, h, batch):
    turned = torch.empty_like(h)
    turned[..., ::2] = h[..., ::2] * ANGLES.cos() - h[..., 1::2] * ANGLES.sin()
    turned[..., 1::2] = h[..., ::2] * ANGLES.sin() + h[..., 1::2] * ANGLES.cos()
    return turned


def grouped_queries(built_in):
    def middle(self, h, batch):
        query, key, value = self.heads(h).view(N, N, 8, 2).transpose(1, 2).split([4, 2, 2], 1)
        if not built_in:
            key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=built_in)
        return mixed.transpose(1, 2).flatten(2)[..., ::2]

    return around(middle, heads=nn.Linear(N, 16))


def einsum_attention(self, h, batch):
    scores = torch.einsum("bqd,bkd->bqk", h, h).masked_fill(batch["padding"][:, None], -torch.inf)
    return torch.einsum("bqk,bkd,de->bqe", scores.softmax(-1), h, self.first.weight)


def marking_last(self, h, batch):
    h = h.clone()
    h[torch.arange(N), batch["last"]] = self.first.bias
    return h


def two_views(self, h, batch):
    both = self.first(torch.cat([h, h.cos()]))
    return both[:N] * both[N:] + both.chunk(2)[0]


def dense_experts(self, h, batch):
    shares, chosen = h.softmax(-1).topk(2)
    gates = torch.zeros_like(h).scatter(-1, chosen, shares)
    return sum(gates[..., [index]] * self.first(h + index) for index in range(N))


def penalised(self, scores, y):
    squares = sum(weight.pow(2).sum() for weight in self.parameters())
    return F.cross_entropy(scores, y) + 0.1 * squares + 0.1 * self.head.weight.norm()


def dice_of_each_row(self, scores, y):
    p, truth = scores.softmax(1), F.one_hot(y, N)
    return 1 - (2 * (p * truth).sum(1) / (p + truth).sum(1)).mean()


WEIGHTS = torch.tensor([0.5, 1, 2, 4])
COMMON = {
    "transformer": lambda: transformer(batch_first=True),
    "time-major transformer": lambda: transformer(batch_first=False, norm_first=True),
    "attention with weights": lambda: around(
        lambda self, h, batch: sum(self.net(h, h, h, batch["padding"])),
        net=nn.MultiheadAttention(N, 2, batch_first=True),
    ),
    "LSTM": lambda: recurrent(nn.LSTM, batch_first=True),
    "time-major LSTM": lambda: recurrent(nn.LSTM, batch_first=False),
    "GRU": lambda: recurrent(nn.GRU, batch_first=True),
    "time-major GRU": lambda: recurrent(nn.GRU, batch_first=False),
    "ViT": vision_transformer,
    "U-Net with GroupNorm": lambda: u_net(nn.GroupNorm(2, N), nn.ConvTranspose2d(N, N, 2, 2)),
    "U-Net with InstanceNorm": lambda: u_net(
        nn.InstanceNorm2d(N, affine=True), nn.Upsample(scale_factor=2, mode="bilinear")
    ),
    "U-Net with frozen BatchNorm": lambda: u_net(FrozenBatchNorm(N), nn.Upsample(scale_factor=2)),
    "InstanceNorm": lambda: with_layer(nn.InstanceNorm1d(N)),
    "RMSNorm": lambda: with_layer(nn.RMSNorm(N)),
    "PReLU": lambda: with_layer(nn.PReLU(N)),
    "weight norm": lambda: with_layer(nn.utils.parametrizations.weight_norm(nn.Conv1d(N, N, 3, padding=1))),
    "bilinear": lambda: around(lambda self, h, batch: self.net(h, h.cos()), net=nn.Bilinear(N, N, N)),
    "normalize": lambda: around(lambda self, h, batch: F.normalize(h, dim=-1)),
    "cosine similarity": lambda: around(lambda self, h, batch: F.cosine_similarity(h, h.exp(), dim=1)),
    "last position": lambda: around(lambda self, h, batch: h[torch.arange(N), batch["last"]]),
    "time-major last position": lambda: around(
        lambda self, h, batch: h.transpose(0, 1).contiguous()[batch["last"], torch.arange(N)]
    ),
    "best positions": lambda: around(
        lambda self, h, batch: h[torch.arange(N)[:, None], h.sum(2).topk(2).indices]
    ),
    "writing the last position": lambda: around(marking_last),
    "masked mean": lambda: around(
        lambda self, h, batch: (h * ~batch["padding"][..., None]).sum(1) / (batch["last"][:, None] + 1)
    ),
    "masked write": lambda: around(lambda self, h, batch: h.index_put([batch["padding"]], torch.tensor(0.0))),
    "max pooling": lambda: around(lambda self, h, batch: h.max(1).values),
    "table lookup": lambda: around(lambda self, h, batch: h + self.first.weight[batch["y"]][:, None]),
    "table selection": lambda: around(
        lambda self, h, batch: h[:, 0] * self.first.weight.index_select(0, batch["y"])
    ),
    "empty cache": lambda: around(lambda self, h, batch: torch.cat([torch.tensor([]), h], -2)),
    "two views": lambda: around(two_views),
    "diagonal": lambda: around(lambda self, h, batch: h.diagonal(dim1=1, dim2=2)),
    "rotary halves": lambda: around(rotary_halves),
    "rotary complex": lambda: around(rotary_complex),
    "rotary in place": lambda: around(rotary_in_place),
    "grouped queries": lambda: grouped_queries(built_in=True),
    "repeated keys": lambda: grouped_queries(built_in=False),
    "einsum": lambda: around(einsum_attention),
    "dense experts": lambda: around(dense_experts),
    "one_hot": lambda: with_loss(lambda self, s, y: -(F.one_hot(y, N) * s.log_softmax(1)).sum(1).mean()),
    "picking by range": lambda: with_loss(lambda self, s, y: -s.log_softmax(1)[range(N), y].mean()),
    "label smoothing": lambda: with_loss(lambda self, s, y: F.cross_entropy(s, y, label_smoothing=0.1)),
    "class weights": lambda: with_loss(lambda self, s, y: F.cross_entropy(s, y, WEIGHTS, ignore_index=1)),
    "smoothed class weights": lambda: with_loss(
        lambda self, s, y: F.cross_entropy(s, y, WEIGHTS, label_smoothing=0.1)
    ),
    "soft targets": lambda: with_loss(lambda self, s, y: F.cross_entropy(s, ANGLES.repeat(1, 2).softmax(1))),
    "KL divergence": lambda: with_loss(
        lambda self, s, y: F.kl_div(s.log_softmax(1), self.first(s).softmax(1), reduction="batchmean")
    ),
    "binary losses": lambda: with_loss(
        lambda self, s, y: (
            F.binary_cross_entropy_with_logits(s[:, 0], y / N)
            + F.binary_cross_entropy(s[:, 1].sigmoid(), y / N)
        )
    ),
    "regression": lambda: with_loss(
        lambda self, s, y: sum(loss(s[:, 0], y / N) for loss in (F.mse_loss, F.l1_loss, F.huber_loss))
    ),
    "triplets": lambda: with_loss(lambda self, s, y: F.triplet_margin_loss(s, s.cos(), s.exp())),
    "cosine embedding": lambda: with_loss(
        lambda self, s, y: F.cosine_embedding_loss(s, s.exp(), y % 2 * 2 - 1)
    ),
    "L2 penalty": lambda: with_loss(penalised),
    "learned loss weight": lambda: with_loss(
        lambda self, s, y: F.cross_entropy(s, y) * (-self.spread).exp() + self.spread,
        spread=nn.Parameter(torch.tensor(0.3)),
    ),
    "Dice of each row": lambda: with_loss(dice_of_each_row),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", COMMON)
def test_common_models_are_split(name, tmp_path):
    torch.manual_seed(0)
    plan = assert_parity(COMMON[name](), batches(), tmp_path, steps=2, num_stages=2, micro_batch_size=2)
    assert (plan.split_obstacle, plan.num_micro_batches) == (None, 2)


def batch_norm(self, h, batch):
    return self.norm(h)  # blame


def centring(self, h, batch):
    mean = h.mean(0)
    return h - mean  # blame


def shuffled_rows(self, h, batch):
    return h[torch.arange(N).flip(0), batch["last"]]  # blame


def shifted_rows(self, h, batch):
    return h[torch.arange(-1, N - 1), batch["last"]]  # blame


def first_rows(self, h, batch):
    return h.gather(1, batch["last"].view(2, 2, 1).expand(2, 2, N)).view(N, N)  # blame


def contrastive(self, scores, y):
    similar = scores @ scores.T  # blame
    return F.cross_entropy(similar, torch.arange(N))


def log_of_sum(self, scores, y):
    total = scores.exp().sum()
    logarithm = total.log()  # blame
    return 2 * logarithm + F.cross_entropy(scores, y)


def dice(self, scores, y):
    p, truth = scores.softmax(1), F.one_hot(y, N)
    shared = 2 * (p * truth).sum() + 1
    size = p.square().sum() + truth.sum() + 1
    ratio = shared / size  # blame
    return 1 - ratio


def root_mean_square(self, scores, y):
    mean = F.mse_loss(scores[:, 0], y.float())
    return mean.sqrt()  # blame


@pytest.mark.parametrize(
    ("build", "function", "op"),
    [
        (lambda middle: around(middle, norm=nn.BatchNorm1d(N)), batch_norm, "native_batch_norm"),
        (around, centring, "sub"),
        (around, shuffled_rows, "index"),
        (around, shifted_rows, "index"),
        (around, first_rows, "gather"),
        (with_loss, contrastive, "mm"),
        (with_loss, log_of_sum, "log"),
        (with_loss, dice, "div"),
        (with_loss, root_mean_square, "sqrt"),
    ],
)
def test_a_refusal_names_the_op_and_the_line(build, function, op, tmp_path):
    torch.manual_seed(0)
    plan = assert_parity(build(function), batches(), tmp_path, steps=2, num_stages=2, micro_batch_size=2)
    lines, first = inspect.getsourcelines(function)
    line = first + next(index for index, text in enumerate(lines) if "# blame" in text)
    assert plan.num_micro_batches == 1
    assert plan.split_obstacle.startswith(f"`{op}` in ")
    assert f"{__file__}:{line} " in plan.split_obstacle


def noise_in_gradient(add_noise, folder):
    """Train a table with a row for each sample. Return the loss, and the table's gradient for two steps."""

    def forward(self, batch):
        return self.scale(add_noise(self.table(batch))).sum()

    model = Custom(forward, table=nn.Embedding(8, 64), scale=nn.Linear(64, 1, bias=False))
    nn.init.ones_(model.table.weight), nn.init.ones_(model.scale.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=1e-30)
    settings = {"optimizer": optimizer, "num_stages": 2, "micro_batch_size": 2}
    steps = []
    with start_pipeline(model, [torch.arange(8)], folder, **settings) as pipeline:
        for step in range(2):
            (result,) = pipeline.run(range(step, step + 1))
            steps.append((result.loss, optimizer.state[model.table.weight]["momentum_buffer"].clone()))
        assert pipeline.plan.num_micro_batches == 4
    return steps


NOISES = {
    "dropout": F.dropout,
    "channel dropout": lambda h: F.dropout1d(h[..., None])[..., 0],
    "checkpointed": lambda h: checkpoint(lambda x: F.dropout(F.dropout(x)), h, use_reentrant=False),
    "reentrant": lambda h: checkpoint(lambda x: F.dropout(F.dropout(x)), h, use_reentrant=True),
    "a VAE's": lambda h: h * torch.randn_like(h),
    "a VAE's by shape": lambda h: h * torch.randn(h.shape),
    "a distribution's": lambda h: torch.distributions.Normal(0, h).rsample(),
}


@pytest.mark.parametrize("name", NOISES)
def test_each_row_has_its_own_noise_and_the_same_in_both_passes(name, tmp_path):
    steps = noise_in_gradient(NOISES[name], tmp_path)
    for loss, noise in steps:
        assert loss == pytest.approx(noise.sum().item(), abs=1e-3)
    rows = torch.cat([noise for _, noise in steps])
    assert len(rows.round(decimals=4).unique(dim=0)) == 16
