"""Shortens and escapes a user's text, such as column names, for messages and plots."""

import unicodedata
from collections.abc import Sequence

NAME_LENGTH = 40
_MOST_QUOTED_CHARACTERS = 60
_MOST_CLASSES = 10


def quote(text: str) -> str:
    """Quote a user's text for an error message: short, on one line, and without control characters."""
    return repr(text if len(text) <= _MOST_QUOTED_CHARACTERS else text[:_MOST_QUOTED_CHARACTERS] + "...")


def as_label(text: object, most_characters: int = NAME_LENGTH) -> str:
    """Return `text` on one line, with invisible characters escaped. Beyond `most_characters`, its middle is cut."""
    label = str(text)
    if len(label) > most_characters:
        tail = most_characters // 3
        label = f"{label[: most_characters - tail - 1]}…{label[-tail:]}"
    return "".join(
        character if character.isprintable() or unicodedata.category(character) == "Zs" else ascii(character)[1:-1]
        for character in label
    )


def number_classes(classes: Sequence[str]) -> str:
    """Return a text that gives each class's number, such as "0 is no, 1 is yes"."""
    listed = [f"{number} is {text}" for number, text in enumerate(classes[:_MOST_CLASSES])]
    return ", ".join(listed + [f"and {len(classes) - _MOST_CLASSES:,} more"] * (len(classes) > _MOST_CLASSES))
