"""Train a tiny version of each zoo model for ten steps, and compare its losses with loss_curves.json.

A curve changes with the data preparation, the order of the examples, the initial weights, the model or the
loss. It also changes if torch or numpy draws other random numbers from the same seed. When a change is
intended, store the new curves with:

    CSRUN_WRITE_LOSS_CURVES=1 python -m pytest tests/modelzoo/test_loss_curves.py
"""

import json
import os
from importlib import import_module
from pathlib import Path

import pytest

from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.common.discovery import ZOO_MODULES
from modelzoo.common.registry import registry
from modelzoo.transformers.data_processing import text_to_csv, text_to_hdf5, text_to_pieces, text_to_tsv
from tests.trainer.toy import scalars

CURVES = Path(__file__).with_name("loss_curves.json")
STEPS = 10
TOLERANCE = 1e-5  # relative; with AVX-512, AVX2 and scalar kernels the losses differ by under 1e-6

TEXT = "".join(
    f"The {animal} {verb} the {thing}. It is {mood} now.\n"
    for animal, mood in [("cat", "calm"), ("dog", "glad"), ("owl", "wide awake")]
    for verb in ["finds", "drops", "walks past"]
    for thing in ["key", "red ball", "last apple"]
)
# The weights start larger than usual, so that every layer has a visible effect on the loss.
TRANSFORMER = {"hidden_size": 16, "filter_size": 32, "num_hidden_layers": 2, "num_heads": 2}
TRANSFORMER |= {"max_position_embeddings": 16, "dropout_rate": 0, "initializer_range": 0.2}


def prepare(tool, folder, *arguments):
    """Run a prepare_data.py on TEXT, and return the folder of the data set."""
    (folder / "text.txt").write_text(TEXT)
    output = folder / tool.__name__
    tool.main([str(folder / "text.txt"), *arguments, f"--output_dir={output}"])
    return output


def fc_mnist(folder):
    return {"hidden_sizes": [16, 16]}, {"use_fake_data": True}


def gpt2(folder):
    data = prepare(text_to_hdf5, folder, "--max_sequence_length=16", "--processes=1")
    return TRANSFORMER | {"vocab_size": 257}, {"data_dir": str(data)}


def gpt3(folder):
    model, inputs = gpt2(folder)
    return model | {"fixed_sparse_attention": {"local_attn_ctx": 4, "vert_size": 1}}, inputs


def llama(folder):
    model, inputs = gpt2(folder)
    model |= {"position_embedding_type": "rotary", "rotary_dim": 4, "attention_inner_dim": 8}
    model |= {"pos_scaling_type": "llama3", "pos_scaling_factor": 8, "rope_theta": 500_000}
    model |= {"norm_type": "rmsnorm", "nonlinearity": "swiglu", "attention_module": "multiquery_attention"}
    return model, inputs


def bert(folder):
    data = prepare(text_to_csv, folder, "--max_sequence_length=16", "--processes=1")
    inputs = {"data_dir": str(data), "vocab_file": str(data / "vocab.txt"), "max_sequence_length": 16}
    return TRANSFORMER | {"vocab_size": 96}, inputs | {"max_predictions_per_seq": 3}


def bert_classifier(folder):
    model, inputs = bert(folder)
    del inputs["max_predictions_per_seq"]
    (folder / "other.txt").write_text(TEXT.replace("is", "is not"))
    data = prepare(text_to_tsv, folder, str(folder / "other.txt"))
    return model | {"num_labels": 2}, inputs | {"data_dir": str(data)}


def t5(folder):
    data = prepare(text_to_pieces, folder, "--processes=1")
    model = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "encoder_num_hidden_layers": 2}
    model |= {"src_vocab_size": 259, "extra_ids": 4, "dropout_rate": 0, "mlm_loss_scaling": "num_masked"}
    inputs = {"src_data_dir": str(data), "src_vocab_file": str(data / "vocab.txt")}
    return model, inputs | {"src_max_sequence_length": 23, "tgt_max_sequence_length": 8}


# Each function prepares a model's data, and returns its `model` and `train_input` sections.
SECTIONS = {
    "fc_mnist": fc_mnist,
    "gpt2": gpt2,
    "gpt3": gpt3,
    "llama": llama,
    "bert": bert,
    "bert/classifier": bert_classifier,
    "t5": t5,
}


def train(name, folder):
    model, inputs = SECTIONS[name](folder)
    params = {
        "model": model,
        "train_input": inputs | {"batch_size": 4, "shuffle": True},
        "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.05, "momentum": 0.9},
        "runconfig": {"target_device": "CPU", "seed": 1, "max_steps": STEPS, "log_steps": 1},
    }
    params["runconfig"] |= {"checkpoint_steps": 0, "model_dir": str(folder / "model_dir")}
    model_class = registry.get_model_class(name)
    data = import_module("..data", model_class.__module__)
    train_data = data.get_train_dataloader if name == "fc_mnist" else data.train_input_dataloader
    Trainer.from_params(params, UserCode(model_class, train_data)).run()
    return list(scalars(folder / "model_dir/train")["loss"].values())


@pytest.mark.parametrize("name", SECTIONS)
def test_the_losses_equal_the_stored_curve(name, tmp_path):
    losses, stored = train(name, tmp_path), json.loads(CURVES.read_text())
    assert len(losses) == STEPS
    if os.environ.get("CSRUN_WRITE_LOSS_CURVES"):
        stored[name] = [round(loss, 6) for loss in losses]
        rows = [f"  {json.dumps(key)}: {json.dumps(curve)}" for key, curve in stored.items()]
        CURVES.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    assert losses == pytest.approx(stored[name], rel=TOLERANCE)


def test_every_model_of_the_zoo_has_a_curve():
    names = set(ZOO_MODULES["model"]) - {"hugging_face"}  # whose own tests compare it with transformers
    zoo = [registry.get_model_class(name) for name in names]
    assert set(zoo) == {registry.get_model_class(name) for name in SECTIONS}
