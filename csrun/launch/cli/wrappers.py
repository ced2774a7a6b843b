"""csrun_cpu and csrun_wse, the wrappers that run a command as a job."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from dataclasses import fields

from csrun.errors import UserError
from csrun.launch.cli import dry_run
from csrun.launch.job.builder import JobOptions, working_directory
from csrun.launch.job.mounts import parse_mounts
from csrun.launch.job.spec import Allocation, parse_labels
from csrun.launch.launcher import Launch
from csrun.launch.site.file import SITE_FILE_HELP, load_site_file
from csrun.user_input.flags import FlagParser

_DEVICES = {"csrun_cpu": "CPU", "csrun_wse": "CSX"}
_PURPOSES = {
    "csrun_cpu": "Run a command in the container on an ordinary node: to validate, compile or open a shell.",
    "csrun_wse": "Run a command in the container with a simulated wafer-scale system: to train or evaluate.",
}
_EXAMPLES = {
    "csrun_cpu": ("python-pt run.py --validate_only", "python-pt run.py --mode train --compile_only", "bash"),
    "csrun_wse": (
        "python-pt run.py --mode train",
        "--mount-dirs /data:ro,/results python-pt run.py --mode eval",
    ),
}


def launch(wrapper: str, words: Sequence[str]) -> int:
    """Run a wrapper's command line and return the job's exit code."""
    flags, command = _flag_parser(wrapper).parse_before_command(words)
    working_dir = working_directory()
    if not command or not command[0]:
        raise UserError(f"Give a command to run, as in: {wrapper} python-pt run.py. See {wrapper} --help.")
    site_file = load_site_file(flags.admin_defaults)
    allocation = {field.name: getattr(flags, field.name, None) for field in fields(Allocation)}
    options = JobOptions(
        tuple(command),
        _DEVICES[wrapper],
        working_dir,
        mounts=tuple(
            mount
            for flag in flags.mount_dirs
            for mount in parse_mounts(flag, "--mount-dirs", working_dir.path)
        ),
        allocation={name: value for name, value in allocation.items() if value is not None},
        labels=parse_labels(flags.job_labels, "--job-labels"),
        time_limit_sec=flags.job_time_sec,
        detach=flags.detach,
    )
    prepared = Launch.prepare(options, site_file)

    notices = list(prepared.notices)
    if flags.logging:
        notices.append(f"Running {shlex.join(command)} ({prepared.back_end}) as {prepared.job.id}.")
    for notice in notices:
        print(f"{wrapper}: {notice}", file=sys.stderr)
    if flags.dry_run:
        overrides = dict(options.allocation)
        if flags.job_time_sec:
            overrides["job_time_sec"] = flags.job_time_sec
        settings = dry_run.setting_rows(site_file, overrides, prepared.container.name)
        sys.stdout.buffer.write(dry_run.describe(settings, prepared.job, prepared.request))
        return 0
    return prepared.start()


def _flag_parser(wrapper: str) -> FlagParser:
    """Build a wrapper's parser. Flags that set an Allocation field are stored under that field's name."""
    parser = FlagParser(
        prog=wrapper,
        usage="%(prog)s [FLAG ...] COMMAND [ARGUMENT ...]",
        description=f"{_PURPOSES[wrapper]}\nThe first word that is not a flag starts the command.",
        epilog="examples:" + "".join(f"\n  {wrapper} {example}" for example in _EXAMPLES[wrapper]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--admin-defaults", metavar="FILE", help=SITE_FILE_HELP)
    parser.add_argument(
        "--mount-dirs",
        metavar="A,B:ro",
        action="append",
        default=[],
        help="folders to mount besides the site's and the working directory; :ro makes one read-only",
    )
    parser.add_argument(
        "--job-labels", metavar="K=V,K=V", action="append", default=[], help="labels for csctl to find it by"
    )
    parser.add_argument("--job-time-sec", metavar="N", type=_positive, help="stop the job after N seconds")
    parser.add_argument("--gpus", metavar="N", type=_count, help="NVIDIA GPUs for the job, on each node")
    parser.add_argument("--detach", action="store_true", help="print the job's id and return at once")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="show the request and where each setting came from; run nothing",
    )
    if wrapper == "csrun_cpu":
        for flag, text in (
            ("--logging", "say where the job runs (default: False)"),
            ("--alloc-node", "True (default): take a node from the scheduler; False: run here"),
            ("--exclude-gres", "under Slurm, keep off the node that owns the system (default: False)"),
        ):
            parser.add_argument(flag, type=_boolean, metavar="True|False", help=text)
        return parser

    parser.set_defaults(logging=None)
    for flag, name, kind, text in (
        ("--total-nodes", "nodes", _positive, "run the command once on each of N nodes; locally, once"),
        ("--tasks-per-node", "tasks_per_node", _positive, "input workers on each node"),
        ("--cpus-per-task", "cpus_per_task", _positive, "the job is planned for tasks times this many cores"),
        (
            "--single-task-nodes",
            "single_task_nodes",
            _count,
            "nodes that run only one task; no effect locally",
        ),
    ):
        parser.add_argument(flag, dest=name, type=kind, metavar="N", help=text)
    parser.add_argument(
        "--cyclic",
        action="store_true",
        default=None,
        help="deal tasks to the nodes in turn; no effect locally",
    )
    return parser


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} should be True or False")
    return text.lower() == "true"


def _count(text: str, minimum: int = 0) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) >= minimum):
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, {minimum} or more")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, minimum=1)
