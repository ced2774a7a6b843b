"""Run Slurm's client programs."""

import os
import shutil
import subprocess
from collections.abc import Mapping

from csrun.errors import UserError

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
