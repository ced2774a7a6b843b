"""Each contender's rate as a multiple of the fastest peer's, as an SVG bar chart."""

from collections.abc import Mapping

PANEL, LABELS, BAR, ROW = 420, 140, 220, 20
OURS, THEIRS = "#2f6fb3", "#b4bac4"


def chart(ratios: Mapping[str, Mapping[str, float]]) -> str:
    """`ratios` is by workload, then by contender."""
    height = ROW * (max(map(len, ratios.values())) + 2)
    parts = []
    for number, (workload, bars) in enumerate(ratios.items()):
        scale = BAR / max(bars.values())
        parts.append(f'<g transform="translate({number % 2 * PANEL},{30 + number // 2 * height})">')
        parts.append(f'<text x="{LABELS}" y="14" font-weight="bold">{workload}</text>')
        for row, (name, ratio) in enumerate(bars.items(), start=1):
            colour, y = OURS if name.startswith("csrun") else THEIRS, row * ROW
            parts += [
                f'<text x="{LABELS - 6}" y="{y + 14}" text-anchor="end">{name}</text>',
                f'<rect x="{LABELS}" y="{y + 3}" width="{ratio * scale:.0f}" height="14" fill="{colour}"/>',
                f'<text x="{LABELS + ratio * scale + 5:.0f}" y="{y + 14}">{ratio:.2f}</text>',
            ]
        parts.append("</g>")
    size = f'width="{2 * PANEL}" height="{30 + -(-len(ratios) // 2) * height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
            f'<rect {size} fill="white"/>',
            '<text x="10" y="18" font-size="14">Training rate, as a multiple of the fastest peer\'s</text>',
            *parts,
            "</svg>\n",
        ]
    )
