"""What this process really has of its machine, under affinity masks and control groups."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

PROCESS_BYTES = 2**29  # what Python and torch take before any tensor
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    quotas = [line.split() for line in _limits("", "cpu.max")]
    quotas += map(
        list, zip(_limits("cpu", "cpu.cfs_quota_us"), _limits("cpu", "cpu.cfs_period_us"), strict=True)
    )
    shares = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdecimal()]
    return min([len(os.sched_getaffinity(0)), *shares])


def usable_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def tensor_memory() -> int:
    return max(usable_memory() - PROCESS_BYTES, 0)


def instruction_set() -> str:
    """The features that code built for this processor may use."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next(
        (line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features"))), []
    )
    computing = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "gfni", "asimd", "sve", "bf16", "i8mm")
    return " ".join([platform.machine(), *sorted(name for name in features if name.startswith(computing))])


def _limits(controller: str, name: str) -> Iterator[str]:
    """The setting in our control group and each above it. The controller of version 2 has no name."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            files = (_CGROUPS / controller / folder / name for folder in (group, *group.parents))
            yield from (file.read_text().strip() for file in files if file.exists())
