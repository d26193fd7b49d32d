"""Cuts a sparse table into batches by its entries.

A table that is not stored by row is turned into rows a *window* of many batches at a time, unless binning can take its
columns as they are.
"""

from collections.abc import Iterator

import numpy as np

from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_rows import cut_by_entries, starts_of
from oocgbm.readers.typed.table import rows_to_copy
from oocgbm_kernels.cpu.threads import compiled

# An entry is a column and a value. Its batch is copied, and binning adds its row and its bin.
_BYTES_PER_ENTRY = 24
# While a window is made, each entry also has its old place, and the window before is still held.
_WINDOW_BYTES_PER_ENTRY = 48
# Larger batches are no faster.
_MOST_BATCH_ENTRIES = 1 << 22
_MOST_STRETCHES = 1 << 16


def cut_batches(
    starts: np.ndarray, start: int, stop: int, row_bytes: int, limits: ReadLimits
) -> Iterator[tuple[int, int]]:
    """Cut rows [start, stop) into ranges that fit `limits`, if each row has `row_bytes` beside its entries.

    Row i has the entries from `starts[i]` to `starts[i + 1]`.
    """
    most_entries = min(limits.memory // 4 // _BYTES_PER_ENTRY, _MOST_BATCH_ENTRIES)
    return cut_by_entries(starts, start, stop, min(rows_to_copy(limits, row_bytes), _MOST_BATCH_ENTRIES), most_entries)


def cut_columns(starts: np.ndarray, fields: np.ndarray, rows: int, limits: ReadLimits) -> list[np.ndarray] | None:
    """Cut the `fields` of a CSC matrix into runs that fit `limits`, with any columns that lie between them.

    Return None if they do not ascend, or if a column might not fit, or the arrays that binning keeps for each row.
    """
    fitting = limits.memory // 4 // _BYTES_PER_ENTRY
    if not 0 < rows <= min(fitting, 2**31 - 1) or not len(fields) or (np.diff(fields) <= 0).any():
        return None
    # Each run costs binning some steps for every row.
    most_entries = min(fitting, max(_MOST_BATCH_ENTRIES, rows))
    cuts = [stop for _, stop in cut_by_entries(starts, int(fields[0]), int(fields[-1]) + 1, len(starts), most_entries)]
    return list(filter(len, np.split(fields, fields.searchsorted(cuts))))


class RowCensus:
    """Counts a table's entries in equal stretches of rows, so that windows can be cut without a count for each row."""

    def __init__(self, rows: int) -> None:
        self._shift = (rows // _MOST_STRETCHES).bit_length()
        self._counts = np.zeros((rows >> self._shift) + 1, np.int64)

    def add(self, entry_rows: np.ndarray) -> None:
        _count_stretches(entry_rows, self._shift, self._counts)

    def windows(self, start: int, stop: int, limits: ReadLimits) -> Iterator[tuple[int, int]]:
        """Cut rows [start, stop) into windows that fit `limits`."""
        shift, most_entries = self._shift, limits.memory // _WINDOW_BYTES_PER_ENTRY
        starts = starts_of(self._counts + (1 << shift))  # A row takes about as much memory as an entry.
        for first, last in cut_by_entries(starts, start >> shift, -(-stop >> shift), len(starts), most_entries):
            yield max(first << shift, start), min(last << shift, stop)


@compiled
def _count_stretches(entry_rows: np.ndarray, shift: int, counts: np.ndarray) -> None:
    for row in entry_rows:
        counts[row >> shift] += 1


def rows_of_entries(
    entry_rows: np.ndarray, begins: np.ndarray, ends: np.ndarray, first: int, last: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the entries of rows [first, last) by row, keeping their order. Run i is `entry_rows[begins[i] : ends[i]]`.

    Return where each row starts, and for each entry its place in `entry_rows` and its run.
    """
    counts = np.zeros(last - first, np.int64)
    _deal(entry_rows, begins, ends, first, counts, np.empty(0, np.int64), np.empty(0, np.int32))
    starts = starts_of(counts)
    entries, runs = np.empty(starts[-1], np.int64), np.empty(starts[-1], np.int32)
    _deal(entry_rows, begins, ends, first, starts[:-1].copy(), entries, runs)
    return starts, entries, runs


@compiled
def _deal(
    entry_rows: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    first: int,
    places: np.ndarray,
    entries: np.ndarray,
    runs: np.ndarray,
) -> None:
    """Advance the place of a row, from `first` on, for each of its entries. Write the entry there, if there is room."""
    for run in range(len(begins)):
        for entry in range(begins[run], ends[run]):
            row = entry_rows[entry] - first
            if 0 <= row < len(places):
                if len(entries):
                    entries[places[row]], runs[places[row]] = entry, run
                places[row] += 1
