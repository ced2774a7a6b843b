"""A container with no image: the system's folders, this Python and the job's mounts."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from csrun.launch.containers.host import PythonEnvironment
from csrun.launch.job.gpus import DEVICE_FILES
from csrun.launch.job.mounts import FALLBACK_HOME, Mount, combine, is_inside
from csrun.launch.job.spec import Invocation, Job
from csrun.launch.job_context import VISIBLE_PATHS_VARIABLE

_SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/sys"),
    "/etc/resolv.conf",  # often a link into /run
    *("/var/lib/sss/mc", "/var/lib/sss/pipes", "/var/run/nscd"),  # users that are not in /etc/passwd
)
_ISOLATION = ("--unshare-pid", "--unshare-ipc", "--die-with-parent")
# Root keeps its rights over the files that it can see, and loses the right to remount them.
_ROOT_RIGHTS = ("--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER")


class BubblewrapUnavailable(Exception):
    """The text completes the sentence "... because"."""


@dataclass(frozen=True)
class Bubblewrap:
    program: tuple[str, ...]  # bwrap, with the options that every job gets
    can_size_shm: bool  # not before version 0.7, nor when installed setuid
    python: PythonEnvironment
    system: tuple[Mount, ...]
    home: Mount | None
    name = "bubblewrap"

    @classmethod
    def on_this_host(cls, python: PythonEnvironment) -> Self:
        path = shutil.which("bwrap")
        if not path:
            raise BubblewrapUnavailable("bubblewrap (bwrap) is not installed")
        program = (path, *_ISOLATION, *(_ROOT_RIGHTS if os.getuid() == 0 else ()))
        can_size_shm = not _failure_of(*program, "--size", "4096")
        if not can_size_shm and (failure := _failure_of(*program)):
            raise BubblewrapUnavailable(f"bubblewrap cannot run here ({failure})")

        paths = [path for path in (*map(Path, _SYSTEM_PATHS), *python.paths) if os.access(path, os.F_OK)]
        system = combine([], [Mount.of(path, True, "system") for path in sorted(paths, key=Path.resolve)])
        home = os.environ.get("HOME", "")
        has_home = home.startswith("/") and os.access(home, os.X_OK) and os.path.realpath(home) != "/"
        return cls(
            program, can_size_shm, python, system, Mount.of(Path(home), False, "HOME") if has_home else None
        )

    def notices(self, job: Job) -> list[str]:
        return []

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        mounts = combine(job.mounts, self.system)
        environment = self.python.environment_for(job.environment)
        environment[VISIBLE_PATHS_VARIABLE] = json.dumps([str(mount.path) for mount in mounts])
        home = self.home
        if home is None or (is_inside(home.path, self.system) and not is_inside(home.path, job.mounts)):
            home = Mount(FALLBACK_HOME, False, "HOME")
            environment["HOME"] = str(home.path)

        argv = [*self.program, *(() if job.network else ("--unshare-net",))]
        argv += self._file_system(mounts, home, job.shm_bytes)
        for path in DEVICE_FILES if job.allocation.gpus else ():  # the driver's libraries are in /usr
            argv += ["--dev-bind-try", path, path]
        argv += ["--chdir", str(job.working_dir), "--", str(self.python.executable), *python_args]
        return Invocation(tuple(argv), environment)

    def _file_system(self, mounts: tuple[Mount, ...], home: Mount, shm_bytes: int) -> list[str]:
        shm_size = ("--size", str(shm_bytes)) if self.can_size_shm else ()
        steps: dict[Path, tuple[str, ...]] = {  # the options that come before each path
            Path("/proc"): ("--proc",),
            Path("/dev"): ("--dev",),
            Path("/dev/shm"): (*shm_size, "--tmpfs"),
        }
        for scratch in (Path("/tmp"), Path("/var/tmp"), home.path):
            if not is_inside(scratch, mounts):
                steps[scratch] = ("--tmpfs",)
        for mount in (*mounts, home):
            steps |= {link: ("--symlink", str(to)) for link, to in mount.links if not is_inside(link, mounts)}
        for mount in mounts:
            steps[mount.path] = ("--ro-bind" if mount.read_only else "--bind", str(mount.path))

        options = [word for path in sorted(steps) for word in (*steps[path], str(path))]
        # Results written to a folder that is not mounted must fail now, not vanish when the job ends.
        return options if Path("/") in steps else [*options, "--remount-ro", "/"]


def _failure_of(*program: str) -> str:
    """Start an empty container, and return why that failed, or ""."""
    binary, *options = program
    file_system = ("--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    argv = [binary, *file_system, *options, "--tmpfs", "/dev/shm"]
    try:
        trial = subprocess.run(
            [*argv, "/bin/true"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env={}
        )
    except OSError as error:
        return str(error)
    return (" ".join(trial.stderr.split()) or f"exit status {trial.returncode}") if trial.returncode else ""
