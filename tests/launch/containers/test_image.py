"""What holds for every back end that runs an image."""

import os
import subprocess
import sys

import pytest

from csrun.launch.containers.image import User
from tests.end_to_end.model_folder import ModelFolder, accuracy_in, losses_in
from tests.launch.back_ends import ROOT, WITH_IMAGE, Launcher, back_end_named

# The tests run as root, so this launcher takes itself for someone whom the image does not know.
AS_A_STRANGER = """
import sys
from csrun.launch.containers.image import User
User.current = classmethod(lambda cls: cls("ada", 4321, "lab", 4322, (4323,)))
from csrun.launch.entry import main
sys.exit(main("csrun_cpu"))
"""


@pytest.fixture(params=WITH_IMAGE)
def launcher(request, tmp_path):
    return Launcher(back_end_named(request.param, request), tmp_path)


@pytest.fixture(scope="session")
def bytecode(tmp_path_factory):
    """The test image has none, and compiling torch's takes longer than training."""
    return tmp_path_factory.mktemp("bytecode")


def test_fc_mnist_trains_and_evaluates(launcher, tmp_path, bytecode):
    launcher.cwd = ModelFolder(tmp_path / "my model").path
    launcher.configure(mount_dirs=[str(bytecode)], container={"env": {"PYTHONPYCACHEPREFIX": str(bytecode)}})
    run = ("python-pt", "run.py", "--params=params.yaml")
    trained = launcher.output(*run, "--mode=train", wrapper="csrun_wse")
    assert "Train Device=CSX" in trained
    assert losses_in(trained)[-1] < losses_in(trained)[0]
    assert accuracy_in(launcher.output(*run, "--mode=eval", wrapper="csrun_wse")) > 0.9
    assert (launcher.cwd / "model_dir/checkpoint_60.mdl").stat().st_uid == os.getuid()


@pytest.mark.parametrize("launcher", ["docker"], indirect=True)
def test_the_image_holds_the_code_under_test(launcher):
    code = "import csrun.launch.job_context as module; print(open(module.__file__).read(), end='')"
    assert launcher.output("python", "-c", code) == (ROOT / "csrun/launch/job_context.py").read_text()


@pytest.mark.parametrize("launcher", ["docker", "kubernetes"], indirect=True)
def test_an_ordinary_user_has_a_name_and_owns_what_the_job_writes(launcher):
    os.chown(launcher.cwd, 4321, 4322)
    script = (
        "id -un; id -gn; id -G; touch result ~/x /tmp/x /var/tmp/x /dev/shm/x; grep CapEff /proc/self/status"
    )
    argv = [
        *launcher.back_end.entry,
        sys.executable,
        "-c",
        AS_A_STRANGER,
        f"--admin-defaults={launcher.site_file}",
    ]
    printed = subprocess.check_output(
        [*argv, "sh", "-ec", script], cwd=launcher.cwd, env=launcher.environment, text=True, input=""
    )
    assert printed.split() == ["ada", "lab", "4322", "4323", "CapEff:", "0" * 16]
    assert (launcher.cwd / "result").stat().st_uid == 4321


def test_a_mount_that_would_hide_the_image_is_refused(launcher):
    assert "/usr would hide the image's /usr/bin" in launcher.refusal("--mount-dirs=/usr", "true")


def test_a_home_folder_cannot_add_an_account():
    files = User("ada", 1, "lab", 2, ()).account_files("/home/a:b\nc")
    assert [line.count(":") for line in files["passwd"].splitlines()] == [6, 6]
