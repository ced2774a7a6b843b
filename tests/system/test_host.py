import os
from pathlib import Path

import pytest

from csrun.system import host


def own_group(controller):
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            return Path(controller, path.lstrip("/"))
    pytest.skip(f"this machine has no control group for {controller or 'version 2'}")


@pytest.mark.parametrize(
    "files",
    [
        {"": {"cpu.max": "50000 100000", "memory.max": "4096"}},
        {
            "cpu": {"cpu.cfs_quota_us": "50000", "cpu.cfs_period_us": "100000"},
            "memory": {"memory.limit_in_bytes": "4096"},
        },
    ],
)
def test_a_control_group_limits_cores_and_memory(tmp_path, monkeypatch, files):
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    for controller, settings in files.items():
        (folder := tmp_path / own_group(controller)).mkdir(parents=True, exist_ok=True)
        for name, text in settings.items():
            (folder / name).write_text(text + "\n")
    assert (host.usable_cores(), host.usable_memory()) == (1, 4096)


def test_the_affinity_mask_limits_cores():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert host.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, cores)
