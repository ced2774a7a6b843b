"""Measure csrun and stock PyTorch on the same workloads. Run it on an idle machine."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import machine
from benchmarks.chart import chart
from benchmarks.contenders import CONTENDERS, Result, Trial
from benchmarks.report import ratios_to_fastest_peer, report
from benchmarks.workloads import WORKLOADS


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for flag, names in (("--workloads", list(WORKLOADS)), ("--contenders", list(CONTENDERS))):
        text = f"any of {', '.join(names)} (default: all)"
        parser.add_argument(flag, nargs="+", choices=names, default=names, metavar="NAME", help=text)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    parser.add_argument("--seconds", type=float, default=6, help="timed training in a turn (default: 6)")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the results as an SVG")
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.seconds < math.inf:
        parser.error("--rounds and --seconds must be above 0")
    return options


def compete(
    workload: str, data_dir: Path, options: argparse.Namespace, scratch: Path
) -> dict[str, list[Result]]:
    """The contenders take turns, so that a machine whose speed drifts treats them alike."""
    results: dict[str, list[Result]] = {name: [] for name in options.contenders}
    for number in range(1, options.rounds + 1):
        for name, earlier in results.items():
            (folder := scratch / name).mkdir(exist_ok=True)
            trial = Trial(workload, data_dir, folder, options.seconds)
            earlier.append(result := CONTENDERS[name].measure(trial, earlier[-1] if earlier else None))
            print(f"round {number}, {name}: {result.samples_per_sec:,.1f} samples/s", file=sys.stderr)
    return results


def main() -> None:
    options = read_flags()
    print(f"Machine: {machine.describe()}")
    ratios = {}
    with tempfile.TemporaryDirectory(prefix="csrun-bench-") as temporary:
        scratch = Path(temporary)
        print(f"Launcher's overhead with bubblewrap: {machine.launcher_overhead(scratch)}")
        peak = machine.peak_flops_per_sec(options.seconds / 3, scratch)
        print(f"Matrix-product peak: {peak / 1e9:,.0f} GFLOP/s", flush=True)
        for name in dict.fromkeys(options.workloads):
            workload = WORKLOADS[name]
            (data := scratch / name / "data").mkdir(parents=True)
            data_dir = workload.provide_data(data)
            results = compete(name, data_dir, options, scratch / name)
            source = "generated files" if data_dir == data else data_dir
            print(f"\n{name}: {options.rounds} round(s) of {options.seconds:g} s; csrun reads {source}\n")
            print(report(results, peak / workload.flops_per_sample), flush=True)
            ratios[name] = ratios_to_fastest_peer(results)
    if options.chart and all(ratios.values()):
        options.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
