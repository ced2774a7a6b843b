import pytest
import torch

from csrun.config.schema import check_params
from csrun.errors import UserError
from csrun.trainer.recipe import UserCode
from csrun.user_input.yaml_file import read_yaml
from modelzoo.transformers.data_processing.text_to_tsv import main as prepare_data
from modelzoo.transformers.pytorch.bert.fine_tuning.classifier import data
from modelzoo.transformers.pytorch.bert.fine_tuning.classifier.model import (
    BertForSequenceClassificationModel as Classifier,
)
from tests.modelzoo.transformers.pytorch.bert import test_model as bert
from tests.modelzoo.transformers.pytorch.bert import test_pipeline as pretraining
from tests.modelzoo.transformers.pytorch.bert.test_pipeline import assert_parity_when_split, run
from tests.trainer.toy import saved, scalars

CODE = UserCode(Classifier, data.train_input_dataloader, data.eval_input_dataloader)
TWO = {"num_labels": 2}


@pytest.mark.parametrize(
    ("problem_type", "labels"),
    [
        ("single_label_classification", [2, 0, 1]),
        ("multi_label_classification", [[1.0, 0, 1], [0, 0, 0], [0, 1, 1]]),
        ("regression", [[0.5, 2, -1], [0, 0, 3], [1, 1, 1]]),
    ],
)
def test_the_loss_and_gradients_equal_hugging_faces(problem_type, labels):
    transformers = pytest.importorskip("transformers")
    keys = {"num_labels": 3, "problem_type": problem_type}
    ours = Classifier({"model": bert.TINY | keys})
    theirs = transformers.BertForSequenceClassification(transformers.BertConfig(**bert.THEIR_TINY, **keys))
    twins = bert.share_weights(ours, theirs.eval(), bert.THEIR_NAMES)
    batch = {name: rows.long() for name, rows in list(bert.padded_batch().items())[:3]}
    batch["labels"] = torch.tensor(labels)
    loss, expected = ours(batch), theirs(**batch).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    bert.assert_same_gradients(twins)


def test_metrics():
    model = Classifier({"model": bert.TINY | TWO}).eval()
    model.model.classifier.bias.data = torch.tensor([0.0, 9.0])
    flags = torch.tensor([[1, 0, 1], [1, 1, 0], [0, 0, 1]])
    model(bert.padded_batch() | dict(zip(["labels", "is_matched", "is_mismatched"], flags, strict=True)))
    metrics = model.accuracy, model.f1_score, model.matched_accuracy, model.mismatched_accuracy
    assert {metric.name: metric.compute() for metric in metrics} == {
        "eval/accuracy": 2 / 3,
        "eval/f1_score": 0.8,
        "eval/accuracy_matched": 0.5,
        "eval/accuracy_mismatched": 1.0,
    }


@pytest.fixture
def inputs(tmp_path):
    vocab_file = pretraining.prepared(tmp_path)["vocab_file"]
    for name, text in (("no", "It is simulated.\nThe wafer.\n"), ("yes", "That is real.\nThe training.\n")):
        (tmp_path / name).write_text(text * 10)
    prepare_data([str(tmp_path / "no"), str(tmp_path / "yes"), f"--output_dir={tmp_path / 'labelled'}"])
    return {"data_dir": str(tmp_path / "labelled"), "vocab_file": vocab_file, "do_lower": True}


def test_check_parity_with_the_batch_split(tmp_path, inputs, capsys):
    assert_parity_when_split(CODE, tmp_path / "model", TWO, inputs, capsys)


@pytest.mark.parametrize(
    ("source", "flags"),
    [({}, {"is_pretrained_checkpoint": True}), ({"disable_nsp": True}, {"load_checkpoint_states": "model"})],
)
def test_it_starts_from_a_pre_training_checkpoint_and_learns(tmp_path, inputs, capsys, source, flags):
    text = {"data_dir": str(tmp_path), "vocab_file": inputs["vocab_file"], "max_predictions_per_seq": 3}
    pretrained = run(pretraining.CODE, tmp_path / "pretrained", source, text, max_steps=2)
    start = {"checkpoint_path": str(pretrained / "checkpoint_2.mdl"), "save_initial_checkpoint": True}
    with pytest.raises(UserError, match="add --is_pretrained_checkpoint"):
        run(CODE, tmp_path / "tuned", TWO, inputs, **start)
    with pytest.raises(UserError, match="does not fit"):  # with an output layer that was never trained
        run(CODE, tmp_path / "tuned", TWO, inputs, **start, **flags, mode="eval")

    tuned = run(CODE, tmp_path / "tuned", TWO, inputs, **start, **flags, mode="train_and_eval", max_steps=60)
    assert "not loaded" not in capsys.readouterr().out
    encoder = {name: value for name, value in saved(pretrained, 2)["model"].items() if "bert_encoder" in name}
    initial = saved(tuned, 0)["model"]
    assert encoder
    assert all(initial[name.replace("bert_encoder", "bert")].equal(encoder[name]) for name in encoder)
    assert scalars(tuned / "eval")["eval/accuracy"][60] == 1


def test_the_standard_configs_fit_the_pre_trained_models():
    paths = list((bert.FOLDER / "fine_tuning/classifier/configs").iterdir())
    assert len(paths) == 5
    for path in paths:
        params = check_params(read_yaml(path), Classifier.config_class).params
        source = path.name.replace("classifier_sst2", "MSL128").replace("classifier_mnli", "MSL128")
        assert read_yaml(bert.FOLDER / "configs" / source)["model"].items() - params["model"].items() <= {
            ("initializer_range", 0.06)
        }
        assert Classifier.example_batch(params)["labels"].shape == (32,)
