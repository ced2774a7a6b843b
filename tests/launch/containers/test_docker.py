import subprocess

import pytest

from tests.launch.back_ends import HOST, Launcher, back_end_named, eventually


@pytest.fixture
def launcher(request, tmp_path):
    return Launcher(back_end_named("docker", request), tmp_path)


def test_a_daemon_that_is_down(tmp_path):
    launcher = Launcher(HOST, tmp_path)
    launcher.configure(container={"runtime": "docker", "image": "csrun"})
    launcher.environment["DOCKER_HOST"] = f"unix://{tmp_path}/none"
    assert f"at unix://{tmp_path}/none does not answer. Start it" in launcher.refusal("true")


def test_podman_refuses_a_name_that_it_would_split(tmp_path):
    launcher = Launcher(HOST, tmp_path)
    launcher.configure(container={"runtime": "podman", "image": "csrun"})
    launcher.environment["DOCKER_HOST"] = f"unix://{tmp_path}/none"
    (launcher.cwd / "a,b").mkdir()
    assert f"cannot mount '{launcher.cwd}/a,b'" in launcher.refusal("--mount-dirs=a,b", "true")


def test_a_missing_image_is_not_pulled(launcher):
    launcher.configure(container={"image": "localhost/missing:1"})
    assert "never pulls one. Run `docker pull localhost/missing:1`" in launcher.refusal("true")


def test_an_image_without_python(launcher, docker, tmp_path):
    subprocess.run(
        ["tar", "--create", "--file", tmp_path / "empty.tar", "--files-from=/dev/null"], check=True
    )
    docker.ask("import", tmp_path / "empty.tar", "localhost/empty:1")
    launcher.configure(container={"image": "localhost/empty:1"})
    assert "has no python3" in launcher.refusal("true")
    assert docker.jobs() == []


def test_a_container_killed_by_hand(launcher, docker):
    with launcher.started("sh", "-c", "echo ready; sleep 600") as job:
        docker.ask("kill", *docker.jobs())
        assert job.wait() == 137
    assert eventually(lambda: docker.jobs() == [])


def test_a_dry_run_shows_the_real_request(launcher):
    request = launcher.output("--dry-run", "echo", "a  b").partition("REQUEST\n")[2]
    assert "--shm_size=2147483648" in request
    assert subprocess.check_output(["sh", "-c", request], text=True, input="") == "a  b\n"
