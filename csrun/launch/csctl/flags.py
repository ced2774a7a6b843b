"""The command line of csctl."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from csrun.launch.site.file import SITE_FILE_HELP
from csrun.user_input.flags import FlagParser


def parse(words: Sequence[str]) -> Namespace:
    """Parse the command line. The result's `action` names the command to run."""
    parser = FlagParser(
        prog="csctl", description="Look at jobs and the cluster, and check a site's settings."
    )
    parser.set_defaults(admin_defaults=None)
    _add_site_flag(parser)
    verbs = parser.add_subparsers(metavar="COMMAND", required=True)

    get = _command(verbs, "get", "show jobs or the cluster").add_subparsers(metavar="WHAT", required=True)
    jobs = _command(get, "jobs", "list the queued and running jobs, or show one", "get_jobs", aliases=["job"])
    jobs.add_argument("id", nargs="?", metavar="ID", help="show this job in full")
    jobs.add_argument("-a", "--all", "--all-states", action="store_true", help="include jobs that have ended")
    jobs.add_argument(
        "-l", "--selector", action="append", default=[], metavar="K=V", help="only with this label"
    )
    jobs.add_argument("--my-jobs", action="store_true", help="only your own")
    for listing in (jobs, _command(get, "cluster", "list the nodes and their systems", "get_cluster")):
        listing.add_argument(
            "-o", "--output", type=str.lower, choices=["table", "json", "yaml"], default="table"
        )

    cancel = _command(verbs, "cancel", "stop jobs, leaving them their grace period to save", "cancel")
    cancel.add_argument("kind", choices=["job", "jobs"], metavar="job")
    cancel.add_argument("ids", nargs="+", metavar="ID")

    label = _command(verbs, "label", "set or remove a job's labels", "label")
    label.add_argument("kind", choices=["job", "jobs"], metavar="job")
    label.add_argument("id", metavar="ID")
    label.add_argument("labels", nargs="+", metavar="K=V", help="K- removes the label K")

    logs = _command(verbs, "logs", "print a job's output", "logs")
    logs.add_argument("id", metavar="ID")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")

    export = _command(verbs, "log-export", "save a job's record and output as ID.zip", "log_export")
    export.add_argument("id", metavar="ID")
    export.add_argument("-p", "--path", default=".", metavar="DIR", help="where to put it (default: here)")

    report = _command(verbs, "report", "write MODEL_DIR/report.html, on what its runs did", "report")
    report.add_argument("model_dir", metavar="MODEL_DIR")
    report.add_argument("-p", "--path", metavar="DIR", help="where to put it (default: MODEL_DIR)")

    _command(verbs, "metrics", "print the jobs, their progress and the systems for Prometheus", "metrics")
    _command(
        verbs, "check", "test the site file, runtime, image, scheduler and mounts with a tiny job", "check"
    )
    return parser.parse_args(words)


def _command(
    group: Any, name: str, purpose: str, action: str | None = None, **options: Any
) -> ArgumentParser:
    parser = group.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", **options
    )
    parser.set_defaults(action=action)
    _add_site_flag(parser)
    return parser


def _add_site_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--admin-defaults", metavar="FILE", default=SUPPRESS, help=SITE_FILE_HELP)
