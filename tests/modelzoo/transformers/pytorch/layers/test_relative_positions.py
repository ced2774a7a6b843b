"""Each scheme against the Hugging Face model that made it known."""

import pytest
import torch

from modelzoo.transformers.pytorch import layers
from modelzoo.transformers.pytorch.initializers import Initializer

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("bidirectional", [False, True])
def test_buckets_are_t5s(bidirectional):
    from transformers.models.t5.modeling_t5 import T5Attention

    ours = layers.RelativePositionBias(3, 32, Initializer(), bidirectional=bidirectional)
    offsets = torch.arange(200) - torch.arange(200)[:, None]
    buckets = T5Attention._relative_position_bucket(offsets, bidirectional)
    assert ours(200)[0].equal(ours.relative_attention_bias.weight.T[:, buckets])


@pytest.mark.parametrize("heads", [1, 8, 12])
def test_slopes_are_blooms(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    theirs = build_alibi_tensor(torch.ones(1, 5), heads, torch.float32)[:, 0]
    torch.testing.assert_close(layers.AlibiBias(heads)(5)[0, :, -1], theirs - theirs[:, -1:])
    torch.testing.assert_close(layers.AlibiBias(heads, scaling_factor=2)(5), layers.AlibiBias(heads)(5) / 2)


@pytest.mark.parametrize("size", [4, 8])
def test_rotation_is_gpt_js(size):
    from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb, create_sinusoidal_positions

    heads = torch.randn(2, 7, 3, 8, generator=torch.Generator().manual_seed(0))
    turned = apply_rotary_pos_emb(heads[..., :size], *create_sinusoidal_positions(7, size)[None].chunk(2, -1))
    ours = layers.Rotary(size)(heads.transpose(1, 2)).transpose(1, 2)
    torch.testing.assert_close(ours, torch.cat([turned, heads[..., size:]], -1))
