import pytest

from csrun.errors import UserError
from tests.trainer.toy import run_toy


@pytest.fixture(autouse=True)
def _second_of_two(monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": ""}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_device": "CSX"}, "do not run under torchrun"),
        ({"compile_only": True}, "do not run under torchrun"),
        ({"main_process_id": 2}, "ranks go from 0 to 1"),
        ({"dist_backend": "NCCL"}, "dist_backend is nccl, but on this CPU use gloo"),
        ({"dist_addr": "localhost"}, "should be HOST:PORT"),
        ({"init_method": "pigeon://"}, "could not join the others through pigeon://"),
    ],
)
def test_what_cannot_run_is_refused_before_any_wait(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run_toy(tmp_path, **settings)


def test_a_rank_outside_the_world_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(UserError, match="RANK below WORLD_SIZE"):
        run_toy(tmp_path)


def test_evaluation_is_left_to_the_main_process(tmp_path):
    run_toy(tmp_path, mode="eval")
    assert not list(tmp_path.iterdir())
