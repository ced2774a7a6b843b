"""Text from elsewhere, made fit to show."""


def printable(text: str) -> str:
    """A terminal would obey a control character, and XML has no way to write most of them."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
