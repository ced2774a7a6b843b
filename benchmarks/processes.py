"""Run the processes of one job, and watch their memory."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
CSRUN_WSE = (sys.executable, str(ROOT / "bin/csrun_wse"))
CORES = len(os.sched_getaffinity(0))
SAMPLE_SECONDS = 0.5  # a sample walks the job's page tables, on a core that the job could use

_ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # idle compile workers would count as a peer's memory
}


@dataclass(frozen=True)
class Finished:
    stdout: str
    peak_bytes: int
    peak_anonymous_bytes: int  # with shared memory: all that the kernel cannot drop or write to a file


def run_together(commands: Sequence[Sequence[str]], folder: Path) -> Finished:
    """If one command fails, the others are killed and the benchmark ends."""
    with ExitStack() as stack:
        stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
        running = []
        for command in commands:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | _ENVIRONMENT, stdout=stdout, stderr=stderr
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            running.append(process)

        peak = anonymous = 0
        while None in (codes := [process.poll() for process in running]) and not any(codes):
            sizes = sum(
                (_tree_bytes(each.pid) for each in running if each.returncode is None), Counter[str]()
            )
            peak = max(peak, sizes["Pss"])
            anonymous = max(anonymous, sizes["Pss_Anon"] + sizes["Pss_Shmem"])
            time.sleep(SAMPLE_SECONDS)
        stdout.seek(0)
        stderr.seek(0)
        for command, code in zip(commands, codes, strict=True):
            if code:
                sys.exit(f"{stderr.read()}\nExit status {code} from: {shlex.join(command)}")
        return Finished(stdout.read(), peak, anonymous)


def _tree_bytes(pid: int) -> Counter[str]:
    """PSS divides each shared page among its users, so that the sum counts it once."""
    total = Counter[str]()
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(OSError):
                sizes = re.findall(
                    r"(?m)^(Pss\w*): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                )
                total.update({name: 1024 * int(size) for name, size in sizes})
    return total
