"""Turns bins into packed columns, and packed columns into entries.

Packed columns are uint8 [features, bytes], of features of one width. They keep to the grid of the row segment: row r
lies at bit `r * bits % 8` of a byte. So the first byte may start with bits of earlier rows, which mean nothing.
"""

from collections.abc import Iterator

import numpy as np

from oocgbm_storage.layout import ceil_divide

# NumPy is fastest on arrays that fit the processor's cache.
_STEP_BYTES = 256 << 10
# Copying this much costs more than a system call.
_LONG_COLUMN_BYTES = 64 << 10


def bytes_of_rows(rows: range, bits: int, origin: int = 0) -> slice:
    """Return the bytes that hold `rows` in packed columns whose first byte holds the row `origin`."""
    skipped = origin * bits // 8
    return slice(rows.start * bits // 8 - skipped, ceil_divide(rows.stop * bits, 8) - skipped)


def pack_columns(bins: np.ndarray, bits: int, first_row: int) -> np.ndarray:
    """Return the integers `bins` [features, rows], which start at `first_row`, as packed columns."""
    if bits >= 8:
        return np.ascontiguousarray(bins, f"<u{bits // 8}").view(np.uint8)
    rows_per_byte = 8 // bits
    lead, rows = first_row % rows_per_byte, bins.shape[1]
    packed = np.empty((len(bins), ceil_divide(lead + rows, rows_per_byte)), np.uint8)
    step = max(_STEP_BYTES // (lead + rows), 1)
    for first in range(0, len(bins), step):
        some = bins[first : first + step]
        cells, width = np.zeros((len(some), packed.shape[1] * rows_per_byte), np.uint8), bits
        cells[:, lead : lead + rows] = some
        while width < 8:
            pairs = cells.view("<u2")
            cells, width = (pairs | pairs >> (8 - width)).astype(np.uint8), 2 * width
        packed[first : first + step] = cells
    return packed


def paste_columns(target: np.ndarray, packed: np.ndarray, rows: range, bits: int) -> None:
    """Copy `packed`, which holds `rows`, into the packed columns `target`, which keep their earlier rows."""
    place = target[:, bytes_of_rows(rows, bits)]
    if earlier := (1 << rows.start * bits % 8) - 1:
        place[:, 0] = place[:, 0] & earlier | packed[:, 0] & (255 - earlier)
        place, packed = place[:, 1:], packed[:, 1:]
    place[:] = packed


def find_entries(
    packed: np.ndarray, rows: range, bits: int, omitted_bins: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the cells of `packed`, which holds `rows`, that are not their column's omitted bin.

    They come a few at a time, as the index of each one's column, its row and its bin.
    """
    units = packed.view("<u2") if bits == 16 else packed
    rows_per_unit, top = max(8 // bits, 1), (1 << bits) - 1
    blanks = (omitted_bins * (np.iinfo(units.dtype).max // top)).astype(units.dtype)
    step = max(_STEP_BYTES // rows_per_unit // units.shape[1], 1)
    for first in range(0, len(units), step):
        some = units[first : first + step]
        columns, places = np.divmod(np.flatnonzero(some != blanks[first : first + step, None]), units.shape[1])
        bins, columns = some[columns, places], columns + first
        places = places * rows_per_unit + (rows.start - rows.start % rows_per_unit)
        if rows_per_unit > 1:
            bins = bins[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & top
            found, within = np.nonzero(bins != omitted_bins[columns, None])
            columns, places, bins = columns[found], places[found] + within, bins[found, within]
            is_inside = (places >= rows.start) & (places < rows.stop)
            columns, places, bins = columns[is_inside], places[is_inside], bins[is_inside]
        yield columns, places, bins


def flat_steps(packed: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the bytes of `packed` in order, as a few contiguous arrays. Only short columns are copied."""
    step = 1 if packed.shape[1] >= _LONG_COLUMN_BYTES else _STEP_BYTES // packed.shape[1]
    step = len(packed) if packed.flags.c_contiguous else step
    for first in range(0, len(packed), step):
        yield np.ascontiguousarray(packed[first : first + step]).reshape(-1)
