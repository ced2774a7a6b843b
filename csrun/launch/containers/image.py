"""A job's mounts, user account and environment inside an image. Shared by Docker, Apptainer and pods."""

import grp
import json
import os
import pwd
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from csrun.errors import UserError
from csrun.launch import job_init
from csrun.launch.containers.host import SYSTEM_PATH
from csrun.launch.job.mounts import FALLBACK_HOME, is_inside
from csrun.launch.job.spec import Job
from csrun.launch.job_context import VISIBLE_PATHS_VARIABLE

PYTHON = "python3"  # found on the image's own PATH
# The launcher's own scripts are mounted here, so the image's csrun may be another version.
_SCRIPTS = Path("/run/csrun")

_PREFIX = Path("/opt/csrun")
# The paths of the image that no mount may hide.
_IMAGE_PATHS = (_PREFIX, _SCRIPTS, *map(Path, ("/usr/bin", "/usr/lib", "/etc/passwd")))


@dataclass(frozen=True)
class Bind:
    """A bind mount of the host's `source` at `target` in the container."""

    source: Path
    target: Path
    read_only: bool

    def for_docker(self) -> dict[str, str | bool]:
        source, target = str(self.source), str(self.target)
        return {"Type": "bind", "Source": source, "Target": target, "ReadOnly": self.read_only}


@dataclass(frozen=True)
class User:
    """The account that a job runs as."""

    name: str
    uid: int
    group: str
    gid: int
    other_gids: tuple[int, ...]

    @classmethod
    def current(cls) -> Self:
        uid, gid = os.getuid(), os.getgid()
        try:
            name, group = pwd.getpwuid(uid).pw_name, grp.getgrgid(gid).gr_name
        except KeyError:
            name = group = f"user{uid}"
        return cls(name, uid, group, gid, tuple(sorted(set(os.getgroups()) - {gid})))

    def account_files(self, home: str) -> dict[str, str]:
        """Return the job's /etc/passwd and /etc/group. The image lacks this user, whose name torch needs."""
        home = home.translate({ord(":"): "_", ord("\n"): "_"})
        return {
            "passwd": f"{self.name}:x:{self.uid}:{self.gid}::{home}:/bin/bash\nroot:x:0:0::/root:/bin/sh\n",
            "group": f"{self.group}:x:{self.gid}:\nroot:x:0:\n"
            + "".join(f"group{gid}:x:{gid}:\n" for gid in self.other_gids),
        }

    @property
    def capabilities(self) -> list[str]:
        """The Linux capabilities to keep: for root, only its access to the files that it can see."""
        return ["DAC_OVERRIDE", "FOWNER"] if self.uid == 0 else []


def binds_of(job: Job) -> list[Bind]:
    """Return the job's bind mounts, parents first.

    Symbolic links cannot be added to an image, so a folder that was named through a link is also mounted at
    the link's path.
    """
    binds = {mount.path: Bind(mount.path, mount.path, mount.read_only) for mount in job.mounts}
    for mount in job.mounts:
        if hidden := next((path for path in _IMAGE_PATHS if path.is_relative_to(mount.path)), None):
            raise UserError(
                f"{mount.source}: {mount.path} would hide the image's {hidden}. Use a folder further down."
            )
        for link, real in reversed(mount.links):
            if not is_inside(link, job.mounts):
                binds |= {bind.target: bind for bind in _binds_under_link(link, real, binds)}
    for bind in binds.values():
        require_utf8(str(bind.target), "Rename the folder.")
    return [binds[target] for target in sorted(binds)]


def _binds_under_link(link: Path, real: Path, binds: dict[Path, Bind]) -> list[Bind]:
    """Return the binds that make `link` show the same files as `real`."""
    outer = next((binds[path] for path in real.parents if path in binds), None)
    inner = [
        Bind(bind.source, link / bind.target.relative_to(real), bind.read_only)
        for bind in binds.values()
        if bind.target.is_relative_to(real)
    ]
    return [Bind(real, link, outer.read_only), *inner] if outer else inner


def home_of(job: Job) -> Path:
    """Return the job's HOME: the user's own path, unless a folder there would hide part of the image."""
    home = Path(os.path.normpath(job.environment.get("HOME", "")))
    if not home.is_absolute() or any(path.is_relative_to(home) for path in _IMAGE_PATHS):
        return FALLBACK_HOME
    return home


def scratch_folders(job: Job, binds: Sequence[Bind]) -> list[Path]:
    """Return the folders that need temporary storage.

    The rest of the image is read-only, so that writing results outside a mount fails instead of losing them.
    """
    wanted = {Path("/tmp"), Path("/var/tmp"), home_of(job)}
    return sorted(path for path in wanted if not any(path.is_relative_to(bind.target) for bind in binds))


def environment_of(job: Job, binds: Sequence[Bind]) -> dict[str, str]:
    """Return the variables to add to the image's own."""
    environment = {**job.environment, "HOME": str(home_of(job)), "PYTHONNOUSERSITE": "1"}
    environment[VISIBLE_PATHS_VARIABLE] = json.dumps([str(bind.target) for bind in binds])
    if "PATH" in environment:
        environment["PATH"] = ":".join([str(_PREFIX / "bin"), environment["PATH"], *SYSTEM_PATH])
    for name, value in environment.items():
        require_utf8(value, f"Change the variable {name}.")
    return environment


def script_bind(script: str) -> Bind:
    """Return the bind that makes one of the launcher's scripts available in the container."""
    return Bind(Path(script).resolve(), _SCRIPTS / Path(script).name, True)


def with_job_init_inside(python_args: Sequence[str]) -> list[str]:
    """Replace the host's path of job_init.py with its path in the container."""
    args = list(python_args)
    if job_init.__file__ in args:
        args[args.index(job_init.__file__)] = str(script_bind(job_init.__file__).target)
    return args


def require_utf8(text: str, remedy: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{os.fsencode(text)!r} is not UTF-8, which a container needs. {remedy}") from None
