"""HTML in which a string is text unless it is marked as markup, and the ways that figures are written."""

import math
from collections.abc import Iterable, Sequence

from csrun.results.labels import escaped, stage_colour

_UNITS = {  # by the least time that is given in each
    7200: (3600, "h"),
    300: (60, "min"),
    1: (1, "s"),
    1e-3: (1e-3, "ms"),
    -math.inf: (1e-6, "\N{MICRO SIGN}s"),
}


class Markup(str):
    pass


def tag(name: str, *children: str | None, **attributes: object) -> Markup:
    """`name` may have classes, as in "p.note". In an attribute's name, _ stands for -."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(
        f' {key.replace("_", "-")}="{escaped(str(value))}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


def joined(parts: Iterable[str | None]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escaped(part) for part in parts if part))


def prose(text: str) -> Markup:
    """With `backticks` as code."""
    return joined(tag("code", part) if n % 2 else part for n, part in enumerate(text.split("`")))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div.scrolls", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body))


def swatch(stage: int) -> Markup:
    return tag("i.swatch", style=f"background:{stage_colour(stage)}")


def dotted(name: str) -> Markup:
    """A layer's name, which may break after its dots."""
    return Markup(escaped(name).replace(".", ".<wbr>"))


def number(value: float) -> str:
    return f"{value:,.0f}" if 999.9 <= abs(value) < 1e12 else f"{value:#.4g}"


def duration(seconds: float, in_unit_of: float = 0) -> str:
    size, unit = next(unit for least, unit in _UNITS.items() if (in_unit_of or seconds) >= least)
    return f"{float(f'{seconds / size:.3g}'):,g} {unit}"
