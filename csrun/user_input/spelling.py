"""Guess what a mistyped name was meant to be."""

import difflib
from collections.abc import Iterable


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest known name, or "" if none is near."""
    names = {_plain(name): name for name in reversed(list(known))}
    nearest = difflib.get_close_matches(_plain(word), names, n=1)
    return f" Did you mean {names[nearest[0]]}?" if nearest else ""


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()
