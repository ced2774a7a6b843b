"""There is no GPU to test on, so these check what is asked of each runtime, and the refusals."""

import subprocess
from pathlib import Path

import pytest

from csrun.errors import UserError
from csrun.launch.job.gpus import local_gpus, slurm_gpus
from tests.launch.back_ends import Launcher, back_end_named
from tests.launch.sites import Site


@pytest.fixture
def devices(tmp_path, monkeypatch):
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_a_local_job_gets_the_first_that_its_caller_may_use(devices, monkeypatch):
    assert local_gpus(2, devices) == {"CUDA_VISIBLE_DEVICES": "0,1"}
    with pytest.raises(UserError, match="has 3"):
        local_gpus(4, devices)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    assert local_gpus(1, devices) == {"CUDA_VISIBLE_DEVICES": "2"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES names 0"):
        local_gpus(1, devices)


def test_a_daemons_container_gets_the_nodes_numbers_and_not_the_jobs(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("SLURM_STEP_GPUS", "3")
    assert [slurm_gpus(1, daemon)["CUDA_VISIBLE_DEVICES"] for daemon in (False, True)] == ["0", "3"]


@pytest.mark.skipif(Path("/dev/nvidia0").exists(), reason="this machine has a GPU")
def test_a_host_with_none_refuses(tmp_path):
    site = Site(tmp_path, scheduler={"gpus": 1})
    assert "has no NVIDIA GPU" in site.refusal("csrun_cpu", "true")
    assert "has no NVIDIA GPU" in site.refusal("csrun_wse", "--detach", "true")
    assert site.output("csrun_wse", "--gpus=0", "echo", "ran") == "ran\n"


@pytest.mark.skipif(Path("/dev/nvidia0").exists(), reason="this machine has a GPU")
@pytest.mark.parametrize(
    ("name", "option", "answer"),
    [
        ("bubblewrap", "--dev-bind-try /dev/nvidia0 /dev/nvidia0", "ran"),
        ("apptainer", "--nv", "ran"),
        ("docker", '"Driver": "nvidia"', "docker cannot give the job GPUs"),
    ],
)
def test_the_runtime_understands_the_request(request, tmp_path, name, option, answer):
    launcher = Launcher(back_end_named(name, request), tmp_path)
    assert option not in launcher.output("--dry-run", "true")
    script = launcher.output("--dry-run", "--gpus=1", "echo", "ran").partition("REQUEST\n")[2]
    result = subprocess.run(["sh", "-c", script], input="", capture_output=True, text=True)
    assert option in script and (result.stdout + result.stderr).startswith(answer), result
