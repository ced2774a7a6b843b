"""Parse the output of squeue and sinfo into job statuses and nodes."""

import os
import re

from csrun.launch.job.spec import TERMINATED, TIMED_OUT
from csrun.launch.schedulers.interface import Node, Status

Row = dict[str, str]

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
_WORKING = {"idle", "mixed", "allocated", "completing", "planned"}

JOB_FIELDS = ("JobID", "State", "StartTime", "EndTime", "exit_code", "Name", "NodeList", "Reason")
NODE_FIELDS = ("NodeList", "StateLong", "CPUs", "Gres", "GresUsed")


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
