import copy

import pytest
import torch

from modelzoo.common.pytorch import modes
from modelzoo.common.pytorch.PyTorchBaseModel import PyTorchBaseModel


class OldStyle(PyTorchBaseModel):
    def __init__(self, params, device=None):
        self.model = torch.nn.Linear(3, 1)
        self.loss_fn = torch.nn.MSELoss()
        super().__init__(params=params, device=device, **{params["keyword"]: self.model})

    def __call__(self, data):
        return self.loss_fn(self.model(data[0]), data[1])


class Doubled(OldStyle):
    def __call__(self, data):
        return 2 * super().__call__(data)


@pytest.mark.parametrize("keyword", ["model", "model_fn"])
def test_an_old_style_model_is_a_module(keyword):
    model = Doubled({"keyword": keyword, "runconfig": {"mode": "eval"}})
    batch = (torch.randn(4, 3), torch.randn(4, 1))
    expected = 2 * (model.model(batch[0]) - batch[1]).square().mean()
    assert list(model.state_dict()) == ["model.weight", "model.bias"]
    assert model.mode == modes.EVAL
    assert not model.eval().model.training
    for call in (model, model.forward, copy.deepcopy(model), torch.export.export(model, (batch,)).module()):
        torch.testing.assert_close(call(batch), expected)
