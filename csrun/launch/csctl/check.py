"""csctl check: try each part of a site in turn, ending with a real job, and say how to mend what fails."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from csrun import __version__
from csrun.errors import UserError
from csrun.launch.job.builder import JobOptions, working_directory
from csrun.launch.job.mounts import parse_mounts
from csrun.launch.job.state_dir import STATE_DIR_VARIABLE, find_state_dir, make_state_dir, read_records
from csrun.launch.launcher import Launch
from csrun.launch.schedulers.interface import choose_scheduler
from csrun.launch.site.file import load_site_file

_TIMEOUT_SEC = 120
_PROBE = """
import importlib.util, json, os, shutil, sys
missing = [name for name in ("csrun", "torch") if not importlib.util.find_spec(name)]
print("PROBE", json.dumps({
    "uid": os.getuid(),
    "missing": missing + ["python-pt"] * (not shutil.which("python-pt")),
    "csrun": None if "csrun" in missing else __import__("csrun").__version__,
    "compiler": any(map(shutil.which, ("g++", "c++", "clang++"))),
    "readable": [path for path in sys.argv[1:] if os.access(path, os.R_OK)],
    "writable": [path for path in sys.argv[1:] if os.access(path, os.W_OK)],
}))
"""


def check_site(flag: str | None) -> int:
    site = _Site(flag)
    rounds: list[dict[str, Callable[[], str]]] = [  # each needs the one before to pass
        {"site file": site.file},
        {"state folder": site.state_folder, "mounts": site.mounts, "scheduler": site.scheduler},
        {"runtime": site.runtime},
        {"job": site.job},
        {"software in the job": site.software, "mounts in the job": site.mounts_inside},
    ]
    for checks in rounds:
        if not all([site.passes(name, check) for name, check in checks.items()]):  # noqa: C419 (run them all)
            return 1
    return 0


class _Site:
    """A check returns what it found, or raises UserError."""

    def __init__(self, flag: str | None) -> None:
        self._flag = flag
        self._notes: list[str] = []
        self._found: dict[str, Any] = {}

    def passes(self, name: str, check: Callable[[], str]) -> bool:
        try:
            verdict, text = "ok", check()
        except UserError as error:
            verdict, text = "FAIL", str(error)
        print(
            f"{verdict:4}  {name}: {text}", *(f"note  {note}" for note in self._notes), sep="\n", flush=True
        )
        self._notes.clear()
        return verdict == "ok"

    def file(self) -> str:
        self._file = load_site_file(self._flag)
        self._site = self._file.site
        return str(self._file.path or "none, so the defaults apply")

    def state_folder(self) -> str:
        folder = find_state_dir(self._site)
        try:
            with tempfile.TemporaryFile(dir=make_state_dir(self._site)):
                mode = folder.stat().st_mode
        except OSError as error:
            raise UserError(
                f"Cannot write in {folder}: {error.strerror}. As root, run `install -d -m 1777 {folder}`."
            ) from None
        is_shared = mode & (stat.S_IWGRP | stat.S_IWOTH)
        if is_shared and not mode & stat.S_ISVTX:
            raise UserError(f"Users can replace each other's records. Run `chmod +t {folder}`.")
        if not is_shared and (self._site.state_dir or self._site.systems.count):
            self._notes.append(
                "Only you can write there. For users to share one queue and list of jobs, "
                "state_dir must name a folder of mode 1777."
            )
        if self._site.state_dir and os.environ.get(STATE_DIR_VARIABLE):
            self._notes.append(f"{STATE_DIR_VARIABLE} is set, and wins over state_dir.")
        return str(folder)

    def mounts(self) -> str:
        mounts = [
            mount
            for key in ("mount_dirs", "python_paths")
            for mount in parse_mounts(getattr(self._site, key), key, self._file.folder)
        ]
        return ", ".join(map(str, mounts)) or "only the working directory"

    def scheduler(self) -> str:
        settings, nodes = self._site.scheduler, choose_scheduler(self._site).nodes()
        up = [node for node in nodes if node.state == "up"]
        self._notes += [f"The node {node.name} is {node.state}." for node in nodes if node.state != "up"]
        if not nodes and settings.kind == "kubernetes":
            self._notes.append("You may not list its nodes, so a job that no node can hold stays queued.")
            return settings.kind
        if nodes and not up:
            raise UserError("No node is up. Bring one back into service.")
        if settings.kind == "slurm" and settings.gres_node:
            owners = [node.name for node in nodes if node.systems or not settings.gres]
            if owners and not set(",[") & set(settings.gres_node) and settings.gres_node not in owners:
                raise UserError(
                    f"scheduler.gres_node is {settings.gres_node}. Make it one of {', '.join(owners)}."
                )
        if settings.kind == "slurm" and not settings.cpus_per_task:
            self._notes.append("Each task gets one CPU. Set scheduler.cpus_per_task for more.")
        return f"{settings.kind}, with {len(up)} of {len(nodes)} nodes up"

    def runtime(self) -> str:
        self._launch = Launch.prepare(JobOptions(("true",), "CSX", working_directory()), self._file)
        self._notes += self._launch.notices
        image = self._site.container.image
        return self._launch.container.name + (f", with the image {image}" if image else "")

    def job(self) -> str:
        paths = [str(mount.path) for mount in self._launch.job.mounts]
        launcher = "from csrun.launch.entry import main; raise SystemExit(main('csrun_wse'))"
        flags = [
            "--job-labels=csctl=check",
            *([f"--admin-defaults={self._file.path}"] if self._file.path else []),
        ]
        with subprocess.Popen(
            [sys.executable, "-P", "-c", launcher, *flags, "python", "-P", "-c", _PROBE, *paths],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as job:
            try:
                lines = job.communicate(timeout=_TIMEOUT_SEC)[0].splitlines()
            except subprocess.TimeoutExpired:
                job.send_signal(signal.SIGTERM)
                raise UserError(
                    f"It did not end in {_TIMEOUT_SEC} seconds: {' '.join(job.communicate()[0].split())} "
                    "If `csctl get cluster` shows every system in use, check again when one is free."
                ) from None
        reports = [line.removeprefix("PROBE ") for line in lines if line.startswith("PROBE ")]
        if job.returncode or not reports:
            detail = " ".join(line.removeprefix("csrun_wse: ") for line in lines[-5:])
            hint = " The image needs Python and csrun: build it from containers/." * (job.returncode == 127)
            raise UserError(f"It ended with status {job.returncode}. {detail}{hint}")
        self._found = json.loads(reports[-1])
        if self._found["uid"] != os.getuid():
            self._notes.append(f"In the job your user number is {self._found['uid']}, not {os.getuid()}.")
        self._check_its_record(job.pid)
        return "a tiny one ran through csrun_wse"

    def software(self) -> str:
        if missing := self._found["missing"]:
            remedy = "Build the image from containers/" if self._site.container.image else "Reinstall csrun"
            raise UserError(f"It lacks {' and '.join(missing)}. {remedy}.")
        if self._found["csrun"] != __version__:
            self._notes.append(f"The launcher is csrun {__version__}. Rebuild the image to match it.")
        if not self._found["compiler"]:
            self._notes.append("It has no C++ compiler, so pipelines run slower. Install g++.")
        return f"csrun {self._found['csrun']}, torch and python-pt"

    def mounts_inside(self) -> str:
        for mount in self._launch.job.mounts:
            if str(mount.path) not in self._found["readable"]:
                raise UserError(
                    f"The job cannot read {mount.path}. Mend its permissions, and mount it on every node."
                )
            if mount.read_only == (str(mount.path) in self._found["writable"]):
                state = "can write the read-only" if mount.read_only else "cannot write"
                self._notes.append(f"The job {state} {mount.path}.")
        return f"all {len(self._launch.job.mounts)} can be read"

    def _check_its_record(self, pid: int) -> None:
        state_dir = find_state_dir(self._site)
        with contextlib.suppress(IndexError):
            records = read_records(state_dir, self._notes.append, ended_since=0)
            record = [each for each in records if each.pid == pid][-1]
            if record.scheduler == "slurm" and record.started is None:
                raise UserError(
                    f"It ran, but its node cannot write in {state_dir}, which --detach needs. "
                    "Put state_dir on a file system that the nodes share."
                )
