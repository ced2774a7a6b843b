"""The launcher's own Python, which a job without an image uses too."""

import importlib.util
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job.spec import Invocation, Job

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")


@dataclass(frozen=True)
class PythonEnvironment:
    executable: Path
    paths: tuple[Path, ...]  # what must be visible for it to run
    variables: dict[str, str]  # what makes `python` mean it

    def environment_for(self, job_variables: Mapping[str, str]) -> dict[str, str]:
        """Return the job's variables with these added. A PATH of the job's comes before the system's."""
        search = [*self.variables["PATH"].split(":"), *job_variables.get("PATH", "").split(":"), *SYSTEM_PATH]
        return {**job_variables, **self.variables, "PATH": ":".join(dict.fromkeys(filter(None, search)))}


def installed_for_user() -> bool:
    """Whether csrun came from `pip install --user`."""
    return bool(site.ENABLE_USER_SITE) and any(Path(site.getusersitepackages()).glob("csrun-*.dist-info"))


def host_python() -> PythonEnvironment:
    executable = Path(sys.executable)
    programs = [Path(__file__).with_name("interpreters"), executable.parent]
    paths = [executable, *map(Path, (sys.prefix, sys.base_prefix, sys.base_exec_prefix))]
    # An editable install leaves the packages in a checkout, whose other files stay hidden.
    for package in ("csrun", "modelzoo"):
        if spec := importlib.util.find_spec(package):
            paths += map(Path, spec.submodule_search_locations or ())
    aliases = [Path(__file__).parents[2] / name for name in ("cerebras", "cerebras_pytorch.py")]
    paths += filter(Path.exists, aliases)

    variables = {"CSRUN_PYTHON": str(executable)}
    if installed_for_user():
        user_programs = Path(site.getuserbase(), "bin")
        programs.insert(1, user_programs)
        paths += [Path(site.getusersitepackages()), user_programs]
        variables["PYTHONUSERBASE"] = site.getuserbase()
    else:
        variables["PYTHONNOUSERSITE"] = "1"
    variables["PATH"] = ":".join(map(str, programs))
    return PythonEnvironment(executable, tuple(paths), variables)


@dataclass(frozen=True)
class Host:
    python: PythonEnvironment
    fallback_reason: str | None = None  # None when the site file chose this runtime
    name = "host"

    def notices(self, job: Job) -> list[str]:
        reason = self.fallback_reason or "container.runtime is host"
        if not job.network:
            raise UserError(f"container.network is false, which needs a container, but {reason}.")
        if any(mount.read_only for mount in job.mounts):
            return [f"Nothing is isolated and read-only mounts can be written, because {reason}."]
        return [f"Nothing is isolated, because {reason}."] if self.fallback_reason else []

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        return Invocation(
            (str(self.python.executable), *python_args), self.python.environment_for(job.environment)
        )
