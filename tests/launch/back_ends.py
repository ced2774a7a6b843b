"""The back ends that the contract test runs on, and a way to launch on one."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import yaml

from tests.launch.clusters.images import IMAGE
from tests.launch.clusters.sandbox import STORE
from tests.launch.clusters.slurm import SCHEDULER
from tests.missing import give_up

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class BackEnd:
    name: str
    site: dict
    isolates: bool
    probe: tuple = ()  # a command that succeeds where the back end works
    environment: dict = field(default_factory=dict)
    entry: tuple = ()  # a command that leads to where the daemon can be reached
    jobs: Callable[[], list] = list  # those that the daemon still holds

    def require(self):
        if self.probe and not (shutil.which(self.probe[0]) and subprocess.run(self.probe).returncode == 0):
            give_up(f"{self.name} cannot run on this machine")


BUBBLEWRAP = BackEnd(
    "bubblewrap",
    {"container": {"runtime": "bubblewrap"}},
    isolates=True,
    probe=("bwrap", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", "true"),
)
HOST = BackEnd("host", {"container": {"runtime": "host"}}, isolates=False)

LOCAL = ["bubblewrap", "host", "docker", "apptainer"]
WITH_IMAGE = ["docker", "apptainer", "slurm", "kubernetes"]
BACK_ENDS = [*LOCAL, "slurm", "kubernetes"]


def back_end_named(name, request):
    """Start only the daemons that it needs. Slurm runs its jobs in Apptainer."""
    if name in ("bubblewrap", "host"):
        return BUBBLEWRAP if name == "bubblewrap" else HOST
    if name == "apptainer":
        site = {"container": {"image": str(request.getfixturevalue(name))}}
        return BackEnd(name, site, True, environment={"PATH": f"{os.environ['PATH']}:{STORE}/programs/bin"})
    daemon = request.getfixturevalue(name)
    site = {"container": {"image": IMAGE}}
    back_end = BackEnd(name, site, True, environment=daemon.environment, jobs=daemon.jobs)
    if name == "slurm":
        inner = back_end_named("apptainer", request)
        environment = inner.environment | daemon.environment
        return replace(back_end, site=inner.site | {"scheduler": SCHEDULER}, environment=environment)
    if name == "kubernetes":
        return replace(back_end, site=site | {"scheduler": {"kind": name}}, entry=daemon.entry)
    return back_end


class Launcher:
    """Runs the real wrappers in a working directory of their own, from a nearly empty environment."""

    def __init__(self, back_end, folder):
        back_end.require()
        self.back_end = back_end
        self.site_file = folder / "site.yaml"
        self.cwd = folder / "work"
        self.home = folder / "home"
        self.cwd.mkdir()
        self.home.mkdir()
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "LANG": "C.UTF-8"}
        self.environment |= back_end.environment
        self.configure()

    def configure(self, **settings):
        site = dict(self.back_end.site)
        for key, value in settings.items():
            site[key] = site.get(key, {}) | value if isinstance(value, dict) else value
        self.site_file.write_text(yaml.safe_dump(site))

    def argv(self, *words, wrapper="csrun_cpu"):
        program = [*self.back_end.entry, sys.executable, ROOT / "bin" / wrapper]
        return [*program, f"--admin-defaults={self.site_file}", *words]

    def run(self, *words, wrapper="csrun_cpu", input="", **options):
        argv = self.argv(*words, wrapper=wrapper)
        return subprocess.run(
            argv, cwd=self.cwd, env=self.environment, input=input, capture_output=True, text=True, **options
        )

    def output(self, *words, **options):
        result = self.run(*words, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refusal(self, *words, **options):
        result = self.run(*words, **options)
        assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
        return result.stderr

    def failure(self, *words):
        """What a failing job printed. Kubernetes has one stream for output and errors."""
        result = self.run(*words)
        assert result.returncode != 0
        return result.stdout + result.stderr

    def processes(self):
        """The job's, wherever their parent is: all that work in its folder."""
        return [each for each in psutil.process_iter(["cwd", "cmdline"]) if each.info["cwd"] == str(self.cwd)]

    @contextlib.contextmanager
    def started(self, *words):
        """Yield the launcher, which leads a process group, once its command has printed a line."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            self.argv(*words), cwd=self.cwd, env=self.environment, process_group=0, **pipes
        ) as job:
            try:
                assert job.stdout.readline()
                yield job
            finally:
                job.kill()


def descendants(job):
    return psutil.Process(job.pid).children(recursive=True)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
