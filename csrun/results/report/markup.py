"""Builds HTML with all text escaped, and formats numbers and durations."""

import math
from collections.abc import Iterable, Sequence

from csrun.results.labels import escaped, stage_colour

_UNITS = {  # from this many seconds up: the unit's length and its name
    7200: (3600, "h"),
    300: (60, "min"),
    1: (1, "s"),
    1e-3: (1e-3, "ms"),
    -math.inf: (1e-6, "\N{MICRO SIGN}s"),
}


class Markup(str):
    """A string that is already HTML. Any other string is escaped."""


def tag(name: str, *children: str | None, **attributes: object) -> Markup:
    """Build an element. `name` may include CSS classes, as in "p.note"."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(f' {key}="{escaped(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


def joined(parts: Iterable[str | None]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escaped(part) for part in parts if part))


def prose(text: str) -> Markup:
    """Text in which `backticks` mark code."""
    return joined(tag("code", part) if n % 2 else part for n, part in enumerate(text.split("`")))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div.scrolls", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body))


def swatch(stage: int) -> Markup:
    return tag("i.swatch", style=f"background:{stage_colour(stage)}")


def layer_name(name: str) -> Markup:
    """Let a long name wrap after its dots."""
    return Markup(escaped(name).replace(".", ".<wbr>"))


def number(value: float) -> str:
    return f"{value:,.0f}" if 999.9 <= abs(value) < 1e12 else f"{value:#.4g}"


def duration(seconds: float, in_unit_of: float = 0) -> str:
    size, unit = next(unit for least, unit in _UNITS.items() if (in_unit_of or seconds) >= least)
    return f"{float(f'{seconds / size:.3g}'):,g} {unit}"
