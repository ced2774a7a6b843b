import itertools

import pytest
import torch

from csrun.errors import UserError
from csrun.trainer.target import Target
from tests.trainer import toy
from tests.trainer.toy import assert_identical, run_toy, saved

OVERFLOWING = {"initial_loss_scale": 2**19, "steps_per_increase": 3, "max_gradient_norm": 0.5}

pytestmark = pytest.mark.usefixtures("float16")


@pytest.fixture
def float16(monkeypatch):
    monkeypatch.setattr(Target, "autocast", torch.float16)  # which only a GPU would choose


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    ],
)
def test_training_equals_a_plain_script_with_a_scaler(tmp_path, device):
    run_toy(tmp_path, target_device="CPU" if device == "cpu" else "GPU", max_steps=12, optimizer=OVERFLOWING)

    torch.manual_seed(1)
    model = toy.Model(toy.PARAMS).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler, scales = torch.amp.GradScaler(device, 2.0**19, growth_interval=3), []
    for batch in itertools.islice(itertools.cycle(toy.train_data(toy.PARAMS)), 12):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model([part.to(device) for part in batch])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert {0.5, 2} <= {after / before for before, after in itertools.pairwise([2**19, *scales])}
    assert saved(tmp_path, 12)["grad_scaler"] == scaler.state_dict()
    torch.testing.assert_close(saved(tmp_path, 12)["model"], model.cpu().state_dict())


def test_a_resume_is_exact_and_may_leave_out_the_scaler(tmp_path):
    run_toy(tmp_path, max_steps=10, checkpoint_steps=5, optimizer=OVERFLOWING)
    start = {"checkpoint_path": tmp_path / "checkpoint_5.mdl", "optimizer": OVERFLOWING}
    run_toy(tmp_path / "resumed", max_steps=10, **start)
    assert_identical(saved(tmp_path / "resumed", 10), saved(tmp_path, 10))
    assert saved(tmp_path / "resumed", 10)["grad_scaler"] == saved(tmp_path, 10)["grad_scaler"]
    run_toy(tmp_path / "fresh", max_steps=1, load_checkpoint_states="model", **start)
    assert saved(tmp_path / "fresh", 1)["grad_scaler"]["scale"] >= 2**18


@pytest.mark.parametrize(
    ("settings", "scale", "skips"),
    [
        ({}, 2**15, 0),
        ({"steps_per_increase": 10**90, "max_loss_scale": 1e90}, 2**15, 0),
        ({"loss_scaling_factor": 128, "steps_per_increase": 1}, 128, 0),
        ({"loss_scaling_factor": 2**30}, 2**30, 6),
        ({"initial_loss_scale": 2, "steps_per_increase": 1, "max_loss_scale": 16}, 16, 0),
        ({"initial_loss_scale": 2**32, "min_loss_scale": 2**30}, 2**30, 4),
    ],
)
def test_the_scale_keeps_its_bounds_and_says_when_it_is_stuck(tmp_path, capsys, settings, scale, skips):
    run_toy(tmp_path, optimizer=settings)
    assert saved(tmp_path, 6)["grad_scaler"]["scale"] == scale
    output = capsys.readouterr().out
    assert output.count("An update was skipped") == skips and "no effect" not in output


@pytest.mark.parametrize(
    "settings",
    [{"steps_per_increase": 0}, {"loss_scaling_factor": 1e90}, {"min_loss_scale": 4, "max_loss_scale": 2}],
)
def test_a_bad_setting_is_named(tmp_path, settings):
    with pytest.raises(UserError, match=f"optimizer.{next(iter(settings))}"):
        run_toy(tmp_path, optimizer=settings)
