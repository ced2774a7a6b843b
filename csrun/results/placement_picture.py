"""placement.svg: the regions on the simulated fabric, coloured by the stage that runs them on this host."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

from csrun.plan.plan import Plan
from csrun.results.labels import escaped, layers_of, plural, short_names, stage_colour
from csrun.wafer.placement import PlacedRegion, Placement

# One unit of the picture is one tile.
_MARGIN, _HEADER, _LEGEND_WIDTH = 32, 112, 290
_INK, _FAINT_INK = "#1c2433", "#5b6678"
_LETTER_WIDTH, _LINE_HEIGHT = 0.61, 1.15  # of a monospaced font, in ems
_FONT_SIZES = (20, 17, 15, 13, 11, 10, 9, 8, 7)
_MAX_LEGEND_STAGES = 8


def draw_placement(plan: Plan, placement: Placement) -> str:
    fabric = placement.fabric
    width, height = fabric.width + _LEGEND_WIDTH + 3 * _MARGIN, fabric.height + _HEADER + _MARGIN
    subtitle = (
        f"{fabric.width} \N{MULTIPLICATION SIGN} {fabric.height} tiles · "
        f"{plural(len(plan.regions), 'region')} · "
        f"{plural(sum(region.parameters for region in plan.regions), 'parameter')} · {plan.mode}"
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" fill="{_INK}">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_MARGIN, 50, 26, f"Placement on a simulated {fabric.name}", 'font-weight="bold"'),
        _text(_MARGIN, 78, 15, subtitle, f'fill="{_FAINT_INK}"'),
        f'<g transform="translate({_MARGIN} {_HEADER})">',
        _fabric(plan, placement),
        f'</g><g transform="translate({fabric.width + 2 * _MARGIN} {_HEADER})">',
        *_legend(plan, placement, short_names(plan)),
        "</g></svg>",
    ]
    return "\n".join(parts)


def draw_fabric(plan: Plan, placement: Placement) -> str:
    """The picture without its title and legend, for the HTML report."""
    box = f"-1 -20 {placement.fabric.width + 2} {placement.fabric.height + 21}"
    return f'<svg viewBox="{box}" fill="{_INK}" role="img">{_fabric(plan, placement)}</svg>'


def _fabric(plan: Plan, placement: Placement) -> str:
    fabric, shown, labels = placement.fabric, placement.regions, short_names(plan)
    if placement.takes_turns:
        shown, labels = (placement.slowest,), ["Weight streaming: each region in turn"]
    sizes = [size for size in _FONT_SIZES if size <= max(11, 100 / len(shown) ** 0.5)]
    parts = [
        '<pattern id="grid" width="10" height="10" patternUnits="userSpaceOnUse">'
        '<path d="M0 0.5H10M0.5 0V10" stroke="white" stroke-opacity="0.22"/></pattern>',
        '<g font-family="DejaVu Sans Mono, Menlo, monospace" text-anchor="middle">',
        *map(_box, shown, plan.stage_of_region),
        f'<rect width="{fabric.width}" height="{fabric.height}" fill="url(#grid)" stroke="{_INK}" '
        'stroke-width="2" pointer-events="none"/>',
        *(_label(region, name, sizes) for region, name in zip(shown, labels, strict=True)),
        *_arrows(shown),
        "</g>",
    ]
    return "\n".join(filter(None, parts))


def _box(region: PlacedRegion, stage: int) -> str:
    tip = f"{region.name}: stage {stage}, {region.tiles:,} tiles, {region.rate:,.0f} simulated samples/s"
    return (
        f'<rect x="{region.x}" y="{region.y}" width="{region.width}" height="{region.height}" '
        f'fill="{stage_colour(stage)}" stroke="white" '
        f'stroke-width="{min(2.5, region.tiles**0.5 / 25):.2f}"><title>{escaped(tip)}</title></rect>'
    )


def _label(region: PlacedRegion, name: str, sizes: list[int]) -> str:
    """Fit the name in its box: rotate it if the box is tall, then shrink it, then drop leading words."""
    words = re.findall(r"[^.]*\.|[^.]+", name)
    orientations = [(0, region.width, region.height)]  # the angle, and the room along and across the text
    if region.height > 1.5 * region.width:
        orientations.append((-90, region.height, region.width))
    for start in range(len(words)):
        shown = words if start == 0 else ["…" + words[start], *words[start + 1 :]]
        for size, (angle, along, across) in product(sizes, orientations):
            letters = int((along - 2 * size) / (size * _LETTER_WIDTH))  # leave room for the arrows
            lines = _wrap(shown, letters)
            if max(map(len, lines)) <= letters and (len(lines) * _LINE_HEIGHT + 1) * size <= across:
                top = size * (0.35 - (len(lines) - 1) * _LINE_HEIGHT / 2)
                texts = [_text(0, top + n * size * _LINE_HEIGHT, size, line) for n, line in enumerate(lines)]
                x, y = region.x + region.width / 2, region.y + region.height / 2
                return f'<g transform="translate({x} {y}) rotate({angle})">{"".join(texts)}</g>'
    return ""


def _wrap(words: list[str], letters: int) -> list[str]:
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1] + word) <= letters:
            lines[-1] += word
        else:
            lines.append(word)
    return lines


def _arrows(regions: Sequence[PlacedRegion]) -> Iterator[str]:
    """An arrow where the samples enter, and one on each edge that they cross."""
    entry = min(regions[0].width / 2, 60)
    yield _arrow(entry, -8, 90, 6)
    yield _text(entry + 12, -7, 12, "samples", 'text-anchor="start"')
    for source, target in pairwise(regions):
        size = min(7, source.tiles**0.5 / 10 + 1, target.tiles**0.5 / 10 + 1)
        if source.y == target.y:
            angle = 0 if target.x > source.x else 180
            yield _arrow(max(source.x, target.x), source.y + source.height / 2, angle, size)
        else:
            left, right = max(source.x, target.x), min(source.x + source.width, target.x + target.width)
            yield _arrow((left + right) / 2, target.y, 90, size)


def _legend(plan: Plan, placement: Placement, names: list[str]) -> Iterator[str]:
    faint = f'fill="{_FAINT_INK}"'
    yield _text(0, 14, 16, f"{plural(plan.num_stages, 'stage')} on this host", 'font-weight="bold"')
    y = 32
    for number, stage in enumerate(plan.stages[:_MAX_LEGEND_STAGES]):
        yield f'<rect y="{y}" width="30" height="30" rx="4" fill="{stage_colour(number)}"/>'
        yield _text(42, y + 12, 14, f"Stage {number} · {plural(stage.num_regions, 'region')}")
        limit = 34 if stage.num_regions == 1 else 16
        yield _text(42, y + 28, 12, layers_of(plan, stage, [_shorten(name, limit) for name in names]), faint)
        y += 42
    if unlisted := plan.stages[_MAX_LEGEND_STAGES:]:
        yield _text(0, y + 10, 13, f"and {len(unlisted):,} more; colours repeat", faint)
        y += 26
    yield _arrow(15, y + 18, 0, 7)
    yield _text(42, y + 23, 14, "Flow of samples")
    slowest = placement.slowest
    bound = "compute" if slowest.rate == slowest.compute_bound_rate else "transmission"
    yield _text(0, y + 78, 16, "Simulated wafer rate", 'font-weight="bold"')
    yield _text(0, y + 108, 22, f"{placement.simulated_samples_per_sec:,.0f} samples/s")
    notes = [
        f"Bound by {bound} in",
        _shorten(names[placement.regions.index(slowest)], 34),
        "",
        "Each region uses the whole wafer." if placement.takes_turns else "A region's area follows its work.",
        "The wafer is a model: no figure",
        "in this picture is measured.",
    ]
    yield from (_text(0, y + 132 + 18 * n, 13, note, faint) for n, note in enumerate(notes) if note)


def _shorten(name: str, letters: int) -> str:
    return name if len(name) <= letters else "…" + name[1 - letters :]


def _arrow(x: float, y: float, angle: int, size: float) -> str:
    return f'<path d="M-.7 -1L.9 0L-.7 1Z" transform="translate({x} {y}) rotate({angle}) scale({size:.1f})"/>'


def _text(x: float, y: float, size: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" font-size="{size}" {attributes}>{escaped(text)}</text>'
