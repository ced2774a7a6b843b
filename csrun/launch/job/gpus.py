"""Which NVIDIA GPUs a job uses. A runtime shows it all of them, and CUDA_VISIBLE_DEVICES picks its own."""

import os
from pathlib import Path

from csrun.errors import UserError

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
# A fixed list, since the request may be built on a login node that has none.
DEVICE_FILES = (
    *(f"/dev/nvidia{name}" for name in ("ctl", "-uvm", "-uvm-tools", "-modeset", "-caps")),
    *(f"/dev/nvidia{number}" for number in range(16)),
)


def local_gpus(count: int, devices: Path = Path("/dev")) -> dict[str, str]:
    """The variables for the first `count` of those that the caller may use."""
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
    return _choosing(usable[:count])


def slurm_gpus(count: int, through_daemon: bool) -> dict[str, str]:
    """Slurm may renumber a job's GPUs from 0, but a daemon's container sees the whole node's."""
    chosen = os.environ.get(VISIBLE_VARIABLE)
    if chosen and through_daemon:
        by_node = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS") or chosen
        return _choosing(by_node.split(",")[:count]) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if not chosen:
        raise UserError(
            f"Slurm set no {VISIBLE_VARIABLE} on {os.uname().nodename}, so the job has no GPU. "
            "gres.conf must name each one's device file."
        )
    return _choosing(chosen.split(",")[:count])


def _choosing(names: list[str]) -> dict[str, str]:
    order = {name: value for name, value in os.environ.items() if name == "CUDA_DEVICE_ORDER"}
    return {VISIBLE_VARIABLE: ",".join(names), **order}
