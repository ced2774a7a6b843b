"""Prometheus's text format, for gauges."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Sample(NamedTuple):
    name: str
    labels: Mapping[str, str]
    value: float


def exposition(meanings: Mapping[str, str], samples: Iterable[Sample]) -> bytes:
    lines = {name: [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"] for name, meaning in meanings.items()}
    for name, labels, value in samples:
        pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items())
        lines[name].append(f"{name}{pairs and '{' + pairs + '}'} {_number(value)}")
    return "".join(f"{line}\n" for family in lines.values() for line in family).encode()


def _escaped(text: str) -> str:
    """One byte that is not UTF-8 would make Prometheus drop the whole file."""
    return text.encode(errors="backslashreplace").decode().translate(_ESCAPES)


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else {math.inf: "+Inf", -math.inf: "-Inf"}.get(value, str(value))
