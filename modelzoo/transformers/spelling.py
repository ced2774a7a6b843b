"""Names in a params file, taken in any letter case."""

from pydantic import BeforeValidator


def any_case(*names: str) -> BeforeValidator:
    """Respell a value as the one of `names` that it matches, or else in lower case."""
    known = {name.lower(): name for name in names}
    return BeforeValidator(
        lambda word: known.get(word.lower(), word.lower()) if isinstance(word, str) else word
    )
