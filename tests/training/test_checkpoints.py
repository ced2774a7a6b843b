import pytest
import torch

from csrun.errors import UserError
from tests.training.toy import assert_identical, run_toy, saved, saved_steps, scalars

FALLING = {"scheduler": "Linear", "initial_learning_rate": 0.1, "end_learning_rate": 0.0, "steps": 10}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("trained")
    run_toy(model_dir, checkpoint_steps=3)
    return model_dir


def test_a_checkpoint_saved_again_by_torch_resumes_exactly(trained, tmp_path):
    torch.save(saved(trained, 3), tmp_path / "copy.pt")
    run_toy(tmp_path, checkpoint_path=tmp_path / "copy.pt")
    assert_identical(saved(tmp_path, 6), saved(trained, 6))


def test_pretrained_weights_that_fit_start_at_step_zero(trained, tmp_path, capsys):
    source = {"checkpoint_path": trained / "checkpoint_6.mdl", "is_pretrained_checkpoint": True}
    run_toy(tmp_path, model={"classes": 5}, save_initial_checkpoint=True, **source)
    start = saved(tmp_path, 0)
    assert torch.equal(start["model"]["hidden.weight"], saved(trained, 6)["model"]["hidden.weight"])
    assert not start["optimizer"]["state"]
    assert "head.weight ([3, 8] in the checkpoint, [5, 8] in the model)" in capsys.readouterr().out


def test_a_schedule_that_is_not_loaded_starts_anew_and_resumes_from_there(trained, tmp_path):
    source = {"checkpoint_path": trained / "checkpoint_6.mdl", "load_checkpoint_states": "model, global_step"}
    run_toy(tmp_path, optimizer={"learning_rate": FALLING}, max_steps=8, **source)
    run_toy(tmp_path, optimizer={"learning_rate": FALLING}, max_steps=9)
    assert scalars(tmp_path / "train")["lr/0"] == pytest.approx({7: 0.1, 8: 0.09, 9: 0.08})


def test_a_second_run_overwrites_no_checkpoint(tmp_path):
    run_toy(tmp_path)
    first = saved(tmp_path, 6)
    run_toy(tmp_path, autoload_last_checkpoint=False, seed=2, max_checkpoints=1)
    assert saved_steps(tmp_path) == [6, 6]
    assert_identical(saved(tmp_path, 6), first)


@pytest.mark.parametrize("mode", ["eval", "eval_all"])
def test_evaluation_needs_a_checkpoint_and_creates_nothing_without_one(tmp_path, mode):
    with pytest.raises(UserError, match=r"no checkpoint to evaluate in .*mistyped"):
        run_toy(tmp_path / "mistyped", mode=mode)
    assert not list(tmp_path.iterdir())


def test_a_folder_given_as_the_checkpoint_suggests_its_newest(trained, tmp_path):
    with pytest.raises(UserError, match=r"Did you mean .*checkpoint_6\.mdl"):
        run_toy(tmp_path, checkpoint_path=trained)
