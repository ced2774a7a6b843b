"""How a job is laid out in an image, whichever runtime starts it."""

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
HELPERS = Path("/run/csrun")  # the launcher's scripts, which so need not match the image's csrun

_PREFIX = Path("/opt/csrun")
_NEEDED = (_PREFIX, HELPERS, *map(Path, ("/usr/bin", "/usr/lib", "/etc/passwd")))


@dataclass(frozen=True)
class Bind:
    source: Path
    target: Path
    read_only: bool


@dataclass(frozen=True)
class User:
    name: str
    uid: int
    group: str
    gid: int
    other_gids: tuple[int, ...]

    @classmethod
    def calling(cls) -> Self:
        uid, gid = os.getuid(), os.getgid()
        try:
            name, group = pwd.getpwuid(uid).pw_name, grp.getgrgid(gid).gr_name
        except KeyError:
            name = group = f"user{uid}"
        return cls(name, uid, group, gid, tuple(sorted(set(os.getgroups()) - {gid})))

    def account_files(self, home: str) -> dict[str, str]:
        """The image does not know the user, and torch asks for a name."""
        home = home.translate({ord(":"): "_", ord("\n"): "_"})
        return {
            "passwd": f"{self.name}:x:{self.uid}:{self.gid}::{home}:/bin/bash\nroot:x:0:0::/root:/bin/sh\n",
            "group": f"{self.group}:x:{self.gid}:\nroot:x:0:\n"
            + "".join(f"group{gid}:x:{gid}:\n" for gid in self.other_gids),
        }

    @property
    def capabilities(self) -> list[str]:
        """Root keeps its rights over the files that it can see, and no others."""
        return ["DAC_OVERRIDE", "FOWNER"] if self.uid == 0 else []


def binds_of(job: Job) -> list[Bind]:
    """The mounts, parents first. An image cannot be given links, so a linked name is mounted as well."""
    binds = {mount.path: Bind(mount.path, mount.path, mount.read_only) for mount in job.mounts}
    for mount in job.mounts:
        if hidden := next((path for path in _NEEDED if path.is_relative_to(mount.path)), None):
            raise UserError(
                f"{mount.source}: {mount.path} would hide the image's {hidden}. Use a folder further down."
            )
        for link, real in reversed(mount.links):
            if not is_inside(link, job.mounts):
                binds |= {bind.target: bind for bind in _seen_through(link, real, binds)}
    for bind in binds.values():
        require_text(str(bind.target), "Rename the folder.")
    return [binds[target] for target in sorted(binds)]


def _seen_through(link: Path, real: Path, binds: dict[Path, Bind]) -> list[Bind]:
    outer = next((binds[path] for path in real.parents if path in binds), None)
    inner = [
        Bind(bind.source, link / bind.target.relative_to(real), bind.read_only)
        for bind in binds.values()
        if bind.target.is_relative_to(real)
    ]
    return [Bind(real, link, outer.read_only), *inner] if outer else inner


def home_of(job: Job) -> Path:
    home = Path(os.path.normpath(job.environment.get("HOME", "")))
    return (
        home
        if home.is_absolute() and not any(path.is_relative_to(home) for path in _NEEDED)
        else FALLBACK_HOME
    )


def scratch_folders(job: Job, binds: Sequence[Bind]) -> list[Path]:
    """The rest of the image is read-only, so that results do not go to a folder that vanishes."""
    wanted = {Path("/tmp"), Path("/var/tmp"), home_of(job)}
    return sorted(path for path in wanted if not any(path.is_relative_to(bind.target) for bind in binds))


def environment_of(job: Job, binds: Sequence[Bind]) -> dict[str, str]:
    """What is added to the image's own variables."""
    environment = {**job.environment, "HOME": str(home_of(job)), "PYTHONNOUSERSITE": "1"}
    environment[VISIBLE_PATHS_VARIABLE] = json.dumps([str(bind.target) for bind in binds])
    if "PATH" in environment:
        environment["PATH"] = ":".join([str(_PREFIX / "bin"), environment["PATH"], *SYSTEM_PATH])
    for name, value in environment.items():
        require_text(value, f"Change the variable {name}.")
    return environment


def helper(script: str) -> Bind:
    return Bind(Path(script).resolve(), HELPERS / Path(script).name, True)


def with_job_init_inside(python_args: Sequence[str]) -> list[str]:
    args = list(python_args)
    if job_init.__file__ in args:
        args[args.index(job_init.__file__)] = str(helper(job_init.__file__).target)
    return args


def require_text(text: str, remedy: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{os.fsencode(text)!r} is not UTF-8, which a container needs. {remedy}") from None
