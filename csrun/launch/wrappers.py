"""csrun_cpu and csrun_wse: site file + flags -> Job -> scheduler -> container."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from csrun.errors import UserError
from csrun.launch import dry_run
from csrun.launch.job import Allocation
from csrun.launch.job_builder import build_job, working_directory
from csrun.launch.record import Record
from csrun.launch.schedulers.choice import choose_scheduler, container_for
from csrun.launch.site_file import Site, load_site_file
from csrun.launch.wrapper_flags import flag_parser

_DEVICES = {"csrun_cpu": "CPU", "csrun_wse": "CSX"}


def launch(wrapper: str, words: Sequence[str]) -> int:
    """Run the wrapper's command line and return the job's exit status."""
    flags, command = flag_parser(wrapper).parse_before_command(words)
    working_dir = working_directory()
    if not command or not command[0]:
        raise UserError(f"Give a command to run, as in: {wrapper} python-pt run.py. See {wrapper} --help.")
    site_file = load_site_file(flags.admin_defaults)
    site = site_file.site
    overrides = _allocation_flags(flags)
    allocation = _allocate(site, overrides)

    scheduler = choose_scheduler(site)
    job = build_job(
        command,
        working_dir,
        device=_DEVICES[wrapper],
        site_file=site_file,
        mount_flags=flags.mount_dirs,
        allocation=allocation,
        target_cores=scheduler.cores_for(allocation),
    )
    container = container_for(site)
    request = scheduler.request(job, container)

    notices = container.notices(job) + scheduler.notices(job)
    unused = [key for key in ("mgmt_address", "credentials_path") if getattr(site, key)]
    if unused and scheduler.name != "kubernetes":
        notices.append(f"The {scheduler.name} scheduler has no use for {' and '.join(unused)}.")
    if flags.logging:
        notices.append(
            f"Running {shlex.join(command)} ({scheduler.name} scheduler, {container.name} runtime)."
        )
    for notice in notices:
        print(f"{wrapper}: {notice}", file=sys.stderr)
    if flags.dry_run:
        settings = dry_run.settings(site_file, overrides, container.name)
        sys.stdout.buffer.write(dry_run.describe(settings, job, request))
        return 0
    return scheduler.run(job, request, Record(job.id, scheduler.name))


def _allocation_flags(flags: Namespace) -> dict[str, Any]:
    given = {field.name: getattr(flags, field.name, None) for field in fields(Allocation)}
    return {name: value for name, value in given.items() if value is not None}


def _allocate(site: Site, overrides: dict[str, Any]) -> Allocation:
    defaults = {key: getattr(site.scheduler, key) for key in ("nodes", "tasks_per_node", "cpus_per_task")}
    allocation = Allocation(**defaults | overrides)
    if allocation.single_task_nodes >= allocation.nodes:
        raise UserError(
            f"--single-task-nodes is {allocation.single_task_nodes}, but it must be less than "
            f"--total-nodes, which is {allocation.nodes}."
        )
    return allocation
