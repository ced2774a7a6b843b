"""The speed-ups as an SVG bar chart, for the README."""

from collections.abc import Mapping

from benchmarks.results import Ratio

WIDTH, LEFT, PLOT, TOP, ROW = 720, 160, 400, 64, 24
BAR, INK, FAINT = "#7fb0e0", "#1f2933", "#616e7c"
TITLE = "csrun's training speed, as a multiple of stock PyTorch's"
SUBTITLE = "Each bar is the median against the fastest stock peer measured. Its line spans the rounds."
PEER_NAMES = {"eager": "eager", "compile": "torch.compile"}


def chart(groups: Mapping[str, Mapping[str, Ratio]]) -> str:
    """`groups` has the speed-ups by heading, then by workload."""
    scale = PLOT / max(1, *(ratio.highest for bars in groups.values() for ratio in bars.values()))
    one = round(LEFT + scale)  # the x of a ratio of 1
    parts, y = [], TOP
    for heading, bars in groups.items():
        parts.append(f'<text x="16" y="{y + 16}" font-weight="bold">{heading}</text>')
        y += ROW
        first_y = y
        for name, ratio in bars.items():
            parts += _bar(name, ratio, y, scale)
            y += ROW
        parts.append(f'<path d="M{one} {first_y}V{y}" stroke="{INK}" stroke-dasharray="3"/>')
    size = f'width="{WIDTH}" height="{y + 32}"'
    font = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
            f'<rect {size} fill="white"/>',
            f'<text x="16" y="28" font-size="16" font-weight="bold">{TITLE}</text>',
            f'<text x="16" y="48" fill="{FAINT}">{SUBTITLE}</text>',
            *parts,
            f'<text x="{one}" y="{y + 18}" text-anchor="middle" fill="{FAINT}">PyTorch = 1</text>',
            "</svg>\n",
        ]
    )


def _bar(name: str, ratio: Ratio, y: int, scale: float) -> list[str]:
    low, high = LEFT + ratio.lowest * scale, LEFT + ratio.highest * scale
    label_x = max(high, LEFT + scale) + 8  # clear of the spread and of the line at 1
    return [
        f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{name}</text>',
        f'<rect x="{LEFT}" y="{y + 3}" width="{ratio.median * scale:.0f}" height="18" fill="{BAR}"/>',
        f'<path d="M{low:.0f} {y + 12}H{high:.0f}" stroke="{INK}"/>',
        f'<text x="{label_x:.0f}" y="{y + 16}"><tspan font-weight="bold">{ratio.median:.2f}x</tspan>'
        f'<tspan dx="5" fill="{FAINT}">{PEER_NAMES[ratio.peer]}</tspan></text>',
    ]
