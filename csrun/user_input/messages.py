"""Parts of messages about what users typed: suggestions for mistyped names, and safe quoting."""

import difflib
from collections.abc import Collection, Iterable


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest known name, or "" if none is near."""
    names = {_normalize(name): name for name in reversed(list(known))}
    nearest = difflib.get_close_matches(_normalize(word), names, n=1)
    return f" Did you mean {names[nearest[0]]}?" if nearest else ""


def unknown_key_hint(key: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the nearest known key, or lists them all. It starts with a space."""
    return did_you_mean(key, known) or f" The keys here are: {', '.join(known)}."


def printable(text: str) -> str:
    """Replace control characters with ?, since a terminal would act on them and XML forbids most of them."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def first_line(error: Exception) -> str:
    """Return the cause in a library's error, without the advice that follows it."""
    return str(error).strip().partition("\n")[0]


def _normalize(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()
