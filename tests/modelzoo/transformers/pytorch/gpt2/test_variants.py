"""The keys that take the model beyond OpenAI's GPT-2."""

import pytest
import torch

from modelzoo.transformers.pytorch.layers import KeyValueCache
from tests.modelzoo.transformers.pytorch.gpt2.test_model import build, padded_batch
from tests.parity import assert_parity

POSITIONS = ["learned", "fixed", "relative", "rotary", "alibi"]
BANDS = {"local_attn_ctx": 3, "vert_size": 1, "num_verts": 2, "different_layout_per_head": True}


def seen(model, layer, head):
    """For each of nine tokens, those that one head of one layer looks at."""
    attention, inputs = model.transformer_decoder.layers[layer].self_attn, []
    attention.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    model(torch.arange(9)[None])
    attention.proj_output_dense_layer = torch.nn.Identity()
    hidden, bias = inputs
    slopes = torch.autograd.functional.jacobian(lambda x: attention(x, bias)[0, :, head * 4], hidden)
    return ["".join(str(key) for key in range(9) if row[0, key].any()) for row in slopes]


@pytest.mark.parametrize(
    ("keys", "layer", "head", "expected"),
    [
        ({"fixed_sparse_attention": BANDS}, 0, 0, "0 01 012 0123 01234 012345 0123456 01234567 012345678"),
        ({"fixed_sparse_attention": BANDS}, 1, 2, "0 01 012 23 234 2345 256 2567 25678"),
        ({"fixed_sparse_attention": BANDS}, 1, 3, "0 01 012 13 134 1345 146 1467 14678"),
        (
            {"fixed_sparse_attention": {"local_attn_ctx": 4, "vert_size": 2}},
            1,
            3,
            "0 01 012 0123 234 2345 23456 234567 23678",
        ),
        ({"attention_sliding_window_length": 3}, 0, 0, "0 01 012 123 234 345 456 567 678"),
    ],
)
def test_what_a_token_sees(keys, layer, head, expected):
    assert seen(build(**keys).model, layer, head) == expected.split()


@pytest.mark.parametrize("positions", POSITIONS)
def test_packed_documents_score_as_they_do_alone(positions):
    model = build(position_embedding_type=positions, initializer_range=0.5).model
    ids = torch.tensor([[3, 1, 4, 1, 5, 9, 2]])
    places, spans = torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), torch.tensor([[2, 1, 0, 3, 2, 1, 0]])
    torch.testing.assert_close(
        model(ids, places, spans), torch.cat([model(ids[:, :3]), model(ids[:, 3:])], 1)
    )


@pytest.mark.parametrize("positions", [*POSITIONS, None])
def test_only_positions_tell_one_layer_the_order(positions):
    model = build(position_embedding_type=positions, initializer_range=0.5, num_hidden_layers=1).model
    one, other = model(torch.tensor([[1, 2, 3], [2, 1, 3]]))[:, -1]
    assert one.allclose(other, atol=1e-4) == (positions is None)


@pytest.mark.parametrize("groups", [1, 2])
def test_heads_that_share_keys_and_values_are_heads_with_copies_of_them(groups):
    shared = build(
        attention_module="multiquery_attention",
        extra_attention_params={"num_kv_groups": groups},
        initializer_range=0.5,
    ).model
    plain, state = build().model, shared.state_dict()
    for name in [name for name in state if "proj_k" in name or "proj_v" in name]:
        copies = state[name].unflatten(0, (groups, -1)).repeat_interleave(plain.config.num_heads // groups, 0)
        state[name] = copies.flatten(0, 1)
    plain.load_state_dict(state)
    ids = torch.tensor([[3, 1, 4, 1, 5]])
    torch.testing.assert_close(shared(ids), plain(ids))


def test_an_offset_skips_the_first_positions():
    plain, shifted = build(), build(position_embedding_offset=2)
    weights, name = plain.state_dict(), "model.embedding_layer.position_embeddings.embed.weight"
    shifted.load_state_dict(weights | {name: torch.cat([torch.ones(2, 16), weights[name]])})
    assert shifted(padded_batch()) == plain(padded_batch())


@pytest.mark.parametrize(
    "keys",
    [
        *({"position_embedding_type": positions} for positions in POSITIONS),
        {"position_embedding_offset": 2, "fixed_sparse_attention": BANDS},
        {"position_embedding_type": "alibi", "attention_sliding_window_length": 3},
        {"position_embedding_type": "rotary", "attention_module": "multiquery_attention", "rotary_dim": 4},
    ],
)
def test_pieces_with_a_cache_give_the_hidden_states_of_the_whole(keys):
    model, ids = build(**keys, initializer_range=0.5).model, padded_batch()["input_ids"]
    caches = [KeyValueCache(), KeyValueCache()]
    pieces = [model.decode(piece, caches=caches) for piece in ids.split([2, 1, 3, 1], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model.decode(ids))


@pytest.mark.parametrize(
    ("keys", "packed"),
    [
        (
            {
                "position_embedding_type": "learned",
                "position_embedding_offset": 2,
                "fixed_sparse_attention": BANDS,
            },
            False,
        ),
        ({"position_embedding_type": "fixed"}, True),
        ({"position_embedding_type": "relative", "nonlinearity": "geglu"}, False),
        ({"position_embedding_type": "rotary", "norm_type": "rmsnorm", "nonlinearity": "swiglu"}, False),
        ({"position_embedding_type": "alibi", "embeddings_scale": 3, "output_logits_scale": 0.5}, False),
    ],
)
def test_parity_on_three_stages_with_the_batch_split(tmp_path, keys, packed):
    batch = {name: rows.contiguous() for name, rows in padded_batch().items()}
    if packed:
        batch["position_ids"] = torch.arange(7).int() % torch.tensor([[7], [2], [4]]).int()
        batch["attention_span"] = torch.tensor([[6], [1], [3]]).int() - batch["position_ids"]
    model = build(**keys, initializer_range=0.2)
    plan = assert_parity(model, [batch], tmp_path, steps=2, num_stages=3, micro_batch_size=1)
    assert (plan.num_stages, plan.num_micro_batches) == (3, 3)
