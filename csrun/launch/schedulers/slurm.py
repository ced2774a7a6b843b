"""Run a job under Slurm, named by its id: with srun when attached, with sbatch when detached."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from csrun.errors import UserError
from csrun.launch.containers.interface import Container
from csrun.launch.job import Allocation, Job, Request
from csrun.launch.output import is_session
from csrun.launch.python_environment import own_python
from csrun.launch.record import Record
from csrun.launch.schedulers import slurm_commands as commands
from csrun.launch.schedulers import slurm_node
from csrun.launch.schedulers.interface import Node, Status
from csrun.launch.schedulers.slurm_attached import run_srun
from csrun.launch.site_file import Site
from csrun.launch.supervisor import STOP, supervised_request

# Any other SLURM_* variable describes some earlier job, and srun would take it for an option.
_CLIENT_VARIABLES = {
    *("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "LANG", "TERM", "KRB5CCNAME"),
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"),
    *(
        f"{tool}_{key}"
        for tool in ("SLURM", "SBATCH")
        for key in ("ACCOUNT", "PARTITION", "QOS", "RESERVATION")
    ),
}
_ANSWER_SEC = 60


@dataclass(frozen=True)
class SlurmScheduler:
    site: Site
    name = "slurm"

    def cores_for(self, allocation: Allocation) -> int:
        """Never None: csrun_cpu gets a whole node, and must compile for what csrun_wse gets."""
        return (allocation.tasks_per_node or 1) * (allocation.cpus_per_task or 1)

    def notices(self, job: Job) -> list[str]:
        notices = []
        is_step = self._is_step(job)
        if not is_step and not job.detached and (stale := os.environ.get("SLURM_JOB_ID")):
            notices.append(
                f"SLURM_JOB_ID is {stale}, which is not a running job of yours, so this is a new one."
            )
        if job.needs_system and job.allocation.nodes > 1 and not is_step:
            notices.append(
                f"The job holds {job.allocation.nodes} nodes, and the command runs once, on the first."
            )
        if job.needs_system and self.site.systems.count and not self.site.scheduler.gres:
            notices.append("Slurm counts systems by scheduler.gres, so systems.count has no effect.")
        return notices

    def request(self, job: Job, container: Container) -> Request:
        inner = supervised_request(job, container)
        work = {
            "argv": inner.argv,
            "environment": dict(inner.environment),
            "paths": [str(path) for path in (job.working_dir, *(mount.path for mount in job.mounts))],
            "time_limit_sec": job.time_limit_sec,
            "grace_sec": job.grace_sec,
        }
        python = {name: value for name, value in own_python().variables.items() if name.startswith("PYTHON")}
        environment = _client_environment() | python | {slurm_node.WORK_VARIABLE: json.dumps(work)}
        on_the_node = [sys.executable, "-P", "-m", slurm_node.__name__]
        settings, common = self.site.scheduler, ["--export=ALL", "--chdir=/"]
        if job.detached:
            options = commands.allocation_options(
                job, settings, [*common, "--no-requeue", "--output=/dev/null"]
            )
            log = f'"${slurm_node.RECORD_VARIABLE}/output.log"'
            script = f"exec {shlex.join(on_the_node)} >>{log} 2>&1"
            return Request(("sbatch", "--parsable", f"--wrap={script}", *options), environment)

        # All tasks but the first exit at once. That must not end the job, or keep the first off their cores.
        common += ["--kill-on-bad-exit=0", "--wait=0", "--cpu-bind=none", "--mpi=none"]
        streams = ["--quiet", "--pty" if is_session(job.command) else "--input=0"]
        if self._is_step(job):
            options = [*common, *commands.step_options(job, settings, os.environ["SLURM_JOB_ID"])]
        else:
            options = commands.allocation_options(job, settings, common)
        return Request(("srun", *streams, *options, *on_the_node), environment)

    def run(self, job: Job, request: Request, record: Record) -> int:
        self._refuse_what_cannot_start(job)
        if self._is_step(job):
            record.update(handle={"allocation": os.environ["SLURM_JOB_ID"]})

        def pass_on(number: int) -> bool:
            has_started = record.reread().started is not None
            if number == signal.SIGTERM and not has_started:
                record.update(cancelled=True)  # a node that is just starting up cannot take a signal yet
            try:
                return _signal(record, STOP if number == signal.SIGTERM else number)
            except UserError as error:
                print(error, file=sys.stderr)
                return has_started  # better left running than killed unsaved

        def explain_wait() -> None:
            with contextlib.suppress(UserError):
                status = self.statuses([record]).get(job.id)
                if status and status.reason and not status.started:
                    print(f"{job.id} is queued. {status.reason}.", file=sys.stderr)

        return run_srun(_naming_the_record(request, record), pass_on, explain_wait)

    def detach(self, job: Job, request: Request, record: Record) -> None:
        self._refuse_what_cannot_start(job)
        request = _naming_the_record(request, record)
        record.update(handle={"job": _ask(*request.argv, environment=request.environment).strip()})

    def statuses(self, records: Sequence[Record]) -> dict[str, Status]:
        found = {row["Name"]: commands.status_of(row) for row in reversed(_jobs(records))}
        for record in records:  # only its launcher can tell how an attached job ended
            if not record.detached and found.get(record.id, Status()).ended:
                del found[record.id]
        steps = _steps() if any("allocation" in record.handle for record in records) else {}
        return found | {r.id: Status(r.started or r.submitted) for r in records if r.id in steps}

    def cancel(self, record: Record) -> None:
        if not record.detached and record.signal_launcher(signal.SIGTERM):
            os.kill(record.pid, signal.SIGCONT)  # after Ctrl-Z
        elif not _signal(record, STOP):
            _ask("scancel", f"--name={record.id}")

    def logs(self, record: Record, follow: bool) -> None:
        return None

    def nodes(self) -> list[Node]:
        settings = self.site.scheduler
        partition = [f"--partition={settings.partition}"] if settings.partition else []
        printed = _ask(
            "sinfo", "--noheader", "--Node", commands.format_option(commands.NODE_FIELDS), *partition
        )
        rows = {row["NodeList"]: row for row in commands.rows_in(printed, commands.NODE_FIELDS)}
        return [commands.node_of(row, settings.gres) for row in rows.values()]

    def _refuse_what_cannot_start(self, job: Job) -> None:
        """Slurm would keep some of these waiting for ever, and names no setting for the others."""
        settings, nodes = self.site.scheduler, self.nodes()
        if not nodes:
            raise UserError(f"Slurm has no nodes in scheduler.partition {settings.partition}. See `sinfo`.")
        if job.needs_system and settings.gres and not any(node.systems for node in nodes):
            raise UserError(
                f"No Slurm node offers scheduler.gres {settings.gres}. See `sinfo -N -O NodeList,Gres`."
            )
        if job.needs_system and job.allocation.nodes > len(nodes):
            raise UserError(
                f"--total-nodes is {job.allocation.nodes}, but Slurm has {len(nodes)}. Ask for fewer."
            )
        cores, most = self.cores_for(job.allocation), max(node.cpus for node in nodes)
        if job.needs_system and cores > most:
            raise UserError(
                f"--tasks-per-node times --cpus-per-task is {cores}, "
                f"but Slurm's largest node has {most} CPUs. Ask for fewer."
            )

    def _is_step(self, job: Job) -> bool:
        return not job.detached and self._is_in_allocation

    @cached_property
    def _is_in_allocation(self) -> bool:
        if not (number := os.environ.get("SLURM_JOB_ID")):
            return False
        mine = _ask(
            "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=RUNNING", "--format=%A"
        )
        return number in mine.split()


def _jobs(records: Sequence[Record]) -> list[dict[str, str]]:
    """In order of number, so that a heterogeneous job's first part comes before its others."""
    names = f"--name={','.join(record.id for record in records)}"
    fields = commands.format_option(commands.JOB_FIELDS)
    printed = _ask("squeue", "--noheader", "--all", "--states=all", "--sort=i", names, fields)
    return commands.rows_in(printed, commands.JOB_FIELDS)


