"""A job's labels, under rules that Kubernetes shares."""

import re
from collections.abc import Iterable

from csrun.errors import UserError

_WORD = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"


def parse_labels(entries: Iterable[str], source: str) -> dict[str, str]:
    """Each entry is `key=value`, or several of those with commas between."""
    labels = {}
    for pair in (pair.strip() for entry in entries for pair in entry.split(",")):
        if not (match := re.fullmatch(f"({_WORD})=({_WORD})", pair)):
            raise UserError(
                f"{source}: {pair[:200]!r} is not a label. Write key=value, each of 1 to 63 letters and "
                "digits, with - _ and . allowed inside."
            )
        labels[match[1]] = match[2]
    return labels
