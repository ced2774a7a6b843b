"""Each script in examples/ gives the gradients that it gives without its two lines of csrun."""

import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(source, after_step):
    with register_optimizer_step_post_hook(lambda optimizer, *_: after_step(optimizer)):
        exec(compile(source, "example.py", "exec"), {"__name__": "__main__"})


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["own_loop", "hugging_face_trainer", "lightning_module"])
def test_every_steps_gradients_have_parity(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", [name, "--steps=4", "--dropout=0", *["--eval_every=2"] * (name == "own_loop")]
    )
    lines = (EXAMPLES / f"{name}.py").read_text().splitlines(keepends=True)
    plain = [line for line in lines if line != "import csrun\n" and "csrun.compile(" not in line]
    assert len(lines) - len(plain) == 2
    expected = []

    def compare(optimizer):
        weights, gradients = zip(*expected.pop(0), strict=True)
        total = torch.nn.utils.get_total_norm(gradients)
        for weight, values, gradient in zip(weights_of(optimizer), weights, gradients, strict=True):
            assert (weight.grad - gradient).norm() <= max(1e-4 * gradient.norm(), 1e-6 * total)
            weight.data.copy_(values)  # or Muon and Adam would magnify the rounding

    run_script(
        "".join(plain),
        lambda optimizer: expected.append([(w.data.clone(), w.grad.clone()) for w in weights_of(optimizer)]),
    )
    assert len(expected) >= 4
    run_script("".join(lines), compare)
    said = [line for line in capsys.readouterr().err.splitlines() if "csrun: " in line]
    assert not expected and len(said) == 1 and "csrun: compiled" in said[0]
