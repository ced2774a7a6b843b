"""BERT from text, on the pipeline."""

import json

import pytest

from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.transformers.data_processing.text_to_csv import main as prepare_data
from modelzoo.transformers.pytorch.bert import data
from modelzoo.transformers.pytorch.bert.model import BertForPreTrainingModel
from tests.modelzoo.transformers.pytorch.bert.test_model import ROBERTA, TINY
from tests.trainer.toy import assert_identical, saved, scalars

SMALL = TINY | {"num_hidden_layers": 1, "initializer_range": 0.2}
CODE = UserCode(BertForPreTrainingModel, data.train_input_dataloader, data.eval_input_dataloader)


def run(code, model_dir, model, inputs, **runconfig):
    inputs = inputs | {"max_sequence_length": 12, "batch_size": 4, "micro_batch_size": 2}
    params = {
        "model": SMALL | model,
        "train_input": inputs,
        "eval_input": inputs | {"shuffle": False},
        "optimizer": {"optimizer_type": "AdamW", "learning_rate": 0.01, "max_gradient_norm": 1},
        "runconfig": {"target_device": "CPU", "seed": 1, "max_steps": 30, "model_dir": str(model_dir)},
    }
    params["runconfig"] |= runconfig
    Trainer.from_params(params, code).run()
    return model_dir


def assert_parity_when_split(code, model_dir, model, inputs, capsys):
    run(code, model_dir, model, inputs, target_device="CSX", num_stages=3, codegen=False, check_parity=2)
    assert "Parity holds" in capsys.readouterr().out
    (plan,) = [json.loads(path.read_text()) for path in model_dir.rglob("plan.json")]
    assert (plan["num_stages"], plan["num_micro_batches"]) == (3, 2)


def prepared(folder):
    (folder / "text.txt").write_text("The wafer. It is simulated. The training. That is real.\n" * 15)
    prepare_data(
        [str(folder / "text.txt"), f"--output_dir={folder}", "--max_sequence_length=12", "--do-lower"]
    )
    return {"data_dir": str(folder), "vocab_file": str(folder / "vocab.txt"), "max_predictions_per_seq": 3}


@pytest.mark.parametrize(
    ("model", "inputs"), [({}, {"dynamic_mlm_scale": True}), (ROBERTA, {"gather_mlm_labels": False})]
)
def test_check_parity_with_the_batch_split(tmp_path, capsys, model, inputs):
    assert_parity_when_split(CODE, tmp_path / "model", model, prepared(tmp_path) | inputs, capsys)


def test_it_learns_and_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    settings = {"dropout_rate": 0.1}, prepared(tmp_path)
    broken = run(CODE, tmp_path / "broken", *settings, max_steps=14)
    assert saved(broken, 14)["dataloader"]["epoch"] > 0
    whole = run(CODE, tmp_path / "whole", *settings, mode="train_and_eval", eval_frequency=10)
    assert_identical(saved(run(CODE, broken, *settings), 30), saved(whole, 30))
    metrics = scalars(whole / "eval")
    assert {"eval/accuracy_cls", "eval/accuracy_masked_lm"} < metrics.keys()
    assert metrics["eval/mlm_perplexity"][30] < 12  # of 40 at the start
