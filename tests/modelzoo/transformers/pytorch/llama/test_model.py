from pathlib import Path

import pytest
import torch
import yaml

from csrun.config.schema import check_params
from csrun.errors import UserError
from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.transformers.pytorch import llama
from modelzoo.transformers.pytorch.llama.data import eval_input_dataloader, train_input_dataloader
from modelzoo.transformers.pytorch.llama.model import LlamaModel

LLAMA3 = {"pos_scaling_type": "llama3", "pos_scaling_factor": 8}


def read(name):
    return yaml.safe_load((Path(llama.__file__).parent / "configs" / name).read_text())


@pytest.mark.parametrize(
    ("size", "weights"),
    [
        ("llama2_7b", 6_738_415_616),
        ("llama3_8b", 8_030_261_248),
        ("llama3p1_8b", 8_030_261_248),
        ("llama3p2_1b", 1_235_814_400),
        ("mistral_7b", 7_241_732_096),
        ("qwen2_0p5b", 494_032_768),
    ],
)
def test_the_standard_sizes(size, weights):
    params = check_params(read(f"params_{size}.yaml"), LlamaModel.config_class).params
    with torch.device("meta"):
        model = LlamaModel(params)
    assert sum(weight.numel() for weight in model.parameters()) == weights
    assert model.config.rotary_size == model.config.head_size


def test_parity_with_a_head_size_of_its_own_and_scaled_positions(tmp_path, capsys):
    params = read("params.yaml")
    params["model"] |= {"hidden_size": 18, "filter_size": 32, "num_hidden_layers": 2, **LLAMA3}
    params["model"] |= {"attention_inner_dim": 32, "rotary_dim": 8, "initializer_range": 0.2}
    params["train_input"] |= {"data_processor": "DummyDataProcessor", "batch_size": 4, "micro_batch_size": 2}
    params["runconfig"] |= {"target_device": "CSX", "num_stages": 3, "codegen": False, "check_parity": 2}
    params["runconfig"]["model_dir"] = str(tmp_path)
    Trainer.from_params(params, UserCode(LlamaModel, train_input_dataloader, eval_input_dataloader)).run()
    assert "Parity holds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pos_scaling_type": "YaRN"}, "pos_scaling_type is .*linear.*llama3"),
        (LLAMA3 | {"pos_scaling_extra_args": {"beta_fast": 32}}, "pos_scaling_extra_args.beta_fast"),
        (LLAMA3 | {"pos_scaling_extra_args": {"low_freq_factor": 4}}, "greater than low_freq_factor"),
        (LLAMA3 | {"position_embedding_type": "alibi"}, "llama3 is only for position_embedding_type: rotary"),
        ({"pos_scaling_extra_args": {"low_freq_factor": 2}}, "only for pos_scaling_type: llama3"),
        ({"attention_inner_dim": 130}, r"attention_inner_dim \(130\) should be a multiple of num_heads"),
        ({"attention_inner_dim": 64}, r"rotary_dim \(32\) should be at most a head's size \(16\)"),
        ({"attention_inner_dim": 2**70}, "attention_inner_dim is"),
    ],
)
def test_bad_settings(keys, cause):
    with pytest.raises(UserError, match=cause):
        LlamaModel({"model": read("params.yaml")["model"] | keys})
