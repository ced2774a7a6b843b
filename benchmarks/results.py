"""What is measured for a workload, the ratios that follow from it, and its JSON file."""

import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from csrun.errors import UserError

STOCK_PEERS = ("eager", "compile")


class Ratio(NamedTuple):
    """Of csrun's rate to a peer's, over the rounds."""

    median: float
    lowest: float
    highest: float
    peer: str


@dataclass(frozen=True)
class Result:
    machine: str
    rates: dict[str, list[float]]  # samples/s, by contender and round
    peak_bytes: dict[str, int]
    # These come from performance.json, which only a run.py writes.
    compile_seconds: float | None = None
    prediction_error: float | None = None  # the planner's rate over the measured one, less 1
    skipped_token_share: float | None = None

    def ratio_to(self, *peers: str) -> Ratio | None:
        """Compare with the fastest of these peers. Return None if none of them was measured."""
        ratios = []
        for peer in self.rates.keys() & peers:
            rounds = [
                ours / theirs for ours, theirs in zip(self.rates["csrun"], self.rates[peer], strict=True)
            ]
            ratios.append(Ratio(median(rounds), min(rounds), max(rounds), peer))
        return min(ratios, default=None)

    @property
    def speed_up(self) -> Ratio | None:
        return self.ratio_to(*STOCK_PEERS)


def save(result: Result, name: str, folder: Path) -> None:
    (folder / f"{name}.json").write_text(json.dumps(asdict(result), indent=2) + "\n")


def load(names: Iterable[str], folder: Path) -> dict[str, Result]:
    """Return the results that are saved, in the order of `names`."""
    results = {}
    for name in names:
        if (path := folder / f"{name}.json").exists():
            try:
                results[name] = Result(**json.loads(path.read_text()))
            except (TypeError, ValueError) as error:
                raise UserError(f"{path} is not a benchmark result ({error}). Delete it.") from None
    return results


def describe_machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor, cores = named[1] if named else platform.machine(), len(os.sched_getaffinity(0))
    return f"{cores} core(s) of {processor}; Python {platform.python_version()}, torch {version('torch')}"
