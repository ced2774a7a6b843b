import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from csrun.config.schema import check_params
from csrun.errors import UserError
from csrun.user_input.yaml_file import read_yaml
from modelzoo.transformers.pytorch import bert
from modelzoo.transformers.pytorch.bert.model import BertForPreTrainingModel

FOLDER = Path(bert.__file__).parent
TINY = {
    "vocab_size": 40,
    "hidden_size": 16,
    "filter_size": 24,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "max_position_embeddings": 12,
    "dropout_rate": 0.0,
    "pooler_nonlinearity": "tanh",
}
ROBERTA = {
    "disable_nsp": True,
    "mask_padding_in_positional_embed": True,
    "pad_token_id": 1,
    "num_segments": 1,
}
THEIR_TINY = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 12,
    "layer_norm_eps": 1e-5,
}
THEIR_NAMES = {
    r"^model\.(bert_encoder\.)?": lambda found: "bert." if found[1] else "",
    r"embedding_layer\.segment": "embeddings.token_type",
    r"embedding_layer\.(\w+)(\.embed)?": r"embeddings.\1",
    "embed_ln_f": "embeddings.LayerNorm",
    r"transformer_encoder\.layers": "encoder.layer",
    r"self_attn\.proj_output_dense_layer": "attention.output.dense",
    r"self_attn\.proj_(.)_dense_layer": lambda found: (
        "attention.self." + {"q": "query", "k": "key", "v": "value"}[found[1]]
    ),
    "norm1": "attention.output.LayerNorm",
    "norm2": "output.LayerNorm",
    r"pooler\.ffn\.0\.linear_layer": "dense",
    r"bert_mlm_head\.mlm_transform\.ffn\.ffn\.0\.linear_layer": "cls.predictions.transform.dense",
    r"bert_mlm_head\.mlm_transform\.ln": "cls.predictions.transform.LayerNorm",
    r"bert_mlm_head\.classifier\.ffn\.0\.linear_layer": "cls.predictions.decoder",
    r"bert_cls_head\.classifier\.ffn\.0\.linear_layer": "cls.seq_relationship",
    r"ffn\.ffn\.0\.linear_layer": "intermediate.dense",
    r"ffn\.ffn\.1\.linear_layer": "output.dense",
}
ROBERTAS_NAMES = {
    r"^bert\.": "roberta.",
    r"cls\.predictions(\.transform)?": "lm_head",
    r"lm_head\.LayerNorm": "lm_head.layer_norm",
}


def build(**keys):
    torch.manual_seed(0)
    return BertForPreTrainingModel({"model": TINY | keys})


def padded_batch(pad_id=0):
    torch.manual_seed(1)
    mask = torch.arange(12) < torch.tensor([[12], [5], [8]])
    return {
        "input_ids": torch.randint(2, 40, (3, 12), dtype=torch.int32).where(mask, pad_id),
        "attention_mask": mask.int(),
        "token_type_ids": (mask & (torch.arange(12) > 2)).int(),
        "masked_lm_positions": torch.tensor([[1, 4, 11], [0, 0, 0], [2, 7, 0]], dtype=torch.int32),
        "masked_lm_mask": torch.tensor([[1, 1, 1], [0, 0, 0], [1, 1, 0]], dtype=torch.int32),
        "labels": torch.randint(40, (3, 3), dtype=torch.int32),
        "next_sentence_label": torch.tensor([[0], [1], [1]], dtype=torch.int32),
    }


def share_weights(ours, theirs, renames):
    """Give both the same large weights, and return each of ours beside theirs."""
    twins = {}
    for name, weight in ours.named_parameters():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        twins[name] = weight, theirs.get_parameter(name)
        twins[name][1].data.copy_(torch.nn.init.normal_(weight, std=0.4))
    assert len(twins) == len(list(theirs.parameters()))
    return twins


