import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from csrun.config.schema import check_params
from csrun.errors import UserError
from modelzoo.transformers.data_processing.text_to_hdf5 import main as prepare_data
from modelzoo.transformers.pytorch import gpt2
from modelzoo.transformers.pytorch.gpt2.data import eval_input_dataloader, train_input_dataloader
from modelzoo.transformers.pytorch.gpt2.model import Gpt2Model

FOLDER = Path(gpt2.__file__).parent
TINY = {
    "vocab_size": 23,
    "hidden_size": 16,
    "filter_size": 24,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "max_position_embeddings": 9,
    "dropout_rate": 0.0,
}


def build(**keys):
    torch.manual_seed(0)
    return Gpt2Model({"model": TINY | keys})


def padded_batch():
    tokens = torch.randint(23, (3, 8), dtype=torch.int32, generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(7) < torch.tensor([[7], [0], [3]])).int()
    return {"input_ids": tokens[:, :-1], "attention_mask": mask, "labels": tokens[:, 1:]}


def in_hugging_face_names(ours):
    ours = {name.removeprefix("model."): value for name, value in ours.items()}
    theirs = {
        "wte.weight": ours.pop("embedding_layer.word_embeddings.weight"),
        "wpe.weight": ours.pop("embedding_layer.position_embeddings.embed.weight"),
    }
    for kind in ("weight", "bias"):
        theirs[f"ln_f.{kind}"] = ours.pop(f"ln_f.{kind}")
        assert torch.equal(theirs[f"ln_f.{kind}"], ours.pop(f"transformer_decoder.norm.{kind}"))
        for number in range(2):
            for their_name, our_names in {
                "ln_1": ["norm1"],
                "ln_2": ["norm3"],
                "attn.c_attn": [f"self_attn.proj_{part}_dense_layer" for part in "qkv"],
                "attn.c_proj": ["self_attn.proj_output_dense_layer"],
                "mlp.c_fc": ["ffn.ffn.0.linear_layer"],
                "mlp.c_proj": ["ffn.ffn.1.linear_layer"],
            }.items():
                parts = [ours.pop(f"transformer_decoder.layers.{number}.{name}.{kind}") for name in our_names]
                theirs[f"h.{number}.{their_name}.{kind}"] = torch.cat(parts).t()
    assert list(ours) == ["lm_head.weight"]
    return {f"transformer.{name}": value for name, value in theirs.items()} | ours


