"""The results as one Markdown table, for docs/performance.md."""

from collections.abc import Mapping
from statistics import median

from benchmarks.results import Ratio, Result

HEADINGS = (
    "Workload",
    "csrun",
    "Eager",
    "Compiled",
    "Speed-up",
    "To packed",
    "Skipped",
    "Prediction",
    "Compile, s",
    "Memory, MB: csrun / eager",
)


def table(results: Mapping[str, Result]) -> str:
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(_row(name, result) for name, result in results.items())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _row(name: str, result: Result) -> list[str]:
    figures = {
        ".0%": result.skipped_token_share,
        "+.0%": result.prediction_error,
        ".0f": result.compile_seconds,
    }
    memory = [
        result.peak_bytes[contender] for contender in ("csrun", "eager") if contender in result.peak_bytes
    ]
    return [
        f"`{name}`",
        *(_rate(result.rates.get(contender)) for contender in ("csrun", "eager", "compile")),
        _ratio(result.speed_up, "**"),
        _ratio(result.ratio_to("packed")),
        *("" if figure is None else format(figure, spec) for spec, figure in figures.items()),
        " / ".join(f"{size / 1e6:,.0f}" for size in memory),
    ]


def _rate(rounds: list[float] | None) -> str:
    if not rounds:
        return ""
    rate = median(rounds)
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:#.3g}"


def _ratio(ratio: Ratio | None, emphasis: str = "") -> str:
    if not ratio:
        return ""
    spread = f" ({ratio.lowest:.2f} to {ratio.highest:.2f})" if ratio.lowest < ratio.highest else ""
    return f"{emphasis}{ratio.median:.2f}x{emphasis}{spread}"
