"""The admin-defaults file: where it is, and what it may say."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from csrun.errors import UserError
from csrun.user_input.validation import Section, validate
from csrun.user_input.yaml_file import read_yaml

SITE_FILE_VARIABLE = "CEREBRAS_WAFER_SCALE_CLUSTER_DEFAULTS"
SYSTEM_SITE_FILE = Path("/etc/csrun/admin-defaults.yaml")


def _bytes_in(size: Any) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", str(size).lower())
    count = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if not 1 << 20 <= count < 1 << 50:
        raise ValueError("give a size of 1m or more, such as 512m or 2g")
    return count


_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
_Seconds = Annotated[int, Field(gt=0, lt=1 << 31)]
_Paths = str | list[str] | None  # a string is comma-separated; a list's entries are taken whole


class ContainerSettings(Section):
    runtime: Annotated[Literal["auto", "bubblewrap", "host", "docker", "apptainer"], _Lower] = "auto"
    image: str | None = None
    shm_size: Annotated[int, BeforeValidator(_bytes_in)] = 2 << 30
    network: bool = True
    env: dict[str, str] = Field(default_factory=dict)

    @field_validator("env", mode="before")
    @classmethod
    def _as_variables(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return {} if env is None else env
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
                raise ValueError(f"{name!r} is not a name for an environment variable")
            if type(value) not in (str, int) or "\0" in str(
                value
            ):  # YAML would turn `on` into True, 1.10 into 1.1
                raise ValueError(f"give the value of {name} as plain text in quotes")
        return {name: str(value) for name, value in env.items()}


class SchedulerSettings(Section):
    kind: Annotated[Literal["local", "slurm", "kubernetes"], _Lower] = "local"
    nodes: PositiveInt = 1
    tasks_per_node: PositiveInt | None = None  # one task, and the params file chooses the input workers
    cpus_per_task: PositiveInt | None = None
    gres: str | None = None
    gres_node: str | None = None
    partition: str | None = None
    account: str | None = None
    namespace: str | None = None


class SystemSettings(Section):
    count: PositiveInt | None = None
    fabric: Annotated[Literal["CS-1", "CS-2", "CS-3"], _Upper] = "CS-2"


class Limits(Section):
    allowed_mounts: _Paths = None
    max_job_time_sec: _Seconds | None = None
    max_jobs_per_user: PositiveInt | None = None


class Site(Section):
    version: Literal[1] = 1
    mount_dirs: _Paths = None
    python_paths: _Paths = None
    job_time_sec: _Seconds | None = None
    state_dir: str | None = None
    mgmt_address: str | None = None
    credentials_path: str | None = None
    container: ContainerSettings = Field(default_factory=ContainerSettings)
    scheduler: SchedulerSettings = Field(default_factory=SchedulerSettings)
    systems: SystemSettings = Field(default_factory=SystemSettings)
    limits: Limits = Field(default_factory=Limits)


# Key -> what it asks for, and the values that ask for nothing. To ignore a limit or a queue would mislead.
_UNSUPPORTED: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "container.runtime": ("container images", ("auto", "bubblewrap", "host")),
    "container.image": ("container images", (None,)),
    "scheduler.kind": ("cluster schedulers", ("local",)),
    **{
        f"scheduler.{key}": ("cluster schedulers", (None,))
        for key in ("gres", "gres_node", "partition", "account", "namespace")
    },
    "state_dir": ("job records", (None,)),
    "systems.count": ("queues", (None,)),
    **{f"limits.{key}": ("limits", (None,)) for key in Limits.model_fields},
}


def find_site_file(flag: str | None) -> tuple[Path | None, str]:
    """Return the site file, if there is one, and what named it."""
    for name, origin in (
        (flag, "--admin-defaults"),
        (os.environ.get(SITE_FILE_VARIABLE), SITE_FILE_VARIABLE),
    ):
        if name:
            path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
            if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises where access is denied)
                raise UserError(f"{origin} names {path}, which cannot be found. Correct it or leave it out.")
            return path.absolute(), origin
    return (SYSTEM_SITE_FILE if SYSTEM_SITE_FILE.exists() else None), "default"


def read_site(path: Path | None) -> Site:
    site = validate(Site, read_yaml(path) if path else {}, str(path))
    values = {key: value for key, value, _ in list_settings(site)}
    for key, (feature, supported) in _UNSUPPORTED.items():
        if values[key] not in supported:
            remedy = f"Use {' or '.join(map(str, supported))}" if supported[0] else "Remove the key"
            raise UserError(
                f"{path}: {key} is {values[key]!r}, but this version of csrun has no {feature}. {remedy}."
            )
    return site


def list_settings(section: Section, prefix: str = "") -> list[tuple[str, Any, bool]]:
    """Return each dotted key, its value, and whether the file set it."""
    settings = []
    for name, value in section:
        if isinstance(value, Section):
            settings += list_settings(value, f"{prefix}{name}.")
        else:
            settings.append((prefix + name, value, name in section.model_fields_set))
    return settings