@pytest.mark.parametrize(
    ("tied", "activation", "attention"),
    [(True, "gelu_new", "scaled_dot_product"), (False, "gelu", "dot_product")],
)
def test_logits_loss_and_gradients_equal_hugging_faces(tied, activation, attention):
    transformers = pytest.importorskip("transformers")
    ours = build(share_embedding_weights=tied, nonlinearity=activation, attention_type=attention)
    for weight in ours.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    config = transformers.GPT2Config(
        **{"vocab_size": 23, "n_embd": 16, "n_inner": 24, "n_layer": 2, "n_head": 4, "n_positions": 9},
        **{"bos_token_id": 0, "eos_token_id": 0, "attn_implementation": "eager"},
        activation_function=activation,
        tie_word_embeddings=tied,
        scale_attn_weights=attention == "scaled_dot_product",
    )
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.load_state_dict(in_hugging_face_names(ours.state_dict()))

    batch = padded_batch()
    tokens = torch.cat([batch["input_ids"][:, :1], batch["labels"]], 1).long()
    labels = tokens.masked_fill(torch.nn.functional.pad(batch["attention_mask"], (1, 0)) == 0, -100)
    expected, loss = theirs(tokens, labels=labels), ours(batch)
    torch.testing.assert_close(ours.model(tokens), expected.logits)
    torch.testing.assert_close(loss, expected.loss)
    (loss + expected.loss).backward()
    gradients = {name: weight.grad for name, weight in ours.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close(
        in_hugging_face_names(gradients),
        {name: weight.grad for name, weight in theirs.named_parameters(remove_duplicate=False)},
    )


def test_loss_scalings_and_metrics():
    batch, by_tokens = padded_batch(), build()
    total = by_tokens(batch).item() * 10
    assert build(loss_scaling="Batch_Size")(batch).item() == pytest.approx(total / 3)
    assert build(loss_weight=0.5)(batch).item() == pytest.approx(total / 6)
    assert build(loss_scaling="num_tokens", loss_weight=0.5)(batch) == by_tokens(batch)
    assert by_tokens(batch | {"attention_mask": torch.zeros(3, 7)}) == 0
    assert by_tokens.perplexity.num_updates == by_tokens.accuracy.num_updates == 0

    by_tokens.eval()(batch)
    assert by_tokens.perplexity.compute() == pytest.approx(math.exp(total / 10), rel=1e-5)
    labels = by_tokens.model(batch["input_ids"]).argmax(-1)
    labels[1:] = (labels[1:] + 1) % 23
    by_tokens.accuracy.reset()
    by_tokens(batch | {"labels": labels})
    assert by_tokens.accuracy.compute() == 0.7


@pytest.mark.parametrize(
    "keys",
    [
        {"embeddings_scale": 3},
        {"output_logits_scale": 0.5},
        {"scale_qk_dot_by_d": True},
        {"embedding_layer_norm": True},
        {"use_position_embedding": False},
        {"layer_norm_epsilon": 0.1},
        {"nonlinearity": "ReLU"},
        {"attention_dropout_rate": 0.5},
        {"embedding_dropout_rate": 0.5},
        {"dropout_rate": 0.5, "attention_dropout_rate": 0, "embedding_dropout_rate": 0},
    ],
)
def test_a_setting_changes_the_loss(keys):
    plain, changed = build(initializer_range=0.5), build(**keys)
    changed.load_state_dict(plain.state_dict(), strict=False)
    assert abs(changed(padded_batch()) - plain(padded_batch())) > 1e-4
    changed.eval()
    assert changed(padded_batch()) == changed(padded_batch())


def test_initial_weights():
    model = build(hidden_size=128, embedding_initializer={"name": "uniform", "a": 1, "b": 2}).model
    attention = model.transformer_decoder.layers[0].self_attn
    assert 0.039 < attention.proj_q_dense_layer.weight.abs().max() <= 0.04
    assert 0.019 < attention.proj_output_dense_layer.weight.abs().max() <= 0.02
    assert not attention.proj_q_dense_layer.bias.any()
    assert model.lm_head.weight.min() >= 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"position_embedding_type": "rotary", "rotary_dim": 6}, "at most a head's size"),
        ({"fixed_sparse_attention": {"local_attn_ctx": 4}}, "should have room"),
        ({"num_heads": 5}, "multiple of num_heads"),
        ({"extra_attention_params": {"num_kv_groups": 2}}, "only for attention_module: multiquery"),
        ({"initializer": {"name": "normal", "std": 1, "a": 0}}, "no use for a"),
        ({"pos_scaling_factor": 2}, "only for position_embedding_type: rotary or alibi"),
        ({"num_head": 2}, "num_heads"),
    ],
)
def test_bad_settings(keys, cause):
    with pytest.raises(UserError, match=cause):
        build(**keys)


def checked_params(name):
    return check_params(
        yaml.safe_load((FOLDER / "configs" / name).read_text()), Gpt2Model.config_class
    ).params


@pytest.mark.parametrize(
    ("size", "weights"),
    [("small", 124_439_808), ("medium", 354_823_168), ("large", 774_030_080), ("xl", 1_557_611_200)],
)
def test_the_standard_sizes(size, weights):
    params = checked_params(f"params_gpt2_{size}.yaml")
    with torch.device("meta"):
        model = Gpt2Model(params)
        assert model(Gpt2Model.example_batch(params)).shape == ()
    assert sum(weight.numel() for weight in model.parameters()) == weights
    assert not list(model.buffers())


def test_the_default_config_learns_from_text(tmp_path, monkeypatch):
    from pydoc_data.topics import topics

    monkeypatch.chdir(tmp_path)
    params = checked_params("params.yaml")
    with pytest.raises(UserError, match=r"prepare_data\.py .* --output_dir data --eval_fraction"):
        train_input_dataloader(params)
    Path("python.txt").write_text(" ".join(topics.values())[:50_000])
    prepare_data(["python.txt", "--output_dir=data", "--eval_fraction=0.05", "--max_sequence_length=16"])
    torch.manual_seed(0)
    model = Gpt2Model(params)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _, batch in zip(range(20), train_input_dataloader(params), strict=False):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    assert [(name, t.shape, t.stride(), t.dtype) for name, t in Gpt2Model.example_batch(params).items()] == [
        (name, t.shape, t.stride(), t.dtype) for name, t in batch.items()
    ]
    for batch in eval_input_dataloader(params):
        model.eval()(batch)
    assert model.perplexity.compute() < 40


def test_a_copied_folder_uses_its_own_files(tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "mine", ignore=shutil.ignore_patterns("data", "model_dir"))
    for name in ("model", "data", "config"):
        with (copy / f"{name}.py").open("a") as file:
            file.write(f"print('my {name}')\n")
    done = subprocess.run([sys.executable, copy / "run.py", "--help"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"my model", "my data", "my config"} <= set(done.stdout.splitlines())
