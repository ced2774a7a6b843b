"""Accumulated batches give the update of one large batch, although they count different numbers of tokens."""

import pytest
import torch

from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.common.registry import registry
from tests.modelzoo.test_loss_curves import SECTIONS
from tests.trainer.toy import saved


def batch_of(name):
    ids = torch.randint(3, 90, (2, 8), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(8) < torch.tensor([[8], [2]])).long()
    batch = {"input_ids": ids, "labels": ids.roll(1, 1), "attention_mask": mask}
    return batch | ({"decoder_input_ids": ids, "decoder_attention_mask": mask} if name == "t5" else {})


@pytest.mark.parametrize("device", ["CPU", "CSX"])
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_two_batches_of_one_equal_a_batch_of_two(tmp_path, name, device):
    model, inputs = SECTIONS[name](tmp_path)
    whole = batch_of(name)
    halves = [{key: value[row : row + 1] for key, value in whole.items()} for row in range(2)]
    for batches in ([whole], halves):
        run = {"target_device": device, "seed": 1, "max_steps": 2, "codegen": False}
        params = {
            "model": model | ({"loss_scaling": "num_tokens"} if name == "gpt2" else {}),
            "train_input": inputs | {"batch_size": 2 // len(batches)},
            "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.1, "grad_accum_steps": len(batches)},
            "runconfig": run | {"model_dir": str(tmp_path / str(len(batches)))},
        }
        code = UserCode(registry.get_model_class(name), lambda _, batches=batches: batches)
        Trainer.from_params(params, code).run()
    torch.testing.assert_close(saved(tmp_path / "2", 2)["model"], saved(tmp_path / "1", 2)["model"])
