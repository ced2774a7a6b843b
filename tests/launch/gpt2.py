"""A tiny GPT-2 on random tokens, for a site to train on several nodes."""

import torch
import yaml

from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.common.pytorch import cbtorch
from modelzoo.transformers.pytorch.gpt2.data import train_input_dataloader
from modelzoo.transformers.pytorch.gpt2.model import Gpt2Model

TRAIN = ("python-pt", "-m", "modelzoo.transformers.pytorch.gpt2.run", "--params", "params.yaml")


def write_params(folder, **runconfig):
    sizes = {"hidden_size": 16, "filter_size": 32, "num_hidden_layers": 1, "num_heads": 2}
    params = {
        "train_input": {"data_processor": "DummyDataProcessor", "batch_size": 4},
        "model": sizes | {"vocab_size": 31, "max_position_embeddings": 8, "dropout_rate": 0.0},
        "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.5},
        "runconfig": {"max_steps": 4, "checkpoint_steps": 10**9, "log_steps": 1, "seed": 1, "mode": "train"}
        | {"codegen": False, "num_stages": 1, **runconfig},
    }
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    return params


def check_two_nodes_against_one(site):
    params = write_params(site.cwd)
    printed = site.output("csrun_wse", "--total-nodes=2", *TRAIN)
    assert "on 2 nodes" in printed and printed.count("| Train") == 4
    assert site.phases() == ["SUCCEEDED"]

    params["runconfig"] |= {"target_device": "CPU", "model_dir": str(site.cwd / "one")}
    Trainer.from_params(params, UserCode(Gpt2Model, train_input_dataloader, None, None)).run()
    two, one = (cbtorch.load(site.cwd / name / "checkpoint_4.mdl")["model"] for name in ("model_dir", "one"))
    torch.testing.assert_close(two, one)
