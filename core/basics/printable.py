"""Names and metadata come from strangers, and must not steer a terminal or forge a line of the log."""

import unicodedata


def printable(text: str) -> str:
    """Escape control characters, so that the text prints as one line."""
    if text.isprintable():
        return text
    return text.translate({ord(char): ascii(char)[1:-1] for char in set(text) if not _is_harmless(char)})


def _is_harmless(char: str) -> bool:
    return char.isprintable() or unicodedata.category(char) == "Zs"  # such as the wide space of Japanese names
