"""Choose a job's NVIDIA GPUs. The container can see all GPUs, and CUDA_VISIBLE_DEVICES selects the job's."""

import os
from pathlib import Path

from csrun.errors import UserError

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
# The list is fixed because the request may be built on a login node that has no GPUs.
DEVICE_FILES = (
    *(f"/dev/nvidia{name}" for name in ("ctl", "-uvm", "-uvm-tools", "-modeset", "-caps")),
    *(f"/dev/nvidia{number}" for number in range(16)),
)


def local_gpus(count: int, devices: Path = Path("/dev")) -> dict[str, str]:
    """Return the variables that select the first `count` GPUs that the caller may use."""
    if count == 0:
        return {}
    present = [str(number) for number, _ in enumerate(devices.glob("nvidia[0-9]*"))]
    if not present:
        raise UserError(
            f"--gpus is {count}, but {os.uname().nodename} has no NVIDIA GPU (no /dev/nvidia0). "
            "See that `nvidia-smi` lists one, or give --gpus 0."
        )
    chosen = os.environ.get(VISIBLE_VARIABLE)
    usable = present if chosen is None else [word for word in chosen.split(",") if word not in ("", "-1")]
    if count > len(usable):
        limit = f"{os.uname().nodename} has" if chosen is None else f"{VISIBLE_VARIABLE} names"
        raise UserError(f"--gpus is {count}, but {limit} {len(usable)}. Ask for fewer.")
    return _variables_for(usable[:count])


def slurm_gpus(count: int, through_daemon: bool) -> dict[str, str]:
    """Return the variables that select `count` of the GPUs that Slurm assigned to the job.

    Slurm may renumber a job's GPUs from 0. A container started by a Docker daemon runs outside Slurm's
    control and sees all of the node's GPUs, so it needs the node's numbering.
    """
    chosen = os.environ.get(VISIBLE_VARIABLE)
    if chosen and through_daemon:
        by_node = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS") or chosen
        return _variables_for(by_node.split(",")[:count]) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if not chosen:
        raise UserError(
            f"Slurm set no {VISIBLE_VARIABLE} on {os.uname().nodename}, so the job has no GPU. "
            "gres.conf must name each one's device file."
        )
    return _variables_for(chosen.split(",")[:count])


def _variables_for(names: list[str]) -> dict[str, str]:
    order = {name: value for name, value in os.environ.items() if name == "CUDA_DEVICE_ORDER"}
    return {VISIBLE_VARIABLE: ",".join(names), **order}
