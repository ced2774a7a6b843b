"""The site file (also called admin defaults): its keys, and how it is found and read."""

# ruff: noqa: RUF009 (_key is dataclasses.field)

import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from csrun.errors import UserError
from csrun.launch.site.values import (
    check_value,
    count,
    labels,
    network,
    one_of,
    paths,
    positive,
    size,
    text,
    variables,
)
from csrun.user_input.files import expanded
from csrun.user_input.spelling import unknown_key_hint

SITE_FILE_VARIABLE = "CEREBRAS_WAFER_SCALE_CLUSTER_DEFAULTS"
SYSTEM_SITE_FILE = Path("/etc/csrun/admin-defaults.yaml")
SITE_FILE_HELP = f"the site file (default: ${SITE_FILE_VARIABLE}, else {SYSTEM_SITE_FILE}, else none)"

# Cerebras's cluster-defaults file may also hold flags of run.py. _RUN_KEYS become defaults for `run.py CSX`,
# and _IGNORED_KEYS are accepted but have no effect.
_RUN_KEYS = ("compile_dir", "execution_strategy", "logging", "num_csx", "num_workers_per_csx")
_IGNORED_KEYS = (
    *("cs_ip", "debug_args", "debug_args_path", "disable_version_check", "ini", "job_priority"),
    *("num_act_servers", "num_wgt_servers", "transfer_processes", "wsc_log_level"),
)


def _key(check: Callable[[Any], Any], default: Any = None) -> Any:
    """Declare a setting. `check` is one of the functions in values.py."""
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class ContainerSettings:
    runtime: str = _key(
        one_of("auto", "bubblewrap", "host", "docker", "podman", "apptainer", "singularity"), "auto"
    )
    image: str | None = _key(text)
    shm_size: int = _key(size, 2 << 30)
    network: bool = _key(one_of(True, False), True)
    env: dict[str, str] | None = _key(variables)


@dataclass(frozen=True)
class SchedulerSettings:
    kind: str = _key(one_of("local", "slurm", "kubernetes"), "local")
    nodes: int = _key(positive, 1)
    tasks_per_node: int | None = _key(positive)  # None: one task, and the params choose the input workers
    cpus_per_task: int | None = _key(positive)
    gpus: int = _key(count, 0)
    network: str | None = _key(network)  # None: the interface that routes to the other Slurm nodes
    gres: str | None = _key(text)
    gres_node: str | None = _key(text)
    partition: str | None = _key(text)
    account: str | None = _key(text)
    namespace: str | None = _key(text)


@dataclass(frozen=True)
class SystemSettings:
    count: int | None = _key(positive)
    fabric: str = _key(one_of("CS-1", "CS-2", "CS-3"), "CS-2")


@dataclass(frozen=True)
class SiteLimits:
    allowed_mounts: str | list[str] | None = _key(paths)
    max_job_time_sec: int | None = _key(positive)
    max_jobs_per_user: int | None = _key(positive)


@dataclass(frozen=True)
class Site:
    """The settings in a site file, with their defaults."""

    version: int = _key(one_of(1), 1)
    mount_dirs: str | list[str] | None = _key(paths)
    python_paths: str | list[str] | None = _key(paths)
    job_time_sec: int | None = _key(positive)
    grace_sec: int = _key(positive, 30)  # from SIGTERM to SIGKILL
    job_labels: list[str] | None = _key(labels)
    state_dir: str | None = _key(text)
    mgmt_address: str | None = _key(text)
    credentials_path: str | None = _key(text)
    mgmt_namespace: str | None = _key(text)  # Cerebras's name for scheduler.namespace
    container: ContainerSettings = ContainerSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    systems: SystemSettings = SystemSettings()
    limits: SiteLimits = SiteLimits()


@dataclass(frozen=True)
class SiteFile:
    """A site's settings, and where they came from."""

    site: Site
    path: Path | None = None
    named_by: str = "default"  # the flag or variable that named the file
    given: frozenset[str] = frozenset()  # the dotted keys that the file sets
    run_defaults: Mapping[str, str] = field(default_factory=dict)  # defaults for `run.py CSX`, by flag name

    @property
    def folder(self) -> Path:
        """The folder that relative paths in the file are relative to."""
        return self.path.parent if self.path else Path.cwd()


