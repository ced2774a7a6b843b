"""Make untrusted text safe to display."""


def printable(text: str) -> str:
    """Replace control characters with ?, since a terminal would act on them and XML forbids most of them."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
