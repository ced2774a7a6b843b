import errno
import fcntl
import os
import signal

import pytest

from csrun.errors import UserError
from csrun.results.model_dir import ModelDir
from csrun.trainer import model_dir_lock
from tests.trainer.toy import run_toy, saved_steps, scalars


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(model_dir_lock, "PATIENCE_SECONDS", 0)


@pytest.mark.parametrize("mode", ["train", "train_and_eval"])
def test_a_second_trainer_is_refused_by_the_first_ones_name_and_writes_nothing(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("CSRUN_JOB_ID", "wsjob-first")
    (tmp_path / "link").symlink_to("results")
    with model_dir_lock.locked(model_dir := ModelDir(tmp_path / "results")):
        monkeypatch.setenv("CSRUN_JOB_ID", "wsjob-second")
        with pytest.raises(UserError, match=r"link is in use: job wsjob-first \(on "):
            run_toy(tmp_path / "link", mode=mode)
    assert list(model_dir.root.iterdir()) == [model_dir.lock]


def test_evaluating_and_validating_go_on_beside_a_trainer(tmp_path):
    run_toy(tmp_path)
    with model_dir_lock.locked(ModelDir(tmp_path)):
        run_toy(tmp_path, mode="eval")
        run_toy(tmp_path, validate_only=True)
    assert list(scalars(tmp_path / "eval")["loss"]) == [6]


def test_a_killed_job_leaves_no_lock_even_if_its_child_lives_on(tmp_path):
    (until_the_end, end), (until_ready, ready) = os.pipe(), os.pipe()
    if not (job := os.fork()):
        with model_dir_lock.locked(ModelDir(tmp_path)):
            if not os.fork():
                os.write(ready, b".")
                os.read(until_the_end, 1)
            os.kill(os.getpid(), signal.SIGKILL)
    try:
        os.waitpid(job, 0)
        os.read(until_ready, 1)
        run_toy(tmp_path)
    finally:
        os.write(end, b".")
    assert saved_steps(tmp_path) == [6]


def test_a_file_system_without_locks_trains_and_says_so(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    run_toy(tmp_path, target_device="CSX", codegen=False, num_stages=1)
    assert saved_steps(tmp_path) == [6]
    assert "has no locks" in capsys.readouterr().out
