"""`run.py CSX` outside a job: this process becomes a launcher, which runs the same command line in a job."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from csrun.config.flags import ExtraParsers, own_keys, typed_flags
from csrun.config.runconfig import RunConfig
from csrun.config.schema import CheckedParams, check_params
from csrun.errors import UserError
from csrun.launch import site_values
from csrun.launch.containers.host import host_python
from csrun.launch.job.builder import allocate
from csrun.launch.job.mounts import folders_in
from csrun.launch.job.spec import parse_labels
from csrun.launch.job_context import STRATEGY_VARIABLE, SUBMITTED_VARIABLE, JobContext
from csrun.launch.schedulers.interface import choose_scheduler
from csrun.launch.site.file import SiteFile, load_site_file
from csrun.trainer.target import Target
from csrun.user_input.files import expanded

_CLUSTER_KEYS = ("mgmt_address", "credentials_path", "mgmt_namespace")
_LAUNCH_KEYS = ("mount_dirs", "python_paths", "job_labels", "job_time_sec", *_CLUSTER_KEYS)


def submit_if_asked(params: dict[str, Any], config_class: Any, extra_parsers: ExtraParsers | None) -> None:
    """Return only if the run belongs in this process."""
    flags = typed_flags(extra_parsers)
    strategy = _interpreters_strategy(params)
    if not _names_a_system(flags) or JobContext.from_environment().device:
        if flags.get("detach") and not os.environ.get(SUBMITTED_VARIABLE):
            raise UserError("--detach is for `run.py CSX` outside a job. Otherwise give it to the launcher.")
        if strategy:
            params["runconfig"] = (params.get("runconfig") or {}) | strategy
        return

    site_file = load_site_file(None)
    check_params(params, config_class, own_keys(extra_parsers))  # a mistake should not wait in the queue
    given = params.get("runconfig") or {}
    defaults = {key: value for key, value in site_file.run_defaults.items() if given.get(key) in (None, "")}
    defaults |= strategy
    params["runconfig"] = given | defaults
    checked = check_params(params, config_class, own_keys(extra_parsers))
    if Target.choose(checked).device != "CSX":
        return
    run, site = checked.config.runconfig, site_file.site
    is_bare_machine = site.scheduler.kind == "local" and not site.container.image
    if run.only_checks and is_bare_machine and not flags.get("detach"):
        _stay(site_file, params["runconfig"])
        return

    asked = _launch_settings(checked) | _needed_paths(run, given.get("params"))
    asked |= {
        "command": ["python", *sys.orig_argv[1:], *(f"--{key}={value}" for key, value in defaults.items())],
        "device": "CPU" if run.only_checks else "CSX",
        "detach": flags.get("detach", False),
        "systems": run.num_csx if run.trains else 1,
    }
    sys.stdout.flush()
    sys.stderr.flush()
    # A fresh process: a week-long wait should not hold torch, whose threads would also take our signals.
    isolation = "-I" if "PYTHONNOUSERSITE" in host_python().variables else "-EP"
    os.execv(sys.executable, [sys.executable, isolation, "-m", "csrun.launch.appliance", json.dumps(asked)])


def still_ignored(keys: list[str]) -> list[str]:
    """Leave out the settings that took effect when this run submitted itself."""
    used = [f"runconfig.{key}" for key in (*_LAUNCH_KEYS, "appliance")]
    return [key for key in keys if not (os.environ.get(SUBMITTED_VARIABLE) and key in used)]


def _interpreters_strategy(params: Mapping[str, Any]) -> dict[str, str]:
    """That of python-ws, which yields to the command line and the params, but not to the site."""
    run, strategy = params.get("runconfig") or {}, os.environ.get(STRATEGY_VARIABLE)
    is_open = isinstance(run, dict) and not run.get("execution_strategy")
    return {"execution_strategy": strategy} if strategy and is_open else {}


def _names_a_system(flags: Mapping[str, Any]) -> bool:
    device = flags.get("target_device")
    return device == "CSX" or (device is None and bool(flags.keys() & {"appliance", "cs_ip"}))


def _stay(site_file: SiteFile, run: Mapping[str, Any]) -> None:
    """Compile here what a job of this site would compile, so that the job reuses it."""
    site = site_file.site
    allocation = allocate(site, {})
    cores = choose_scheduler(site).cores_for(allocation)
    os.environ.update(
        JobContext(None, site.systems.fabric, cores, allocation.tasks_per_node).to_environment()
    )
    own = _entries(run, "python_paths", site_values.paths)
    folders = [folder for entry in own for folder in folders_in(entry, Path.cwd())]
    sys.path[1:1] = [str(each.path) for each in folders + folders_in(site.python_paths, site_file.folder)]


def _launch_settings(checked: CheckedParams) -> dict[str, Any]:
    run = checked.params["runconfig"]
    cluster = {key: _checked(run, key, site_values.text) for key in _CLUSTER_KEYS if run.get(key)}
    if "credentials_path" in cluster:
        cluster["credentials_path"] = str(expanded(cluster["credentials_path"]).absolute())
    return {
        "mount_dirs": _entries(run, "mount_dirs", site_values.paths),
        "python_paths": _entries(run, "python_paths", site_values.paths),
        "job_labels": parse_labels(_entries(run, "job_labels", site_values.labels), "job_labels"),
        "job_time_sec": _checked(run, "job_time_sec", site_values.positive),
        "cluster": cluster,
    }


def _needed_paths(run: RunConfig, params_file: str | None) -> dict[str, dict[str, str]]:
    script = None if sys.modules["__main__"].__spec__ else Path(sys.argv[0])  # -m finds its own way
    writes = {
        "model_dir": run.model_dir,
        "compile_dir": run.compile_dir,
        "summary_dir": run.summary_dir,
        "store_dir": run.store_dir,
        "the script's folder": script and script.resolve().parent,
    }
    reads = {"params": params_file, "checkpoint_path": run.checkpoint_path, "script": script}
    return {
        "writes": {key: str(path) for key, path in writes.items() if path},
        "reads": {key: str(path) for key, path in reads.items() if path and os.access(path, os.F_OK)},
    }


def _entries(run: Mapping[str, Any], key: str, check: Callable[[Any], Any]) -> list[str]:
    value = _checked(run, key, check)
    return [value] if isinstance(value, str) else value or []


def _checked(run: Mapping[str, Any], key: str, check: Callable[[Any], Any]) -> Any:
    try:
        return None if run.get(key) is None else check(run[key])
    except ValueError as rule:
        raise UserError(f"{key} is {run[key]!r}, but it should be {rule}.") from None