def assert_same_gradients(twins):
    torch.testing.assert_close(
        *({name: pair[side].grad for name, pair in twins.items()} for side in (0, 1)), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("is_roberta", [False, True])
def test_logits_loss_and_gradients_equal_hugging_faces(is_roberta):
    transformers = pytest.importorskip("transformers")
    batch = padded_batch(pad_id=int(is_roberta)) | {"mlm_loss_scale": torch.full((3, 1), 3 / 5)}
    labels = torch.full((3, 12), -100)
    for row, place in batch["masked_lm_mask"].nonzero():
        labels[row, batch["masked_lm_positions"][row, place]] = batch["labels"][row, place]
    inputs = {name: batch[name].long() for name in ("input_ids", "attention_mask")}
    if is_roberta:
        ours = build(**ROBERTA, mlm_loss_weight=0.1)
        config = transformers.RobertaConfig(**THEIR_TINY | {"max_position_embeddings": 14}, type_vocab_size=1)
        theirs, targets = transformers.RobertaForMaskedLM(config).eval(), {}
    else:
        ours, theirs = build(), transformers.BertForPreTraining(transformers.BertConfig(**THEIR_TINY)).eval()
        inputs["token_type_ids"] = batch["token_type_ids"].long()
        targets = {"next_sentence_label": batch["next_sentence_label"].long()}
    twins = share_weights(ours, theirs, THEIR_NAMES | (ROBERTAS_NAMES if is_roberta else {}))

    expected = theirs(**inputs, labels=labels, **targets)
    actual = ours(batch), *(logits for logits in ours.model(**inputs) if logits is not None)
    torch.testing.assert_close(actual, expected.to_tuple())
    (actual[0] + expected.loss).backward()
    assert_same_gradients(twins)


def test_the_loss_is_a_weighted_sum_per_example_and_is_smoothed_only_in_training():
    batch, model = padded_batch(), build(mlm_loss_weight=0.25, label_smoothing=0.2, initializer_range=0.5)
    logits, nsp_logits = model.model(*list(batch.values())[:4])
    counted = batch["masked_lm_mask"].bool()
    nsp_loss = F.cross_entropy(nsp_logits, torch.tensor([0, 1, 1]))
    for smoothing in (0.2, 0.0):
        mean = F.cross_entropy(logits[counted], batch["labels"][counted].long(), label_smoothing=smoothing)
        torch.testing.assert_close(model.train(bool(smoothing))(batch), mean * 5 / 3 * 0.25 + nsp_loss)
    assert model.perplexity.compute() == pytest.approx(math.exp(mean.item()), rel=1e-5)

    labels = logits.argmax(-1)
    labels[2] = (labels[2] + 1) % 40
    for metric in (model.accuracy, model.nsp_accuracy):
        metric.reset()
    model(batch | {"labels": labels, "next_sentence_label": nsp_logits.argmax(-1) ^ torch.tensor([0, 0, 1])})
    assert (model.accuracy.compute(), model.nsp_accuracy.compute()) == (3 / 5, 2 / 3)


@pytest.mark.parametrize(
    "keys",
    [
        *({"position_embedding_type": kind} for kind in ("fixed", "relative", "rotary", "alibi", None)),
        {"attention_type": "dot_product"},
        {"encoder_nonlinearity": "GeGLU"},
        {"mlm_nonlinearity": "relu"},
        {"pooler_nonlinearity": None},
        {"layer_norm_epsilon": 0.1},
        {"num_segments": 0},
        {"attention_dropout_rate": 0.5},
        {"embedding_dropout_rate": 0.5},
    ],
)
def test_a_setting_changes_the_loss_and_padding_stays_unseen(keys):
    plain, changed, batch = build(initializer_range=0.5), build(**keys), padded_batch()
    changed.load_state_dict(plain.state_dict(), strict=False)
    assert abs(changed(batch) - plain(batch)) > 1e-4
    torch.testing.assert_close(changed.eval()(batch), changed(padded_batch(pad_id=7)))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"num_heads": 5}, "multiple of num_heads"),
        ({"pad_token_id": 40}, "below vocab_size"),
        (ROBERTA | {"position_embedding_type": "fixed"}, "needs position_embedding_type: learned"),
        ({"position_embedding_type": "rotary", "rotary_dim": 10}, "size of a head, 8"),
        ({"attention_module": "multiquery_attention"}, "aiayn_attention"),
    ],
)
def test_bad_settings(keys, cause):
    with pytest.raises(UserError, match=cause):
        build(**keys)


def test_the_keys_of_older_params_files_and_the_default_positions():
    inputs = {"data_dir": "absent", "vocab_file": "absent", "batch_size": 2, "buckets": [4], "do_lower": True}
    inputs |= {"max_sequence_length": 20, "max_predictions_per_seq": 3, "whole_word_masking": True}
    params = {
        "model": {"vocab_size": 40, "enable_vts": True},
        "train_input": inputs,
        "eval_input": inputs | {"data_processor": "BertCSVDataProcessor", "vocab_size": 40},
        "runconfig": {"mode": "eval"},
    }
    checked = check_params(params, BertForPreTrainingModel.config_class).params
    assert checked["model"]["max_position_embeddings"] == 20
    assert checked["train_input"]["mask_whole_word"]
    assert BertForPreTrainingModel.example_batch(checked)["labels"].shape == (2, 3)
    with pytest.raises(UserError, match=r"max_sequence_length is 20, but .* is only 12"):
        check_params(params | {"model": TINY}, BertForPreTrainingModel.config_class)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("params", 432_106),
        ("bert_base_MSL128", 110_106_428),
        ("bert_base_MSL512", 110_106_428),
        ("bert_large_MSL128", 336_226_108),
        ("bert_large_MSL512", 336_226_108),
        ("roberta_base", 109_513_530),
        ("roberta_large", 335_173_434),
    ],
)
def test_the_standard_sizes(name, weights):
    content = read_yaml(FOLDER / "configs" / f"{name}.yaml")
    params = check_params(content, BertForPreTrainingModel.config_class).params
    with torch.device("meta"):
        assert sum(weight.numel() for weight in BertForPreTrainingModel(params).parameters()) == weights


def test_a_copied_folder_uses_its_own_files_and_validates_without_data(tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "mine", ignore=shutil.ignore_patterns("data", "model_dir"))
    names = ("model", "encoder", "data", "config")
    for name in names:
        with (copy / f"{name}.py").open("a") as file:
            file.write(f"print('my {name}')\n")
    done = subprocess.run(
        [sys.executable, "run.py", "--validate_only"], cwd=copy, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert {f"my {name}" for name in names} <= set(done.stdout.splitlines())
