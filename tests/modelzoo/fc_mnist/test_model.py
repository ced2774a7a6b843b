import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.fc_mnist import pytorch as folder
from modelzoo.fc_mnist.pytorch.data import get_eval_dataloader, get_train_dataloader
from modelzoo.fc_mnist.pytorch.model import MNISTModel
from tests.missing import give_up

FOLDER = Path(folder.__file__).parent
FASHION = Path("/usr/share/datasets/fashion-mnist")


def default_params(**input_keys):
    params = yaml.safe_load((FOLDER / "configs/params.yaml").read_text())
    for section in ("train_input", "eval_input"):
        params[section] |= input_keys
    return params


def test_names_and_loss():
    model = MNISTModel({"model": {"depth": 1, "hidden_size": 5, "activation_fn": "ReLU", "use_bias": False}})
    state = model.state_dict()
    assert list(state) == ["model.fc_layers.0.weight", "model.last_layer.weight"]
    first, last = state.values()
    images, labels = torch.randn(3, 1, 28, 28), torch.tensor([1, 2, 3])
    log_chances = ((images.view(3, 784) @ first.T).relu() @ last.T).log_softmax(1)
    torch.testing.assert_close(model((images, labels)), -log_chances[range(3), labels].mean())
    assert model.accuracy.num_updates == 0
    model.eval()((images, log_chances.argmax(1)))
    assert model.accuracy.compute() == 1


@pytest.mark.parametrize(("mode", "loader"), [("train", get_train_dataloader), ("eval", get_eval_dataloader)])
def test_the_example_batch_is_like_the_loaders(mode, loader):
    raw = default_params(use_fake_data=True)
    sections = {name: raw[name] for name in MNISTModel.config_class.model_fields}
    params = validate(MNISTModel.config_class, sections, "params").model_dump() | {
        "runconfig": {"mode": mode}
    }
    example, real = MNISTModel.example_batch(params), next(iter(loader(params)))
    assert type(example) is type(real)
    assert [(t.shape, t.stride(), t.dtype) for t in example] == [(t.shape, t.stride(), t.dtype) for t in real]
    assert MNISTModel(params)(real).isfinite()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"depth": 2}, "both hidden_size and depth"),
        ({"hidden_sizes": [4], "depth": 2, "hidden_size": 4}, "either hidden_sizes"),
        ({"hidden_sizes": [4], "dropuot": 0.1}, "dropout"),
        ({"hidden_sizes": [4], "to_float16": True}, "mixed_precision"),
    ],
)
def test_bad_settings(keys, cause):
    with pytest.raises(UserError, match=cause):
        MNISTModel({"model": keys})


def test_the_default_config_learns():
    if not FASHION.exists():
        give_up("needs Debian's dataset-fashion-mnist")
    torch.manual_seed(0)
    params = default_params(data_dir=str(FASHION))
    model = MNISTModel(params)
    optimizer = torch.optim.Adam(model.parameters(), params["optimizer"]["learning_rate"])
    for _, batch in zip(range(150), get_train_dataloader(params), strict=False):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    for batch in get_eval_dataloader(params):
        model.eval()(batch)
    assert model.accuracy.total == 10_000
    assert model.accuracy.compute() > 0.75


def test_a_copied_folder_uses_its_own_files(tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "mine", ignore=shutil.ignore_patterns("data", "model_dir"))
    for name in ("model", "data", "config", "idx"):
        with (copy / f"{name}.py").open("a") as file:
            file.write(f"print('my {name}')\n")
    done = subprocess.run([sys.executable, copy / "run.py", "--help"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"my model", "my data", "my config", "my idx"} <= set(done.stdout.splitlines())
