"""Turns bins into packed columns, and packed columns into entries.

Packed columns are uint8 [features, bytes], of features of one width. They keep to the grid of the row segment: row r
lies at bit `r * bits % 8` of a byte. So the first byte may start with bits of earlier rows, which mean nothing.
"""

import functools
from collections.abc import Iterator

import numpy as np

from oocgbm_storage.files import MOST_BUFFERS
from oocgbm_storage.layout import ceil_divide

# NumPy is fastest on arrays that fit the processor's cache.
_STEP_BYTES = 256 << 10
# Copying this much costs more than giving it to a system call as a buffer of its own.
_LONG_COLUMN_BYTES = 8 << 10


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
    packed: np.ndarray, rows: range, bits: int, features: np.ndarray, omitted_bins: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the cells of `packed`, which holds `rows` of `features`, that are not their feature's omitted bin.

    They come in order, a few at a time, as each one's feature, row and bin.
    """
    units = packed.view("<u2") if bits == 16 else packed
    rows_per_unit, top = max(8 // bits, 1), (1 << bits) - 1
    blanks = (omitted_bins * (np.iinfo(units.dtype).max // top)).astype(units.dtype)
    step, lead = max(_STEP_BYTES // packed.shape[1], 1), rows.start % rows_per_unit
    for first in range(0, len(units), step):
        # A cell that has the omitted bin becomes zero, and so do the bits of other rows.
        changes = units[first : first + step] ^ blanks[first : first + step, None]
        if rows_per_unit > 1:
            changes[:, 0] &= 255 << lead * bits & 255
            changes[:, -1] &= 255 >> -rows.stop % rows_per_unit * bits
        cells = np.flatnonzero(changes != 0)
        bins = changes.reshape(-1)[cells]
        if rows_per_unit > 1:
            bins = _unpacked_bytes(bits).take(bins).view(np.uint8)
            found = np.flatnonzero(bins != 0)
            cells, bins = cells[found // rows_per_unit] * rows_per_unit | found & rows_per_unit - 1, bins[found]
        starts = np.arange(len(changes)) * units.shape[1] * rows_per_unit
        counts = np.diff(cells.searchsorted(starts), append=len(cells))
        cells -= np.repeat(starts + lead - rows.start, counts)
        bins ^= np.repeat(omitted_bins[first : first + step].astype(bins.dtype), counts)
        yield np.repeat(features[first : first + step], counts), cells, bins


@functools.cache
def _unpacked_bytes(bits: int) -> np.ndarray:
    """Return, for each value of a byte, an integer whose bytes are the bins of `bits` bits that it holds."""
    bins = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return bins.astype(np.uint8).view(f"u{8 // bits}").reshape(-1)


def write_steps(packed: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yield the bytes of `packed` in order, as the buffers of a few calls of `OpenFile.write_all`.

    Threads that made a call for each column would spend their time passing the GIL around.
    """
    if packed.flags.c_contiguous:
        yield [packed.reshape(-1)]
    elif packed.shape[1] >= _LONG_COLUMN_BYTES and packed[0].flags.c_contiguous:
        yield from (list(packed[first : first + MOST_BUFFERS]) for first in range(0, len(packed), MOST_BUFFERS))
    else:
        step = max(_STEP_BYTES // packed.shape[1], 1)
        yield from ([packed[first : first + step].flatten()] for first in range(0, len(packed), step))
