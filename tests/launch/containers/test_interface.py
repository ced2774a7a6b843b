import pytest

from csrun.errors import UserError
from csrun.launch.containers.interface import choose_container
from csrun.launch.site.file import ContainerSettings


@pytest.fixture(autouse=True)
def _only_singularity_is_installed(tmp_path, monkeypatch):
    (tmp_path / "singularity").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_the_image_decides(tmp_path):
    assert choose_container(ContainerSettings(image="lab/csrun:1")).name == "docker"
    assert choose_container(ContainerSettings(image=str(tmp_path))).name == "singularity"


@pytest.mark.parametrize(
    ("runtime", "image", "message"),
    [
        ("auto", "/missing/csrun.sif", "not a file or folder that you can read"),
        ("apptainer", "/", "needs apptainer, which is not on your PATH"),
        ("singularity", "docker://debian", "never pulls"),
        ("docker", None, "set container.image"),
        ("podman", "/images/csrun.sif", "takes a name"),
        ("bubblewrap", "csrun", "takes no container.image"),
    ],
)
def test_mistakes(runtime, image, message):
    with pytest.raises(UserError, match=message):
        choose_container(ContainerSettings(runtime, image))
