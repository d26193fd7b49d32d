"""Plain-text tables for standard output."""

import sys

from rich.cells import cell_len


def format_table(rows: list[list[str]]) -> str:
    """Return the rows as lines of left-aligned columns."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )


def one_line(text: str, most_characters: int | None = None) -> str:
    """Return a user's text as one safe line: shortened, with control and unencodable characters escaped."""
    if most_characters is not None and len(text) > most_characters:
        text = text[: most_characters - 3] + "..."
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
