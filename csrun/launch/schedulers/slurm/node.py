"""The program that Slurm starts on each node. It supervises the job's container.

Its settings arrive as JSON in an environment variable. On srun's command line, a lone ":" would split the job
into components, and other users could read the job's environment.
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
from csrun.launch.schedulers.slurm.client import query

SPEC_VARIABLE = "CSRUN_SLURM_WORK"
RECORD_VARIABLE = "CSRUN_SLURM_RECORD"
_NODE_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")  # a heterogeneous job adds _HET_GROUP_n


@dataclass(frozen=True)
class NodeSpec:
    """What to run on a node.

    A queued job may start after csrun is upgraded. So do not rename a field, and give a new field a default.
    """

    argv: list[str]
    environment: dict[str, str]
    paths: list[str]  # the working directory, then the mounts
    time_limit_sec: int | None
    grace_sec: int
    meeting: dict[str, Any] | None = None  # the Rendezvous of a multi-node job
    network: str | None = None
    gpus: int = 0
    through_daemon: bool = False  # whether a Docker or Podman daemon starts the container


def main() -> int:
    spec = NodeSpec(**json.loads(os.environ[SPEC_VARIABLE]))
    rendezvous = Rendezvous.from_dict(spec.meeting) if spec.meeting else None
    rank = int(os.environ.get("SLURM_PROCID", 0))
    # A multi-node job runs in the first task of each node, and any other job in the first task overall.
    # The remaining tasks only reserve resources.
    task = int(os.environ.get("SLURM_LOCALID", 0)) if rendezvous else rank
    if task != 0:
        return 0
    name = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
    with signals_blocked():
        record = _record_if_visible()

        def join() -> NodeGroup:
            if record.cancelled:
                raise CancelledBeforeStart(TERMINATED)
            address = None
            if rendezvous:
                _require([Path(rendezvous.address_file).parent])
                if spec.network:  # only node 0 needs the address, but a wrong network must fail every node
                    address = address_in(spec.network)
            return NodeGroup.join(
                rendezvous, rank, name, lambda: address or _address_towards_other_nodes(name)
            )

        code = run_in_group(join, lambda group: _run(spec, record, group), spec.grace_sec)
        if record.detached and rank == 0:
            record.finish(code)
    return code if rank == 0 else 0  # srun returns the highest exit code, which must be node 0's


def _run(spec: NodeSpec, record: Record, group: NodeGroup) -> int:
    _require(spec.paths)
    os.chdir(spec.paths[0])
    gpus = slurm_gpus(spec.gpus, spec.through_daemon) if spec.gpus else {}
    if os.environ.get("SLURM_PROCID", "0") == "0":
        record.update(started=time.time())
    request = Invocation(tuple(spec.argv), spec.environment)
    return supervise(request, spec.time_limit_sec, spec.grace_sec, group.variables | gpus, group.should_stop)


def _address_towards_other_nodes(name: str) -> str:
    lists = [value for key, value in os.environ.items() if key.startswith(_NODE_LISTS)]
    rows = query(("NodeList", "NodeAddr"), "sinfo", "--all", "--Node", f"--nodes={','.join(lists)}")
    return address_towards([row["NodeAddr"] for row in rows if row["NodeList"] != name])


def _require(paths: Sequence[str | Path]) -> None:
    for path in paths:
        if not os.access(path, os.F_OK):
            raise UserError(
                f"The node {os.uname().nodename} has no {path}. "
                "The working directory and the mounts must lie on a file system that the nodes share."
            )


def _record_if_visible() -> Record:
    """Return the job's record, or an unsaved one if this node cannot see the state directory."""
    with contextlib.suppress(KeyError, OSError, UserError):
        return Record.read(Path(os.environ[RECORD_VARIABLE]))
    return Record("", "slurm")


if __name__ == "__main__":
    sys.exit(main())