def _steps() -> dict[str, str]:
    """The number of every running step, by name."""
    printed = _ask("squeue", "--noheader", "--all", "--steps", "--format=%i %j")
    return {
        name: number for number, _, name in (line.partition(" ") for line in reversed(printed.splitlines()))
    }


def _signal(record: Record, number: int) -> bool:
    """Return whether the job was running, and so could get the signal."""
    if record.detached:
        target = [row["JobID"] for row in _jobs([record]) if row["State"] == "RUNNING"][:1]
        target = target and ["--batch", *target]
    else:
        target = [step] if (step := _steps().get(record.id)) else []
    if target:
        _ask("scancel", "--quiet", f"--signal={int(number)}", *target)
    return bool(target)


def _naming_the_record(request: Request, record: Record) -> Request:
    named = {slurm_node.RECORD_VARIABLE: str(record.folder)} if record.folder else {}
    return Request(request.argv, {**request.environment, **named})


def _client_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _CLIENT_VARIABLES}


def _ask(*argv: str, environment: Mapping[str, str] | None = None) -> str:
    if not shutil.which(argv[0]):
        raise UserError(
            f"The scheduler is slurm, but {argv[0]} is not on PATH. Use a login node, or load Slurm's module."
        )
    try:
        answer = subprocess.run(
            argv,
            env=environment or _client_environment() | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SEC,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        fault = getattr(error, "strerror", f"no answer in {_ANSWER_SEC} seconds")
    else:
        if answer.returncode == 0:
            return answer.stdout
        fault = (answer.stderr.strip().splitlines() or [f"exit status {answer.returncode}"])[-1]
    raise UserError(
        f"Slurm's {argv[0]} failed ({fault}). See that `scontrol ping` finds the controller, and that the "
        "site file's scheduler settings suit this cluster."
    )
