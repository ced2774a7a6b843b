"""Run Slurm's client programs: to submit, look up and signal jobs."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from csrun.errors import UserError
from csrun.launch.job.record import Record
from csrun.launch.schedulers.slurm.status import JOB_FIELDS, Row, rows_in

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
_REPLY_TIMEOUT_SEC = 60


def client_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _CLIENT_VARIABLES}


def ask(*argv: str, environment: Mapping[str, str] | None = None) -> str:
    if not shutil.which(argv[0]):
        raise UserError(
            f"The scheduler is slurm, but {argv[0]} is not on PATH. Use a login node, or load Slurm's module."
        )
    try:
        answer = subprocess.run(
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
        if answer.returncode == 0:
            return answer.stdout
        problem = (answer.stderr.strip().splitlines() or [f"exit status {answer.returncode}"])[-1]
    raise UserError(
        f"Slurm's {argv[0]} failed ({problem}). See that `scontrol ping` finds the controller, and that the "
        "site file's scheduler settings suit this cluster."
    )


def table(fields: tuple[str, ...], *argv: str) -> list[Row]:
    """Ask squeue or sinfo for these fields."""
    columns = ",".join(f"{name}:|" for name in fields)
    return rows_in(ask(*argv, "--noheader", f"--Format={columns}"), fields)


def job_rows(records: Sequence[Record]) -> list[Row]:
    """In order of number, so that a heterogeneous job's first part comes before its others."""
    names = ",".join(record.id for record in records)
    return table(JOB_FIELDS, "squeue", "--all", "--states=all", "--sort=i", f"--name={names}")


def running_steps() -> dict[str, list[str]]:
    """The numbers of the running steps, by name. A heterogeneous one has several."""
    printed = ask("squeue", "--noheader", "--all", "--steps", "--format=%i %j")
    steps: dict[str, list[str]] = {}
    for number, _, name in (line.partition(" ") for line in printed.splitlines()):
        steps.setdefault(name, []).append(number)
    return steps


def signal_job(record: Record, number: int) -> bool:
    """Return whether the job was running, and so could get the signal."""
    target = running_steps().get(record.id, [])
    if record.detached and not target:  # on one node, the batch script is the job
        target = [row["JobID"] for row in job_rows([record]) if row["State"] == "RUNNING"][:1]
        target = target and ["--batch", *target]
    if target:
        ask("scancel", "--quiet", f"--signal={int(number)}", *target)
    return bool(target)
