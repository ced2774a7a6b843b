"""The command lines of csrun_cpu and csrun_wse."""

import argparse

from csrun.launch.site_file import SITE_FILE_HELP
from csrun.user_input.flags import FlagParser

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


def flag_parser(wrapper: str) -> FlagParser:
    """A flag that shapes the allocation is stored under the name of its Allocation field."""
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
            parser.add_argument(flag, type=_truth, metavar="True|False", help=text)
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


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} should be True or False")
    return text.lower() == "true"


def _count(text: str, least: int = 0) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) >= least):
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, {least} or more")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, least=1)
