"""What the user sees of a print in `forward`, a failed batch, and a loss that is not finite."""

import json
import logging
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from csrun.errors import UserError
from tests.trainer.test_exact_results import CSX, everywhere, train, two_layers

DATA = [torch.full((4, 4), float(n)) for n in range(1, 9)]


def shown_by(show, folder, capsys, **settings):
    def forward(m, x):
        show(x.mean() + m.net(x).sum() * 0)
        return m.net(x).square().mean() / 99

    train(two_layers(forward), DATA, folder, 3, **settings, **CSX)
    lines = [line.partition("seen ")[2] for line in capsys.readouterr().out.splitlines() if "seen " in line]
    return lines, json.loads((folder / "performance.json").read_text())["execution_strategy"]


@pytest.mark.parametrize(
    ("show", "form"),
    [
        (lambda x: print("seen", x.detach()), "tensor({}.)"),
        (lambda x: print("seen", x.item(), [x.item()], sep=" "), "{0}.0 [{0}.0]"),
        (lambda x: print(f"seen {x.item():.2f} {x:5.1f}", flush=True), "{0}.00   {0}.0"),
    ],
)
def test_a_print_shows_every_batchs_values_and_is_compiled(tmp_path, capsys, show, form):
    assert shown_by(show, tmp_path, capsys) == ([form.format(n) for n in (1, 2, 3)], "pipeline")


@pytest.mark.parametrize(
    "show",
    [
        lambda x: logging.warning("seen %.1f", x.item()),
        lambda x: logging.warning(f"seen {x.item()}"),
        lambda x: print("seen %.1f" % x.item()),  # noqa: UP031
        lambda x: print("seen", round(float(x.detach()), 1)),
    ],
)
def test_other_ways_to_show_a_value_run_in_plain_pytorch(tmp_path, capsys, show):
    assert shown_by(show, tmp_path, capsys) == (["1.0", "2.0", "3.0"], "eager")


@everywhere
@pytest.mark.parametrize("fails_late", [False, True])
def test_a_failure_gives_its_step_and_value_after_the_earlier_steps(tmp_path, device, fails_late):
    def forward(m, batch):
        return F.cross_entropy(m.net(m.table(batch[0])), batch[1])

    data = [[torch.arange(4), torch.arange(4) % 3] for _ in range(9)]
    data[5][fails_late][2] = 57
    with pytest.raises((UserError, IndexError)) as raised:
        train(two_layers(forward, table=nn.Embedding(10, 4)), data, tmp_path, 9, **device)
    message = "\n".join([str(raised.value), *getattr(raised.value, "__notes__", [])])
    assert "in step 6" in message and "from 0 to 57" in message
    assert "Step=5," in (tmp_path / "train/run.log").read_text()


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


@everywhere
@pytest.mark.parametrize(
    ("forward", "finding"),
    [
        (lambda m, x: m.log(m.net(x).abs() * (4.5 - x[:, :3])).mean(), r"NaN comes from `log` \(Logarithm\)"),
        (
            lambda m, x: (m.net(x) / (5 - x[:, :3])).abs().mean(),
            r"inf comes from the forward of Custom, after `net`",
        ),
    ],
)
def test_a_loss_that_is_not_finite_names_its_layer(tmp_path, device, forward, finding):
    with pytest.raises(UserError, match=rf"loss at step 5 is .*{finding}"):
        train(two_layers(forward, log=Logarithm()), DATA, tmp_path, 8, **device)


@everywhere
def test_a_gradient_that_is_not_finite_is_named(tmp_path, device):
    def forward(m, x):
        return (m.net(x) * (3 - x[:, :3])).square().sum().sqrt()

    with pytest.raises(UserError, match=r"`net\.\d\.\w+`.* not finite"):
        train(two_layers(forward), DATA, tmp_path, 8, **device)


SCRIPT = """
from tests.trainer import toy
from modelzoo.common.pytorch.run_utils import main

class Wrong(toy.Model):
    def forward(self, batch):
        return self.head(batch[0]).sum()

main(toy.make_params({folder!r}, **{settings}), Wrong, toy.train_data)
"""


@pytest.mark.parametrize("settings", [CSX, {"validate_only": True}])
def test_a_shape_error_shows_only_the_users_frames(tmp_path, settings):
    (script := tmp_path / "run.py").write_text(SCRIPT.format(folder=str(tmp_path), settings=settings))
    ended = subprocess.run(
        [sys.executable, "-c", f"import runpy; runpy.run_path({str(script)!r})"],
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 1 and "return self.head(batch[0]).sum()" in ended.stderr
    assert "/csrun/" not in ended.stderr and "module.py" not in ended.stderr
