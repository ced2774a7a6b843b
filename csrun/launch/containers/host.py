"""The host's own Python, which jobs without an image use, and the runtime that uses no container at all."""

import importlib.util
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.entry import installed_for_user
from csrun.launch.job.spec import Invocation, Job

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")


@dataclass(frozen=True)
class PythonEnvironment:
    """A Python installation, and what a job needs in order to use it."""

    executable: Path
    paths: tuple[Path, ...]  # the files and folders that must be mounted
    variables: dict[str, str]  # the variables that make `python` run this installation

    def environment_for(self, job_variables: Mapping[str, str]) -> dict[str, str]:
        """Add this Python's variables to the job's. On PATH it comes first, and the system last."""
        search = [*self.variables["PATH"].split(":"), *job_variables.get("PATH", "").split(":"), *SYSTEM_PATH]
        return {**job_variables, **self.variables, "PATH": ":".join(dict.fromkeys(filter(None, search)))}


def host_python() -> PythonEnvironment:
    """Describe the Python that is running this launcher."""
    executable = Path(sys.executable)
    programs = [Path(__file__).parents[1] / "interpreters", executable.parent]
    paths = [executable, *map(Path, (sys.prefix, sys.base_prefix, sys.base_exec_prefix))]
    # With an editable install the packages are in a checkout. Mount only them, and not the whole checkout.
    for package in ("csrun", "modelzoo"):
        if spec := importlib.util.find_spec(package):
            paths += map(Path, spec.submodule_search_locations or ())
    aliases = [Path(__file__).parents[3] / name for name in ("cerebras", "cerebras_pytorch.py")]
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
    """Runs a job without isolation. It gets a clean environment, but can see all of the user's files."""

    python: PythonEnvironment
    fallback_reason: str | None = None  # why bubblewrap could not be used; None if the site chose `host`
    name = "host"

    def notices(self, job: Job) -> list[str]:
        """Return warnings about the isolation that the job lacks. Raise UserError if it must have some."""
        reason = self.fallback_reason or "container.runtime is host"
        if not job.network:
            raise UserError(f"container.network is false, which needs a container, but {reason}.")
        if any(mount.read_only for mount in job.mounts):
            return [f"Nothing is isolated and read-only mounts can be written, because {reason}."]
        return [f"Nothing is isolated, because {reason}."] if self.fallback_reason else []

    def request(self, job: Job, python_args: Sequence[str]) -> Invocation:
        argv = (str(self.python.executable), *python_args)
        return Invocation(argv, self.python.environment_for(job.environment))
