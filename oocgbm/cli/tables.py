"""Plain-text tables for standard output."""

import sys

from rich.cells import cell_len, set_cell_size


def format_table(rows: list[list[str]]) -> str:
    """Format `rows` of cells as left-aligned columns. The caller must escape control characters, with `as_label`."""
    # What the output cannot encode is spelt out first, so that the widths allow for it.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    rows = [[cell.encode(encoding, "backslashreplace").decode(encoding) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)
