"""Run Slurm's client programs to submit, query and signal jobs, and parse what they print."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from csrun.errors import UserError
from csrun.launch.job.record import Record
from csrun.launch.job.spec import TERMINATED, TIMED_OUT
from csrun.launch.schedulers.interface import Node, Status

# Other SLURM_* variables describe an earlier job, and srun would treat them as options.
_CLIENT_VARIABLES = {
    *("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "LANG", "TERM", "KRB5CCNAME"),
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"),
    *(
        f"{tool}_{key}"
        for tool in ("SLURM", "SBATCH")
        for key in ("ACCOUNT", "PARTITION", "QOS", "RESERVATION")
    ),
}
_REPLY_TIMEOUT_SEC = 60
Row = dict[str, str]

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
_WORKING = {"idle", "mixed", "allocated", "completing", "planned"}

JOB_FIELDS = ("JobID", "State", "StartTime", "EndTime", "exit_code", "Name", "NodeList", "Reason")
NODE_FIELDS = ("NodeList", "StateLong", "CPUs", "Gres", "GresUsed")


def client_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _CLIENT_VARIABLES}


def run_client(*argv: str, environment: Mapping[str, str] | None = None) -> str:
    """Run one of Slurm's programs and return its output."""
    if not shutil.which(argv[0]):
        raise UserError(
            f"The scheduler is slurm, but {argv[0]} is not on PATH. Use a login node, or load Slurm's module."
        )
    try:
        result = subprocess.run(
            argv,
            env=environment or client_environment() | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_REPLY_TIMEOUT_SEC,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = getattr(error, "strerror", f"no answer in {_REPLY_TIMEOUT_SEC} seconds")
    else:
        if result.returncode == 0:
            return result.stdout
        problem = (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]
    raise UserError(
        f"Slurm's {argv[0]} failed ({problem}). See that `scontrol ping` finds the controller, and that the "
        "site file's scheduler settings suit this cluster."
    )


def query(fields: tuple[str, ...], *argv: str) -> list[Row]:
    """Run squeue or sinfo and return the given fields of each row."""
    columns = ",".join(f"{name}:|" for name in fields)
    return rows_in(run_client(*argv, "--noheader", f"--Format={columns}"), fields)


def job_rows(records: Sequence[Record]) -> list[Row]:
    """Return the jobs' rows by job number, so that a heterogeneous job's first component comes first."""
    names = ",".join(record.id for record in records)
    return query(JOB_FIELDS, "squeue", "--all", "--states=all", "--sort=i", f"--name={names}")


def running_steps() -> dict[str, list[str]]:
    """Return the ids of the running steps by name. A heterogeneous step has several ids."""
    printed = run_client("squeue", "--noheader", "--all", "--steps", "--format=%i %j")
    steps: dict[str, list[str]] = {}
    for number, _, name in (line.partition(" ") for line in printed.splitlines()):
        steps.setdefault(name, []).append(number)
    return steps


def signal_job(record: Record, number: int) -> bool:
    """Send the job a signal. Return False if it is not running."""
    target = running_steps().get(record.id, [])
    if record.detached and not target:  # a single-node job runs in the batch script and has no step
        running = [row["JobID"] for row in job_rows([record]) if row["State"] == "RUNNING"]
        if running:
            target = ["--batch", running[0]]
    if target:
        run_client("scancel", "--quiet", f"--signal={int(number)}", *target)
    return bool(target)


def rows_in(printed: str, fields: tuple[str, ...]) -> list[Row]:
    rows = (line.split("|")[:-1] for line in printed.splitlines())
    return [dict(zip(fields, map(str.strip, row), strict=True)) for row in rows if len(row) == len(fields)]


def status_of(row: Row) -> Status:
    state = row["State"]
    if state in _WAITING:
        return Status(reason=f"Waiting for Slurm: {row['Reason']}" if row["Reason"] != "None" else "")
    started = float(row["StartTime"]) if row["StartTime"].isdecimal() and row["NodeList"] else None
    if state not in _ENDED:
        return Status(started)
    wait_status = int(row["exit_code"]) if row["exit_code"].isdecimal() else 0
    code = 128 + os.WTERMSIG(wait_status) if os.WTERMSIG(wait_status) else os.WEXITSTATUS(wait_status)
    codes = {"COMPLETED": 0, "TIMEOUT": TIMED_OUT, "CANCELLED": TERMINATED}
    reason = "" if state == "COMPLETED" else f"Slurm's job {row['JobID']} ended as {state}"
    return Status(started, float(row["EndTime"]), codes.get(state, code or None), reason)


def node_of(row: Row, gres: str | None) -> Node:
    state = "up" if row["StateLong"].rstrip("+-") in _WORKING else row["StateLong"]
    if not gres:
        return Node(row["NodeList"], state, int(row["CPUs"]))
    return Node(
        row["NodeList"], state, int(row["CPUs"]), count_of(gres, row["Gres"]), count_of(gres, row["GresUsed"])
    )


def count_of(gres: str, listed: str) -> int:
    """Count the resource `name[:type][:count]` in a list such as "gpu:a100:2(S:0-1),cs:1"."""
    wanted = re.sub(r":\d+$", "", gres.split(",")[0]).split(":")
    entries = [entry.split(":") for entry in re.sub(r"\([^)]*\)", "", listed).split(",")]
    matching = [entry for entry in entries if entry[: len(wanted)] == wanted]
    return sum(int(entry[-1]) if entry[-1].isdecimal() else 1 for entry in matching)
