"""A fault in the user's own code is shown once, with its line, and ends the run."""

import inspect
import random
import traceback

import psutil
import pytest

from modelzoo.common.pytorch.run_utils import main
from tests.trainer import toy

CSX = {"target_device": "CSX", "codegen": False, "num_stages": 2}


class Drawing(toy.Model):
    def forward(self, batch):
        loss = super().forward(batch)
        return loss * random.random()  # blame


class Failing(toy.Model):
    def forward(self, batch):
        raise KeyError("a " + "fault")  # blame


class FailingLate(toy.Model):
    def forward(self, batch):
        if len(batch[0]) < 8:
            raise KeyError("a " + "fault")  # blame
        return super().forward(batch)


@pytest.fixture
def failure(tmp_path, monkeypatch, capfd):
    """What a run.py would show."""

    def failure(model, **changes):
        monkeypatch.setattr("sys.argv", ["run.py"])
        before = set(psutil.Process().children())
        with pytest.raises((SystemExit, KeyError, RuntimeError)) as raised:
            main(toy.make_params(tmp_path, **changes), model, toy.train_data)
        assert set(psutil.Process().children()) <= before
        if raised.type is SystemExit:
            assert raised.value.code == 1
            return "".join(capfd.readouterr())
        return "".join([*capfd.readouterr(), *traceback.format_exception(raised.value)])

    return failure


def blamed_line(model):
    lines, first = inspect.getsourcelines(model)
    return first + next(index for index, text in enumerate(lines) if "# blame" in text)


def test_validation_refuses_a_model_that_is_not_static_by_file_and_line(failure):
    shown = failure(Drawing, validate_only=True)
    assert f"{__file__}:{blamed_line(Drawing)}" in shown
    assert "Traceback" not in shown and "Validation passed" not in shown


@pytest.mark.parametrize("device", [{}, CSX], ids=["CPU", "CSX"])
@pytest.mark.parametrize("model", [Failing, FailingLate])
def test_an_exception_in_the_model(failure, model, device):
    shown = failure(model, train_input={"size": 20}, **device)
    assert shown.count("Traceback") == shown.count("KeyError: 'a fault'") == 1, shown
    assert f'"{__file__}", line {blamed_line(model)}' in shown


@pytest.mark.parametrize("device", [{}, CSX], ids=["CPU", "CSX"])
@pytest.mark.parametrize("sample", [0, 20])
def test_an_exception_in_the_dataset_of_two_workers(failure, sample, device):
    shown = failure(toy.Model, train_input={"fails_at": sample, "num_workers": 2}, **device)
    assert shown.count("Traceback") == shown.count("RuntimeError: bad sample") == 1, shown
    assert "in __getitem__" in shown
