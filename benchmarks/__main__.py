"""Measure csrun and stock PyTorch on the same workloads. Run it on an idle machine."""

import argparse
import math
import shlex
import signal
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks import contenders, measure, results, text
from benchmarks.chart import chart
from benchmarks.data import FASHION_MNIST
from benchmarks.job import ROOT
from benchmarks.table import table
from benchmarks.workloads import WORKLOADS
from csrun.errors import UserError


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    for flag, nargs, names in (("--workloads", "+", list(WORKLOADS)), ("--peers", "*", contenders.PEERS)):
        add(
            flag, nargs=nargs, choices=names, default=names, metavar="NAME", help=f"any of {', '.join(names)}"
        )
    add("--rounds", type=int, default=5, help="the most turns for each contender (default: 5)")
    add("--seconds", type=float, default=0.8, help="the shortest turn (default: 0.8)")
    add("--command-rounds", type=int, default=1, help="rounds of bert_dynamic's whole commands (default: 1)")
    add("--results", type=Path, default=Path("build/bench"), metavar="DIR", help="default: build/bench")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--report-only", action="store_true", help="make the table and the chart from the saved results")
    instead("--prepare", type=Path, metavar="DIR", help="write each workload's files, and print its commands")
    options = parser.parse_args()
    if min(options.rounds, options.command_rounds) < 1 or not 0 < options.seconds < math.inf:
        parser.error("--rounds, --command-rounds and --seconds must be above 0")
    return options


def check_inputs(names: list[str]) -> list[text.Text]:
    """Fail now, and not minutes into the run, if something is missing. Return the texts if any are needed."""
    if not find_spec("transformers"):
        raise UserError("The benchmark needs transformers. Install it with `pip install -e '.[hf]'`.")
    sources = {WORKLOADS[name].source for name in names}
    if "fashion-mnist" in sources and not FASHION_MNIST.is_dir():
        raise UserError(
            f"fc_mnist needs {FASHION_MNIST}. Install it with `apt-get install dataset-fashion-mnist`."
        )
    return text.tokenize() if "fortunes" in sources else []


def prepare(names: list[str], parent: Path) -> None:
    texts = check_inputs(names)
    for name in names:
        folder = parent.absolute() / name
        contenders.prepare(name, texts, folder)
        print(f"cd {shlex.quote(str(folder))} && export PYTHONPATH={shlex.quote(str(ROOT))}")
        for contender in ("csrun", *WORKLOADS[name].peers):
            print(shlex.join(contenders.command(name, contender)))


def measure_workload(name: str, texts: list[text.Text], options: argparse.Namespace) -> results.Result:
    peers = [peer for peer in WORKLOADS[name].peers if peer in options.peers]
    with tempfile.TemporaryDirectory(prefix="csrun-bench-") as temporary:
        folder = Path(temporary)
        contenders.prepare(name, texts, folder)
        if WORKLOADS[name].command_steps:
            return measure.whole_commands(name, peers, folder, options.command_rounds)
        return measure.in_turns(name, peers, folder, options.rounds, options.seconds)


def measure_all(options: argparse.Namespace) -> list[str]:
    """Save each result as it comes, and return the workloads that failed."""
    texts, failed = check_inputs(options.workloads), []
    options.results.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(options.workloads):
        start = time.monotonic()
        try:
            results.save(measure_workload(name, texts, options), name, options.results)
            print(f"{name} took {time.monotonic() - start:.0f} s.", file=sys.stderr)
        except UserError as error:
            print(f"{name} failed:\n{error}", file=sys.stderr)
            failed.append(name)
    return failed


def report(folder: Path) -> None:
    if not (saved := results.load(WORKLOADS, folder)):
        raise UserError(f"There are no results in {folder}. Measure a workload, or name another --results.")
    (folder / "table.md").write_text(table(saved))
    groups: dict[str, dict[str, results.Ratio]] = {}
    for name, result in saved.items():
        if result.speed_up:
            heading = "Real text, padded" if WORKLOADS[name].source == "fortunes" else "No padding"
            groups.setdefault(heading, {})[name] = result.speed_up
    if groups:
        (folder / "speed.svg").write_text(chart(groups))
    print(*sorted({result.machine for result in saved.values()}), "", table(saved), sep="\n")
    print(f"The results, table.md and speed.svg are in {folder}.")


def main() -> None:
    options = read_flags()
    try:
        if options.prepare:
            prepare(options.workloads, options.prepare)
            return
        failed = [] if options.report_only else measure_all(options)
        report(options.results)
    except (UserError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The results of finished workloads are saved.")
    if failed:
        sys.exit(f"Failed, so not updated in the table: {', '.join(failed)}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or paused contenders would be left behind
    main()
