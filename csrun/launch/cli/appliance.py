"""The launcher that `run.py CSX` turns into. csrun/trainer/submit.py says what to run, as JSON."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from csrun.errors import UserError
from csrun.launch.job.builder import JobOptions, working_directory
from csrun.launch.job.mounts import Mount, parse_mounts
from csrun.launch.job_context import SUBMITTED_VARIABLE
from csrun.launch.launcher import Launch
from csrun.launch.site.file import SiteFile, load_site_file


def submit(asked: dict[str, Any]) -> int:
    here = working_directory()

    def mounts(key: str) -> tuple[Mount, ...]:
        return tuple(mount for entry in asked[key] for mount in parse_mounts(entry, key, here.path))

    outputs = [Mount.of(Path(path), False, source) for source, path in asked["writes"].items()]
    inputs = [Mount.of(Path(path), True, source) for source, path in asked["reads"].items()]
    order = JobOptions(
        tuple(asked["command"]),
        asked["device"],
        here,
        mounts=mounts("mount_dirs"),
        implied_mounts=(*outputs, *inputs),
        python_paths=mounts("python_paths"),
        environment={SUBMITTED_VARIABLE: "1"},
        labels=asked["job_labels"],
        time_limit_sec=asked["job_time_sec"],
        detach=asked["detach"],
        systems=asked["systems"],
        allocation={"gpus": 0},  # CSX uses none
    )
    launch = Launch.prepare(order, _with_cluster(load_site_file(None), asked["cluster"]))
    for output in outputs:
        if output.path in (mount.path for mount in launch.job.mounts):
            _create(output)
    for notice in (*launch.notices, f"Submitting {launch.job.id} ({launch.where})."):
        print(notice, file=sys.stderr)
    return launch.start()


def _with_cluster(site_file: SiteFile, given: dict[str, str]) -> SiteFile:
    site = site_file.site
    site = replace(
        site,
        mgmt_address=given.get("mgmt_address", site.mgmt_address),
        credentials_path=given.get("credentials_path", site.credentials_path),
        scheduler=replace(site.scheduler, namespace=given.get("mgmt_namespace", site.scheduler.namespace)),
    )
    return replace(site_file, site=site)


def _create(output: Mount) -> None:
    try:
        output.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {output.path}: {error.strerror}. Name another {output.source}."
        ) from None


if __name__ == "__main__":
    try:
        sys.exit(submit(json.loads(sys.argv[1])))
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
