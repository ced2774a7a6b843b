import pytest
import torch

from csrun.config.schema import check_params
from csrun.errors import UserError
from csrun.trainer.target import Target
from tests.trainer.toy import make_params, run_toy, saved


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def choose(job="", **changes):
        monkeypatch.setenv("CSRUN_DEVICE", job)
        return Target.choose(check_params(make_params("out", **{"target_device": None, **changes})))

    return choose


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({}, "CPU"),
        ({"job": "CSX"}, "CSX"),
        ({"job": "CSX", "target_device": "cpu"}, "CPU"),
        ({"job": "CPU", "compile_only": True}, "CSX"),
        ({"cs_ip": "10.0.0.1"}, "CSX"),
        ({"execution_strategy": "weight_streaming"}, "CPU"),
    ],
)
def test_the_device_follows_the_word_then_the_job(choose, settings, device):
    assert choose(**settings).device == device


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_device": "GPU"}, "no CUDA device"),
        ({"job": "CSX", "num_csx": 3}, "num_csx is 3, but it should be one of 1, 2, 4, 8, 16"),
    ],
)
def test_what_cannot_run_is_refused(choose, settings, message):
    with pytest.raises(UserError, match=message):
        choose(**settings)


@pytest.mark.parametrize(("in_hardware", "dtype"), [(True, torch.bfloat16), (False, None)])
def test_mixed_precision_needs_the_hardware(choose, monkeypatch, in_hardware, dtype):
    monkeypatch.setattr(Target, "has_bfloat16", in_hardware)
    assert choose(model={"mixed_precision": True}).autocast == dtype
    assert choose(model={"mixed_precision": True}, check_parity=3).autocast is None
    assert choose().autocast is None


@pytest.mark.parametrize(
    ("in_hardware", "model", "dtype"),
    [
        (True, {}, torch.bfloat16),
        (False, {}, torch.float16),
        (False, {"fp16_type": "bfloat16"}, torch.float16),
        (True, {"fp16_type": "Float16", "use_bfloat16": True}, torch.float16),
        (True, {"fp16_type": "cbfloat16"}, torch.bfloat16),
        (True, {"use_bfloat16": False}, torch.float16),
        (True, {"fp16_type": "float16", "mixed_precision": False}, None),
    ],
)
def test_a_gpus_half_type(choose, monkeypatch, in_hardware, model, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Target, "has_bfloat16", in_hardware)
    assert choose(model={"mixed_precision": True} | model).autocast == dtype


def test_enable_distributed_needs_torchrun_only_on_a_gpu(choose, monkeypatch):
    assert choose(job="CSX", enable_distributed=True).device == "CSX"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(UserError, match="torchrun --nproc-per-node"):
        choose(enable_distributed=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("devices", [("CSX", "GPU"), ("GPU", "CSX")])
def test_a_checkpoint_moves_between_csx_and_a_gpu(tmp_path, devices):
    settings = {"optimizer": {"optimizer_type": "AdamW", "eps": 1e-3}, "codegen": False}
    run_toy(tmp_path / "whole", **settings)
    for device in devices:
        run_toy(tmp_path / "moved", target_device=device, num_steps=3, **settings)
    moved, whole = saved(tmp_path / "moved", 6), saved(tmp_path / "whole", 6)
    torch.testing.assert_close(moved["model"], whole["model"], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(moved["optimizer"]["state"], whole["optimizer"]["state"], rtol=1e-3, atol=1e-4)
