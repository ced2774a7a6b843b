"""Namespaces for daemons that would otherwise change the machine. Whatever runs there ends with the tests."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.missing import give_up

ROOT = Path(__file__).parents[3]
STORE = ROOT / "build/clusters"  # filled by install.sh
PATH = f"{STORE}/programs/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Process 1 reaps orphans while it waits for its input to close, as that does however the tests end.
_FIRST_PROCESS = "mount -t tmpfs run /run && ip link set lo up && echo ready && cat"


def wait_for_install():
    with contextlib.suppress(FileNotFoundError), (STORE / "install.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # .ci/run installs while the first tests run


def require(name, *programs):
    wait_for_install()
    lacks = [program for program in ("ip", *programs) if not shutil.which(program, path=PATH)]
    lacks += [str(path) for path in (STORE / "base.tar", STORE / "wheels") if not path.exists()]
    if lacks or os.getuid():
        need = f"{lacks[0]}: run tests/launch/clusters/install.sh" if lacks else "root, to start its daemons"
        give_up(f"{name} needs {need}")


class Sandbox:
    def __init__(self, folder, pid):
        self.folder = folder
        self.pid = pid

    def _argv(self, words):
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--mount",
            "--pid",
            f"--wdns={self.folder}",
            *words,
        ]

    def run(self, *words, **options):
        return run(*self._argv(words), **options)

    def start(self, *words):
        with (self.folder / f"{words[0]}.log").open("w") as log:
            argv = self._argv(["setsid", "--fork", *words])
            subprocess.run(
                argv, env={"PATH": PATH}, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True
            )

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                if condition():
                    return
            time.sleep(0.1)
        pytest.fail("\n".join(f"{log.name}: {log.read_text()[-1500:]}" for log in self.folder.glob("*.log")))


@contextlib.contextmanager
def sandbox(name):
    argv = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", _FIRST_PROCESS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory(prefix=name) as folder,  # pytest's is too long for a socket
        psutil.Popen(argv, env={"PATH": PATH}, process_group=0, **pipes) as holder,
    ):
        assert holder.stdout.readline(), "this machine allows no namespaces"
        yield Sandbox(Path(folder), holder.children()[0].pid)


def run(*argv, env=None, **options):
    result = subprocess.run(
        argv, env={"PATH": PATH, **(env or {})}, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()
