"""Turn the site file, the flags and the caller's situation into a Job."""

import os
from collections.abc import Sequence
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job import Allocation, Job, new_job_id
from csrun.launch.job_context import JobContext
from csrun.launch.mounts import Mount, combine, parse_mounts
from csrun.launch.site_file import SiteFile

# Who the user is and how to show them text. Nothing else in their environment reaches a job.
_KEPT_VARIABLES = {
    *("HOME", "USER", "LOGNAME", "TZ", "LANG", "LANGUAGE"),
    *("TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"),
}


def build_job(
    command: Sequence[str],
    here: Mount,
    *,
    device: str,
    site_file: SiteFile,
    mount_flags: Sequence[str],
    allocation: Allocation,
    target_cores: int | None,
) -> Job:
    site = site_file.site
    site_folder = site_file.path.parent if site_file.path else here.path
    requested = parse_mounts(site.mount_dirs, f"{site_file.path}: mount_dirs", site_folder)
    for flag in mount_flags:
        requested += parse_mounts(flag, "--mount-dirs", here.path)
    python_paths = parse_mounts(site.python_paths, f"{site_file.path}: python_paths", site_folder)
    libraries = [Mount(mount.path, True, mount.source, mount.links) for mount in python_paths]

    environment = {
        name: value for name, value in os.environ.items() if name in _KEPT_VARIABLES or name.startswith("LC_")
    }
    environment |= site.container.env or {}
    if libraries:
        environment["PYTHONPATH"] = _search_path(libraries, environment.get("PYTHONPATH"))
    context = JobContext(device, site.systems.fabric, target_cores, allocation.tasks_per_node)
    return Job(
        id=new_job_id(),
        command=tuple(command),
        working_dir=here.path,
        mounts=combine(requested, [here, *libraries]),
        environment=environment | context.to_environment(),
        context=context,
        allocation=allocation,
        shm_bytes=site.container.shm_size,
        network=site.container.network,
        time_limit_sec=site.job_time_sec,
        grace_sec=site.grace_sec,
        labels={},
    )


def working_directory() -> Mount:
    try:
        path = Path.cwd()
    except FileNotFoundError:
        raise UserError("The working directory has been deleted. Change to one that exists.") from None
    # The shell's name for it may lead through links, and "$PWD/file" must work inside too.
    shell_name = os.environ.get("PWD", "")
    if shell_name and os.path.realpath(shell_name) == str(path):
        path = Path(shell_name)
    return Mount.of(path, False, "working directory")


def _search_path(libraries: list[Mount], rest: str | None) -> str:
    for library in libraries:
        if ":" in str(library.path):
            raise UserError(
                f"{library.source}: Python cannot search {library.path}. Take ':' out of its name."
            )
    return ":".join([str(library.path) for library in libraries] + ([rest] if rest else []))
