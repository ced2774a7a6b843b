"""A small disk that only the commands started through it can see: a tmpfs in a mount namespace."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.missing import give_up

_MOUNT = 'mount -t tmpfs -o "size=$1" small "$0" && echo mounted && cat'


class Disk:
    def __init__(self, holder, mount_point, working_dir):
        self.path = Path(f"/proc/{holder.pid}/root{mount_point}")  # as we see it from outside
        namespaces = ["--target", str(holder.pid), "--user", "--mount", "--preserve-credentials"]
        self.entry = ["nsenter", *namespaces, "env", f"--chdir={working_dir}"]

    def fill(self, leaving=0):
        self.free()
        space = os.statvfs(self.path)
        with contextlib.suppress(OSError), (self.path / "filler").open("wb", buffering=0) as filler:
            filler.write(bytes(max(space.f_bavail * space.f_frsize - leaving, 0)))

    def free(self):
        (self.path / "filler").unlink(missing_ok=True)


@contextlib.contextmanager
def small_disk_at(mount_point, working_dir, size="16m"):
    mount_point.mkdir(parents=True, exist_ok=True)
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, mount_point, size]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            give_up("this machine allows no mount namespace")
        yield Disk(holder, mount_point, working_dir)


@contextlib.contextmanager
def small_disk(folder, mount_point, size="16m"):
    """The folder's jobs find it at `mount_point`."""
    with small_disk_at(mount_point, folder.path, size) as disk:
        folder.entry = disk.entry
        if mount_point == folder.model_dir:
            folder.model_dir = disk.path
        yield disk
