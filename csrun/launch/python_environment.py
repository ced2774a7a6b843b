"""The launcher's own Python, which a job without an image uses too."""

import importlib.util
import site
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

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


def own_python() -> PythonEnvironment:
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
