"""One workload's results as Markdown, ready for docs/performance.md."""

from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.contenders import CONTENDERS, Peer, Result

HEADINGS = ("Contender", "Samples/s", "Spread", "To fastest peer", "Of peak", "Memory, MB", "Ran as")


def report(results: Mapping[str, Sequence[Result]], peak_samples_per_sec: float) -> str:
    rates, ratios = _medians(results), ratios_to_fastest_peer(results)
    peers = {name: peer for name in results if isinstance(peer := CONTENDERS[name], Peer)}
    fastest = max(peers, key=rates.__getitem__, default=None)
    pipelining = max((name for name in peers if peers[name].pipelined), key=rates.__getitem__, default=None)

    rows = [
        (
            name,
            f"{rates[name]:,.{0 if rates[name] > 1000 else 2}f}",
            _spread([result.samples_per_sec for result in rounds]),
            f"{ratios[name]:.2f}x" if ratios else "-",
            f"{rates[name] / peak_samples_per_sec:.1%}",
            f"{median(result.peak_bytes for result in rounds) / 1e6:,.0f}",
            rounds[-1].plan,
        )
        for name, rounds in results.items()
    ]
    comparisons = [
        f"{ours} runs at {rates[ours] / rates[peer]:.2f} times the rate of {peer}, the fastest {kind}."
        for ours, peer, kind in [
            ("csrun-auto", fastest, "peer"),
            ("csrun-2-stages", pipelining, "pipeline peer"),
        ]
        if peer and ours in rates
    ]
    return "\n".join([*_table(rows), "", *comparisons])


def ratios_to_fastest_peer(results: Mapping[str, Sequence[Result]]) -> dict[str, float]:
    rates = _medians(results)
    fastest = max((rates[name] for name in rates if isinstance(CONTENDERS[name], Peer)), default=None)
    return {name: rate / fastest for name, rate in rates.items()} if fastest else {}


def _medians(results: Mapping[str, Sequence[Result]]) -> dict[str, float]:
    return {name: median(result.samples_per_sec for result in rounds) for name, rounds in results.items()}


def _spread(rates: list[float]) -> str:
    return f"{(max(rates) - min(rates)) / median(rates):.0%}" if len(rates) > 1 else "-"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (HEADINGS, rule, *rows)]
