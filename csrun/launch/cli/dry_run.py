"""The output of --dry-run: each setting and where it came from, then the request that would be run."""

import json
import os
import shlex
from collections.abc import Mapping
from typing import Any

from csrun.launch.job.spec import Invocation, Job
from csrun.launch.site.file import SiteFile, flatten

Row = tuple[str, str, str]  # name, value, source


def setting_rows(site_file: SiteFile, overrides: Mapping[str, int], runtime: str) -> list[Row]:
    rows = {"site file": (_text(site_file.path), site_file.named_by)}
    for key, value in flatten(site_file.site).items():
        if key not in ("version", "mount_dirs") and value is not None:
            rows[key] = (_text(value), str(site_file.path) if key in site_file.given else "default")
    for name, value in overrides.items():
        flag = "--total-nodes" if name == "nodes" else f"--{name.replace('_', '-')}"
        rows[name if name == "job_time_sec" else f"scheduler.{name}"] = (_text(value), flag)
    if site_file.site.container.runtime == "auto":
        rows["container.runtime"] = (f"auto: {runtime}", rows["container.runtime"][1])
    return [(key, value, source) for key, (value, source) in rows.items()]


def describe(rows: list[Row], job: Job, request: Invocation) -> bytes:
    """Return the text to print. It is bytes, since arguments and paths need not be valid UTF-8."""
    rows = [
        ("SETTING", "VALUE", "FROM"),
        *rows,
        *(("mount", str(mount), mount.source) for mount in job.mounts),
    ]
    name_width, value_width = (min(max(len(row[column]) for row in rows), 50) for column in (0, 1))
    table = [f"{name:{name_width}}  {value:{value_width}}  {source}" for name, value, source in rows]

    shown = json.dumps(request.manifest, indent=2) if request.manifest else _shell_command(request, job)
    return os.fsencode("\n".join([*table, "", "REQUEST", shown, ""]))


def _shell_command(request: Invocation, job: Job) -> str:
    """Format the request so that it can be pasted into a shell, with one variable or option to a line."""
    lines = ["env -i"]
    lines += [shlex.quote(f"{name}={value}") for name, value in sorted(request.environment.items())]
    ends_with_command = request.argv[-len(job.command) :] == job.command
    prefix = request.argv[: -len(job.command)] if ends_with_command else request.argv
    for index, word in enumerate(prefix):
        if index == 0 or word.startswith("--"):
            lines.append(shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    lines.append(shlex.join(request.argv[len(prefix) :]))
    return " \\\n  ".join(lines)


def _text(value: Any) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
