"""Turn the site file, the user's order and the caller's situation into a Job."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job.mounts import Mount, combine, parse_mounts
from csrun.launch.job.spec import Allocation, Job, new_job_id, parse_labels
from csrun.launch.job_context import JOB_VARIABLE, JobContext
from csrun.launch.site.file import Site, SiteFile

# Who the user is and how to show them text. Nothing else in their environment reaches a job.
_KEPT_VARIABLES = {
    *("HOME", "USER", "LOGNAME", "TZ", "LANG", "LANGUAGE"),
    *("TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"),
}


@dataclass(frozen=True)
class JobOptions:
    """What the user asks for, through a wrapper's flags or those of `run.py CSX`."""

    command: tuple[str, ...]
    device: str
    here: Mount
    mounts: tuple[Mount, ...] = ()
    implied_mounts: tuple[Mount, ...] = ()  # like `here`, they change nothing that another mount says
    python_paths: tuple[Mount, ...] = ()
    allocation: Mapping[str, int] = field(default_factory=dict)  # by the names of Allocation's fields
    environment: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    time_limit_sec: int | None = None
    detach: bool = False
    systems: int = 1


def allocate(site: Site, overrides: Mapping[str, int]) -> Allocation:
    keys = ("nodes", "tasks_per_node", "cpus_per_task", "gpus")
    defaults = {key: getattr(site.scheduler, key) for key in keys}
    allocation = Allocation(**{**defaults, **overrides})
    if allocation.single_task_nodes >= allocation.nodes:
        raise UserError(
            f"--single-task-nodes is {allocation.single_task_nodes}, but it must be less than "
            f"--total-nodes, which is {allocation.nodes}."
        )
    return allocation


def build_job(
    order: JobOptions, site_file: SiteFile, allocation: Allocation, target_cores: int | None, nodes: int = 1
) -> Job:
    site = site_file.site
    requested = parse_mounts(site.mount_dirs, f"{site_file.path}: mount_dirs", site_file.folder)
    python_paths = parse_mounts(site.python_paths, f"{site_file.path}: python_paths", site_file.folder)
    libraries = [
        Mount(each.path, True, each.source, each.links) for each in (*order.python_paths, *python_paths)
    ]

    environment = {
        name: value for name, value in os.environ.items() if name in _KEPT_VARIABLES or name.startswith("LC_")
    }
    if order.detach or site.scheduler.kind != "local":
        environment["PYTHONUNBUFFERED"] = "1"  # someone may be following the output through a pipe
    environment |= {**(site.container.env or {}), **order.environment}
    if libraries:
        environment["PYTHONPATH"] = _search_path(libraries, environment.get("PYTHONPATH"))
    context = JobContext(order.device, site.systems.fabric, target_cores, allocation.tasks_per_node)
    if order.device == "CSX":
        context = _among_nodes(context, nodes)
    if context.nodes and not site.container.network:
        raise UserError(
            f"The job's {context.nodes} nodes must talk to each other, but container.network is false in "
            f"{site_file.path}. Remove that key, or run on one node."
        )
    environment[JOB_VARIABLE] = job_id = new_job_id()
    return Job(
        id=job_id,
        command=order.command,
        working_dir=order.here.path,
        mounts=combine([*requested, *order.mounts], [order.here, *order.implied_mounts, *libraries]),
        environment=environment | context.to_environment(),
        context=context,
        allocation=allocation,
        shm_bytes=site.container.shm_size,
        network=site.container.network,
        time_limit_sec=order.time_limit_sec or site.job_time_sec or site.limits.max_job_time_sec,
        grace_sec=site.grace_sec,
        labels={**parse_labels(site.job_labels or (), f"{site_file.path}: job_labels"), **order.labels},
        detached=order.detach,
        nodes=nodes,
        systems=max(order.systems, nodes) if order.device == "CSX" else 0,
    )


def _among_nodes(context: JobContext, nodes: int) -> JobContext:
    """A scheduler's nodes learn their places when they meet. Without one, the user may have named them."""
    if nodes > 1:
        return replace(context, nodes=nodes)
    if not os.environ.get("CSRUN_NODES"):
        return context
    named = JobContext.from_environment()
    return replace(context, nodes=named.nodes, node=named.node, head=named.head)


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
