"""What Slurm starts on a node: the supervisor of the job's container.

The work arrives as JSON in a variable. On srun's command line a lone ":" would split the job, and anyone
could read the job's environment.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from csrun.errors import UserError
from csrun.launch.job.gpus import slurm_gpus
from csrun.launch.job.record import Record
from csrun.launch.job.spec import TERMINATED, Invocation
from csrun.launch.job.supervisor import signals_blocked, supervise
from csrun.launch.nodes.group import NodeGroup, run_in_group
from csrun.launch.nodes.rendezvous import CancelledBeforeStart, Rendezvous, address_in, address_towards
from csrun.launch.schedulers.slurm.client import table

SPEC_VARIABLE = "CSRUN_SLURM_WORK"
RECORD_VARIABLE = "CSRUN_SLURM_RECORD"
_NODE_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")  # a heterogeneous job adds _HET_GROUP_n


@dataclass(frozen=True)
class NodeSpec:
    """A job can wait in the queue through an upgrade, so a new field needs a default."""

    argv: list[str]
    environment: dict[str, str]
    paths: list[str]  # the working directory, then the mounts
    time_limit_sec: int | None
    grace_sec: int
    meeting: dict[str, Any] | None = None
    network: str | None = None
    gpus: int = 0
    through_daemon: bool = False


def main() -> int:
    work, rank = NodeSpec(**json.loads(os.environ[SPEC_VARIABLE])), int(os.environ.get("SLURM_PROCID", 0))
    meeting = Rendezvous(**work.meeting) if work.meeting else None
    if int(os.environ.get("SLURM_LOCALID", 0)) if meeting else rank:  # these tasks only shape the job
        return 0
    name = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
    with signals_blocked():
        record = _record_if_visible()

        def join() -> NodeGroup:
            if record.cancelled:
                raise CancelledBeforeStart(TERMINATED)
            _require([Path(meeting.note).parent] if meeting else [])
            named = meeting and work.network and address_in(work.network)  # a mistake ends every node
            return NodeGroup.join(meeting, rank, name, lambda: named or _address_towards_the_others(name))

        code = run_in_group(join, lambda crew: _run(work, record, crew), work.grace_sec)
        if record.detached and rank == 0:
            record.finish(code)
    return 0 if rank else code  # srun returns the highest, and node 0 speaks for all


def _run(work: NodeSpec, record: Record, crew: NodeGroup) -> int:
    _require(work.paths)
    os.chdir(work.paths[0])
    gpus = slurm_gpus(work.gpus, work.through_daemon) if work.gpus else {}
    if os.environ.get("SLURM_PROCID", "0") == "0":
        record.update(started=time.time())
    request = Invocation(tuple(work.argv), work.environment)
    return supervise(request, work.time_limit_sec, work.grace_sec, crew.variables | gpus, crew.should_stop)


def _address_towards_the_others(name: str) -> str:
    lists = [value for key, value in os.environ.items() if key.startswith(_NODE_LISTS)]
    rows = table(("NodeList", "NodeAddr"), "sinfo", "--all", "--Node", f"--nodes={','.join(lists)}")
    return address_towards([row["NodeAddr"] for row in rows if row["NodeList"] != name])


def _require(paths: Sequence[str | Path]) -> None:
    for path in paths:
        if not os.access(path, os.F_OK):
            raise UserError(
                f"The node {os.uname().nodename} has no {path}. "
                "The working directory and the mounts must lie on a file system that the nodes share."
            )


def _record_if_visible() -> Record:
    with contextlib.suppress(KeyError, OSError, UserError):
        return Record.read(Path(os.environ[RECORD_VARIABLE]))
    return Record("", "slurm")


if __name__ == "__main__":
    sys.exit(main())
