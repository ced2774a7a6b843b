"""Figures that belong to the machine and not to a workload."""

import platform
import re
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.processes import CORES, CSRUN_WSE, run_together

LAUNCHES = 11


def describe() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    return f"{CORES} core(s) of {processor}; Python {platform.python_version()}, torch {version('torch')}"


def peak_flops_per_sec(seconds: float, folder: Path) -> float:
    return float(
        run_together([[sys.executable, "-m", "benchmarks.matmul_peak", str(seconds)]], folder).stdout
    )


def launcher_overhead(folder: Path) -> str:
    (folder / "bubblewrap.yaml").write_text("container: {runtime: bubblewrap}\n")

    def seconds_for(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        return time.perf_counter() - start

    launched = (*CSRUN_WSE, "--admin-defaults=bubblewrap.yaml", "true")
    try:
        added = [seconds_for(*launched) - seconds_for("true") for _ in range(LAUNCHES)]
    except subprocess.CalledProcessError as error:
        return f"not measured ({error.stderr.strip()})"
    return f"{statistics.median(added):.3f} s (median of {LAUNCHES}; {min(added):.3f} to {max(added):.3f})"
