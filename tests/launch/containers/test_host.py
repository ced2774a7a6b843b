"""The launchers as pip installs them, called through a link, with no environment activated."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pydantic_core
import pytest
import typing_extensions
import yaml

from tests.launch.back_ends import BUBBLEWRAP, ROOT

BASE_PYTHON = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("csrun", "bin"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, *PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "."]
    subprocess.run(build, cwd=source, check=True)
    return next(source.glob("*.whl"))


@pytest.mark.parametrize("kind", ["venv", "user"])
def test_an_installed_launcher_runs_its_own_python(wheel, tmp_path, kind):
    BUBBLEWRAP.require()
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    prefix = tmp_path / ".local"
    python, options = BASE_PYTHON, ["--user"]
    if kind == "venv":
        subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", prefix], check=True)
        python, options = prefix / "bin/python", []
    install = [
        sys.executable,
        *PIP,
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        *options,
        wheel,
    ]
    subprocess.run(install, env=environment, check=True)
    packages = next(prefix.glob("lib/*/site-packages"))
    for package in (pydantic_core, yaml):
        shutil.copytree(Path(package.__file__).parent, packages / package.__name__)
    shutil.copy(typing_extensions.__file__, packages)
    work = tmp_path / "work"
    work.mkdir()
    (work / "link").symlink_to(prefix / "bin/csrun_wse")
    (work / "site.yaml").write_text("container: {runtime: bubblewrap}")

    script = (
        "for p in python python3 python-pt python-ws; do $p -c 'import csrun; print(*csrun.__path__)'; done"
    )
    argv = ["./link", "--admin-defaults", "site.yaml", "sh", "-c", script]
    printed = subprocess.check_output(argv, cwd=work, env=environment, text=True)
    assert printed.splitlines() == [str(packages / "csrun")] * 4
