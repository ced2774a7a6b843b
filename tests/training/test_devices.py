import pytest
import torch

from csrun.errors import UserError
from csrun.training.config import check_params
from csrun.training.devices import Target
from tests.training.toy import make_params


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
