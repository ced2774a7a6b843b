"""Regions with the training costs of well-known models, in float32 with Adam."""

from itertools import pairwise

from csrun.plan.plan import Plan, Region, Stage


def dense(name, inputs, outputs, tokens=1, more_flops=0):
    weights = (inputs + 1) * outputs
    flops = 6 * inputs * outputs * tokens + more_flops
    return Region(name, ("linear",), weights, flops, 16 * weights, 4 * inputs * tokens, 4 * outputs * tokens)


def light(name, weights, values):
    return Region(name, ("layer_norm",), weights, 20 * values, 16 * weights, 4 * values, 4 * values)


def fc_mnist(widths=(50,) * 10):
    hidden = [dense(f"model.fc_layers.{n}", a, b) for n, (a, b) in enumerate(pairwise([784, *widths]))]
    return [*hidden, dense("model.last_layer", widths[-1], 10)]


def bert_large(layers=24, width=1024, tokens=128, vocabulary=30522):
    regions = [light("model.embeddings", vocabulary * width, tokens * width)]
    for n in range(layers):
        layer = f"model.layers.{n}"
        regions += [
            dense(f"{layer}.attn.q", width, width, tokens),
            dense(f"{layer}.attn.k", width, width, tokens),
            dense(f"{layer}.attn.v", width, width, tokens, more_flops=12 * tokens**2 * width),
            dense(f"{layer}.attn.out", width, width, tokens),
            light(f"{layer}.norm1", 2 * width, tokens * width),
            dense(f"{layer}.ffn.up", width, 4 * width, tokens),
            dense(f"{layer}.ffn.down", 4 * width, width, tokens),
            light(f"{layer}.norm2", 2 * width, tokens * width),
        ]
    return [*regions, dense("model.mlm_head", width, vocabulary, tokens=20)]


def plan_of(regions, cuts, num_micro_batches=4, split_obstacle=None):
    stages = tuple(Stage(a, b - a, 1, 0.0004) for a, b in pairwise([0, *cuts, len(regions)]))
    return Plan("train", 128, num_micro_batches, tuple(regions), stages, 54321.0, True, split_obstacle)
