"""csrun_cpu and csrun_wse: from their flags to a launch."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import fields

from csrun.errors import UserError
from csrun.launch import dry_run
from csrun.launch.job import Allocation
from csrun.launch.job_builder import Order, working_directory
from csrun.launch.labels import parse_labels
from csrun.launch.launcher import Launch
from csrun.launch.mounts import parse_mounts
from csrun.launch.site_file import load_site_file
from csrun.launch.wrapper_flags import flag_parser

_DEVICES = {"csrun_cpu": "CPU", "csrun_wse": "CSX"}


def launch(wrapper: str, words: Sequence[str]) -> int:
    """Run the wrapper's command line and return the job's exit status."""
    flags, command = flag_parser(wrapper).parse_before_command(words)
    here = working_directory()
    if not command or not command[0]:
        raise UserError(f"Give a command to run, as in: {wrapper} python-pt run.py. See {wrapper} --help.")
    site_file = load_site_file(flags.admin_defaults)
    shape = {field.name: getattr(flags, field.name, None) for field in fields(Allocation)}
    order = Order(
        tuple(command),
        _DEVICES[wrapper],
        here,
        mounts=tuple(
            mount for flag in flags.mount_dirs for mount in parse_mounts(flag, "--mount-dirs", here.path)
        ),
        allocation={name: value for name, value in shape.items() if value is not None},
        labels=parse_labels(flags.job_labels, "--job-labels"),
        time_limit_sec=flags.job_time_sec,
        detach=flags.detach,
    )
    prepared = Launch.prepare(order, site_file)

    banner = f"Running {shlex.join(command)} ({prepared.where}) as {prepared.job.id}."
    for notice in (*prepared.notices, *([banner] if flags.logging else [])):
        print(f"{wrapper}: {notice}", file=sys.stderr)
    if flags.dry_run:
        overrides = {
            **order.allocation,
            **({"job_time_sec": flags.job_time_sec} if flags.job_time_sec else {}),
        }
        settings = dry_run.settings(site_file, overrides, prepared.container.name)
        sys.stdout.buffer.write(dry_run.describe(settings, prepared.job, prepared.request))
        return 0
    return prepared.start()
