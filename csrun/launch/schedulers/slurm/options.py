"""The options of srun and sbatch for a job. Nothing here asks Slurm."""

import math
import re

from csrun.errors import UserError
from csrun.launch.job.spec import Allocation, Job
from csrun.launch.site.file import SchedulerSettings

_STARTUP_SEC = 15  # Slurm's clock starts before ours


def allocation_options(job: Job, settings: SchedulerSettings, common: list[str]) -> list[str]:
    """The options of srun or sbatch for a new job. A lone ":" starts another part of a heterogeneous one."""
    common = [f"--job-name={job.id}", *common]
    common += [f"--{key}={value}" for key in ("partition", "account") if (value := getattr(settings, key))]
    if job.time_limit_sec:
        # We stop the job ourselves, because Slurm's KillWait may be shorter than the grace period.
        common.append(f"--time={math.ceil((job.time_limit_sec + job.grace_sec + _STARTUP_SEC) / 60)}")
    first, *others = _wse_parts(job, settings) if job.needs_system else [_cpu_part(job, settings)]
    return _joined(common, [first + _gres(job, settings.gres), *(part + _gres(job, None) for part in others)])


def step_options(job: Job, settings: SchedulerSettings, common: list[str], sizes: list[int]) -> list[str]:
    """The options of srun inside an allocation, which the caller may be running a step of already.

    `sizes` are the numbers of nodes in the allocation's parts. The step takes the first of them.
    """
    common = [f"--job-name={job.id}", "--overlap", *common]
    if job.nodes == 1:
        return [*common, "--nodes=1", "--ntasks=1", *_gres(job, settings.gres)]
    parts, left = [], job.nodes
    for group, size in enumerate(sizes):
        if nodes := min(size, left):
            left -= nodes
            shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", *_gres(job, None)]
            parts.append([f"--het-group={group}", *shape] if len(sizes) > 1 else shape)
    return _joined(common, parts)


def component_sizes(shape: Allocation) -> list[int]:
    """The node with the system, the other full nodes, and the nodes with one task."""
    return [1, shape.nodes - 1 - shape.single_task_nodes, shape.single_task_nodes]


def system_gres(job: Job, gres: str) -> str:
    """scheduler.gres is what one system takes."""
    if job.systems_per_node == 1:
        return gres
    first, comma, rest = gres.partition(",")
    name, _, count = first.rpartition(":") if re.search(r":\d+$", first) else (first, "", "1")
    return f"{name}:{int(count) * job.systems_per_node}{comma}{rest}"


def _gres(job: Job, system: str | None) -> list[str]:
    wanted = [system_gres(job, system)] if system and job.needs_system else []
    wanted += [f"gpu:{job.allocation.gpus}"] if job.allocation.gpus else []
    return [f"--gres={','.join(wanted)}"] if wanted else []


def _joined(common: list[str], parts: list[list[str]]) -> list[str]:
    return [word for part in parts for word in (":", *common, *part)][1:]


def _cpu_part(job: Job, settings: SchedulerSettings) -> list[str]:
    options = ["--nodes=1", "--ntasks=1", "--exclusive"]
    if job.allocation.exclude_gres and settings.gres_node:
        options.append(f"--exclude={settings.gres_node}")
    elif job.allocation.exclude_gres and settings.gres:
        raise UserError("--exclude-gres needs scheduler.gres_node in the site file: the node to keep off.")
    return options


def _wse_parts(job: Job, settings: SchedulerSettings) -> list[list[str]]:
    shape = job.allocation
    tasks = shape.tasks_per_node or 1
    counts = zip(component_sizes(shape), (tasks, tasks, 1), strict=True)
    parts = [
        [
            f"--nodes={nodes}",
            f"--ntasks={nodes * tasks}",
            f"--ntasks-per-node={tasks}",
            f"--cpus-per-task={shape.cpus_per_task or 1}",
            f"--distribution={'cyclic' if shape.cyclic else 'block'}",
        ]
        for nodes, tasks in counts
        if nodes
    ]
    if settings.gres_node and not settings.gres:
        parts[0].append(f"--nodelist={settings.gres_node}")
    return parts