def load_site_file(flag: str | None) -> SiteFile:
    """Read the site file named by `flag`, by the environment or by the system, in that order.

    If there is none, return the defaults.
    """
    path, named_by = _find(flag)
    if path is None:
        return SiteFile(Site())
    from csrun.user_input.yaml_file import read_yaml  # imported late: it takes a tenth of a launch's time

    given: set[str] = set()
    try:
        data = read_yaml(path)
        run_defaults = {key: check_value(text, data[key], key) for key in _RUN_KEYS if data.get(key)}
        settings = {key: value for key, value in data.items() if key not in (*_RUN_KEYS, *_IGNORED_KEYS)}
        site = _build(Site, settings, "", given)
    except ValueError as problem:
        raise UserError(f"{path}: {problem}") from None
    return SiteFile(_with_absolute_paths(site, path.parent), path, named_by, frozenset(given), run_defaults)


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Return every setting under its dotted key."""
    flat: dict[str, Any] = {}
    for name, value in vars(section).items():
        flat |= flatten(value, f"{prefix}{name}.") if is_dataclass(value) else {prefix + name: value}
    return flat


def _find(flag: str | None) -> tuple[Path | None, str]:
    if flag == "":  # probably an unset shell variable, which must not silently drop the site's settings
        raise UserError("--admin-defaults is empty. Name a file or leave the flag out.")
    for name, origin in (
        (flag, "--admin-defaults"),
        (os.environ.get(SITE_FILE_VARIABLE), SITE_FILE_VARIABLE),
    ):
        if name:
            path = expanded(name)
            if not os.access(path, os.F_OK):
                raise UserError(f"{origin} names {path}, which cannot be found. Correct it or leave it out.")
            return path.absolute(), origin
    try:
        return (SYSTEM_SITE_FILE if SYSTEM_SITE_FILE.exists() else None), "default"
    except OSError as error:
        raise UserError(f"Cannot read {SYSTEM_SITE_FILE}: {error.strerror}.") from None


def _build(cls: Any, data: Any, prefix: str, given: set[str]) -> Any:
    """Check `data` and build the dataclass `cls` from it. Add each dotted key that is set to `given`."""
    if not isinstance(data, dict):
        raise ValueError(
            f"{prefix[:-1]} is {reprlib.repr(data)}, but it should be a group of 'key: value' lines."
        )
    known = {key.name: key for key in fields(cls)}
    values = {}
    for name, value in data.items():
        dotted = f"{prefix}{name}"
        if name not in known:
            raise ValueError(f"{dotted} is not a known key.{_key_hint(str(name), list(known))}")
        if value is None:
            continue
        if is_dataclass(known[name].default):
            values[name] = _build(known[name].type, value, f"{dotted}.", given)
            continue
        values[name] = check_value(known[name].metadata["check"], value, dotted)
        given.add(dotted)
    return cls(**values)


def _with_absolute_paths(site: Site, folder: Path) -> Site:
    """Resolve state_dir, credentials_path and the image's path against the site file's folder.

    An image counts as a path if it looks like one, or names a folder that contains usr/.
    """

    def absolute(name: str | None) -> str | None:
        return name and str(folder / expanded(name))

    image = site.container.image
    if image and "://" not in image:
        looks_like_a_path = image.startswith((".", "~")) or image.lower().endswith(".sif")
        if looks_like_a_path or os.access(folder / image / "usr", os.F_OK):
            image = absolute(image)
    return replace(
        site,
        state_dir=absolute(site.state_dir),
        credentials_path=absolute(site.credentials_path),
        container=replace(site.container, image=image),
        scheduler=replace(site.scheduler, namespace=site.scheduler.namespace or site.mgmt_namespace),
    )


def _key_hint(name: str, siblings: list[str]) -> str:
    """Suggest where a misplaced key belongs, or else what a misspelt key should be."""
    for dotted in flatten(Site()):
        section, _, key = dotted.rpartition(".")
        if name in (key, dotted):
            return f" Put {key} " + (f"under {section}, indented." if section else "at the top level.")
    return unknown_key_hint(name, siblings)
