import gc
from pathlib import Path

import pytest
import torch
import yaml

from csrun.config.schema import check_params
from csrun.errors import UserError
from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.transformers.pytorch import gpt3
from modelzoo.transformers.pytorch.gpt3.data import eval_input_dataloader, train_input_dataloader
from modelzoo.transformers.pytorch.gpt3.model import Gpt3Model

CODE = UserCode(Gpt3Model, train_input_dataloader, eval_input_dataloader)


def read(name):
    return yaml.safe_load((Path(gpt3.__file__).parent / "configs" / name).read_text())


@pytest.mark.parametrize(
    ("size", "millions"),
    [
        ("111m", 111),
        ("111m_mup", 111),
        ("256m", 256),
        ("590m", 590),
        ("1p3b", 1316),
        ("2p7b", 2652),
        ("6p7b", 6658),
        ("13b", 12_853),
    ],
)
def test_the_standard_sizes(size, millions):
    params = check_params(read(f"params_gpt3_{size}.yaml"), Gpt3Model.config_class).params
    with torch.device("meta"):
        model = Gpt3Model(params)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions
    assert params["runconfig"]["max_steps"] == sum(
        p["total_iters"] for p in params["optimizer"]["learning_rate"]
    )


def test_13b_is_refused_as_a_pipeline_with_the_numbers(tmp_path):
    params = read("params_gpt3_13b.yaml")
    params["runconfig"] |= {"target_device": "CSX", "compile_only": True, "model_dir": str(tmp_path)}
    params["runconfig"]["execution_strategy"] = "pipeline"
    with pytest.raises(UserError, match=r"need \d{3}(,\d{3}){3} bytes, and the fabric has 37,059,231,744"):
        Trainer.from_params(params, CODE).run()
    gc.collect()  # while the weights' address space is reserved, this process cannot fork
    assert not any(type(thing) is Gpt3Model for thing in gc.get_objects())


def test_parity_on_random_tokens(tmp_path, capsys):
    params = read("params.yaml")
    params["model"] |= {"hidden_size": 16, "filter_size": 32, "num_hidden_layers": 2}
    params["train_input"] |= {"data_processor": "DummyDataProcessor", "batch_size": 4, "micro_batch_size": 2}
    params["runconfig"] |= {"target_device": "CSX", "num_stages": 3, "codegen": False, "check_parity": 2}
    params["runconfig"]["model_dir"] = str(tmp_path)
    Trainer.from_params(params, CODE).run()
    assert "Parity holds" in capsys.readouterr().out
    assert Gpt3Model.example_batch(params)["labels"].shape == (4, 128)
