"""What Slurm starts on a node: the supervisor of the job's container.

The work arrives as JSON in a variable. On srun's command line a lone ":" would split the job, and anyone
could read the job's environment.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job import Request, exit_code_of
from csrun.launch.record import Record
from csrun.launch.supervisor import signals_held, supervise

WORK_VARIABLE = "CSRUN_SLURM_WORK"
RECORD_VARIABLE = "CSRUN_SLURM_RECORD"


def main() -> int:
    if os.environ.get("SLURM_PROCID", "0") != "0":  # the command runs once; these tasks only shape the job
        return 0
    work = json.loads(os.environ[WORK_VARIABLE])
    with signals_held():
        record = _record_if_visible()
        try:
            code = 143 if record.cancelled else _run(work, record)
        except UserError as error:
            print(error, file=sys.stderr)
            code = 2
        if record.detached:
            record.finish(code)
    return code


def _run(work: dict, record: Record) -> int:
    for path in work["paths"]:
        if not os.access(path, os.F_OK):
            raise UserError(
                f"The node {os.uname().nodename} has no {path}. "
                "The working directory and the mounts must lie on a file system that the nodes share."
            )
    os.chdir(work["paths"][0])
    record.update(started=time.time())
    request = Request(tuple(work["argv"]), work["environment"])
    return exit_code_of(supervise(request, work["time_limit_sec"], work["grace_sec"]))


def _record_if_visible() -> Record:
    with contextlib.suppress(KeyError, OSError, UserError):
        return Record.read(Path(os.environ[RECORD_VARIABLE]))
    return Record("", "slurm")


if __name__ == "__main__":
    sys.exit(main())
