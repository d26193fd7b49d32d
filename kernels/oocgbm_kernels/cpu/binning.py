"""Column summaries, sample gathers and bin packing on the CPU: the twins of `cuda/binning.cu`.

The kernels see a matrix as flat memory and two strides, so that one compilation serves every memory order. They work on
*patches* of a few rows, which stay in the processor's cache from one column to the next. The indices of inner loops are
unsigned, which spares numba's test for negative ones.
"""

from typing import Any

import numpy as np

from oocgbm_kernels.binning import ZERO_THRESHOLD, BinLayout, ColumnSummary, element_strides
from oocgbm_kernels.cpu.threads import compiled, inlined, run_ranges

_PATCH_ROWS = 64
# Packing takes a patch of this many slots and rows at a time. It is longer, so that it writes runs of each column.
_PACKED_SLOTS, _PACKED_ROWS = 16, 256
# Up to this many edges, comparing a patch with each of them in vector registers beats a binary search.
_MOST_EDGES_TO_COUNT = 32
# With more edges, such comparisons find which of this many equal parts holds a value, and a binary search the rest.
_PARTS = 16
_LEAST_ZERO = -ZERO_THRESHOLD
_JUST_ABOVE_LEAST_ZERO = float(np.nextafter(_LEAST_ZERO, 0))
_JUST_BELOW_LEAST_ZERO = float(np.nextafter(_LEAST_ZERO, -1))

_Matrix = tuple[np.ndarray, int, int]


def _as_matrix(values: np.ndarray) -> _Matrix:
    row_stride, column_stride = element_strides(values)
    extent = (values.shape[0] - 1) * row_stride + (values.shape[1] - 1) * column_stride + 1 if values.size else 0
    cells = np.lib.stride_tricks.as_strided(values, (extent,), (values.itemsize,), writeable=False)
    return cells, row_stride, column_stride


@compiled
def _summarize(
    matrix: _Matrix,
    columns: np.ndarray,
    start: int,
    stop: int,
    first_row: int,
    minimum: np.ndarray,
    maximum: np.ndarray,
    has_nan: np.ndarray,
    checksum: np.ndarray,
) -> None:
    cells, row_stride, column_stride = matrix
    for patch_start in range(start, stop, _PATCH_ROWS):
        for index in range(len(columns)):
            low, high, any_nan, total = minimum[index], maximum[index], has_nan[index], checksum[index]
            column_start = columns[index] * column_stride
            for row in range(patch_start, min(patch_start + _PATCH_ROWS, stop)):
                value = np.float64(cells[np.uint64(column_start + row * row_stride)])
                low = value if value < low else low
                high = value if value > high else high
                any_nan |= value != value
                bits = np.uint64(1) if value != value else np.float64(value).view(np.uint64)
                total += (bits ^ (bits >> np.uint64(32))) * np.uint64(2 * (first_row + row) + 1)
            minimum[index], maximum[index], has_nan[index], checksum[index] = low, high, any_nan, total


@compiled
def _gather(matrix: _Matrix, columns: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    cells, row_stride, column_stride = matrix
    for patch_start in range(0, len(rows), _PATCH_ROWS):
        for index in range(len(columns)):
            for pick in range(patch_start, min(patch_start + _PATCH_ROWS, len(rows))):
                out[index, pick] = cells[np.uint64(rows[pick] * row_stride + columns[index] * column_stride)]


@inlined
def _threshold(edge: float, kind: Any) -> float:
    """Rounds `edge` down to the type `kind`. A value of that type lies in a later bin just if it exceeds the result."""
    edge = _JUST_BELOW_LEAST_ZERO if edge == _LEAST_ZERO else edge
    nearest = kind(edge)
    return np.nextafter(nearest, kind(-np.inf)) if nearest > edge else nearest


@inlined
def _count_parts(values: np.ndarray, rows: int, edges: np.ndarray, part: int, nan_bin: int, bins: np.ndarray) -> None:
    """Sets `bins` to the number of whole parts of `part` edges that lie below each value, or for NaN to `nan_bin`."""
    for row in range(rows):
        bins[row] = nan_bin if values[row] != values[row] else 0
    kind, last = values.dtype.type, len(edges) - 1
    for index in range(part - 1, last, 3 * part):
        low = _threshold(edges[index], kind)
        middle = _threshold(edges[min(index + part, last)], kind)
        high = _threshold(edges[min(index + 2 * part, last)], kind)
        for row in range(rows):
            bins[row] += np.int32(low < values[row]) + (middle < values[row]) + (high < values[row])


@inlined
def _search_parts(
    values: np.ndarray, rows: int, edges: np.ndarray, part: int, nan_bin: int, bins: np.ndarray, spare: np.ndarray
) -> None:
    """Turns the `bins` that `_count_parts` gave into the true ones. `spare` is room for two lines of float64."""
    for row in range(rows):
        spare[0, row] = _JUST_ABOVE_LEAST_ZERO if values[row] == _LEAST_ZERO else values[row]
        bins[row] = min(np.int32(bins[row] * part), np.int32(len(edges) - part))
    # All rows take each step of the search together: no load waits for another, and the comparisons, in a loop of their
    # own, become vector instructions.
    while part > 1:
        half = part // 2
        for row in range(rows):
            spare[1, row] = edges[np.uint64(half - 1) + np.uint32(bins[row])]
        for row in range(rows):
            bins[row] += half if spare[1, row] < spare[0, row] else 0
        part -= half
    for row in range(rows):
        bins[row] = nan_bin if values[row] != values[row] else bins[row]


@inlined
def _join(bins: np.ndarray, count: np.int64, bits: np.int64, length: int, out: np.ndarray, at: int) -> None:
    """Sets `length` items of `out` from `at` on, each to the next `count` of `bins`, which have `bits` bits each."""
    for item in range(length):
        packed = 0
        for row in range(count):
            packed |= bins[np.uint64(count * item + row)] << row * bits
        out[np.uint64(at + item)] = packed


@compiled
def _pack(
    matrix: _Matrix,
    columns: np.ndarray,
    rows: int,
    layout: tuple[np.ndarray, ...],
    out: np.ndarray,
    capacity: int,
    at_row: int,
    first_patch: int,
    stop_patch: int,
) -> None:
    """Bins `matrix` into the columns of `out` from row `at_row` on, for a range of patches.

    Patches start on a whole byte of every column, so the first ones have `lead` earlier rows to keep.
    """
    cells, row_stride, column_stride = matrix
    bits_before, slot_bits, nan_bins, edge_starts, edge_counts, all_edges = layout
    values, bins = np.zeros(_PACKED_ROWS, cells.dtype), np.empty(_PACKED_ROWS, np.int32)
    spare, pairs = np.empty((2, _PACKED_ROWS), np.float64), out.view(np.uint16)
    patches_across = -(-len(columns) // _PACKED_SLOTS)
    for patch in range(first_patch, stop_patch):
        first_slot = patch % patches_across * _PACKED_SLOTS
        patch_start = patch // patches_across * _PACKED_ROWS - at_row % 8
        lead, end = max(-patch_start, 0), min(_PACKED_ROWS, rows - patch_start)
        for slot in range(first_slot, min(first_slot + _PACKED_SLOTS, len(columns))):
            first_cell = (patch_start + lead) * row_stride + columns[slot] * column_stride
            for row in range(end - lead):
                values[np.uint64(lead + row)] = cells[np.uint64(first_cell + row * row_stride)]
            edges = all_edges[edge_starts[slot] : edge_starts[slot] + edge_counts[slot]]
            part = 1 if len(edges) <= _MOST_EDGES_TO_COUNT else -(-len(edges) // _PARTS)
            _count_parts(values, end, edges, part, nan_bins[slot] if part == 1 else 0, bins)
            if part > 1:
                _search_parts(values, end, edges, part, nan_bins[slot], bins, spare)

            bits = np.int64(slot_bits[slot])
            at, length = (bits_before[slot] * capacity + (at_row + patch_start) * bits) >> 3, (end * bits + 7) >> 3
            for row in range(lead):
                bit = 8 * at + row * bits
                bins[row] = pairs[bit >> 4] >> (bit & 15) & (1 << bits) - 1
            for row in range(end, (end + 7) & -8):
                bins[row] = 0
            # Each call is inlined with its constants. For Python integers, numba would also compile `_join` anew.
            if bits == 16:
                _join(bins, np.int64(1), np.int64(16), end, pairs, at >> 1)
            elif bits == 8:
                _join(bins, np.int64(1), np.int64(8), length, out, at)
            elif bits == 4:
                _join(bins, np.int64(2), np.int64(4), length, out, at)
            elif bits == 2:
                _join(bins, np.int64(4), np.int64(2), length, out, at)
            else:
                _join(bins, np.int64(8), np.int64(1), length, out, at)


class CpuPacker:
    """The `binning.Packer` for NumPy arrays."""

    def __init__(self, layout: BinLayout, capacity: int, threads: int) -> None:
        self._layout, self._capacity, self._threads = layout, capacity, threads
        self._buffers = [np.zeros(layout.row_bits * capacity // 8, np.uint8) for _ in range(2)]

    def pack(self, values: np.ndarray, columns: np.ndarray, at_row: int) -> None:
        arguments = (_as_matrix(values), columns, len(values), self._layout.arrays(), self._buffers[0], self._capacity)
        run_ranges(
            self._threads,
            -(-(at_row % 8 + len(values)) // _PACKED_ROWS) * -(-len(columns) // _PACKED_SLOTS),
            min(_PACKED_ROWS, len(values)) * _PACKED_SLOTS,
            lambda first, stop: _pack(*arguments, at_row, first, stop),
        )

    def fetch(self) -> np.ndarray:
        self._buffers.reverse()
        return self._buffers[1]


class CpuBinner:
    """The `binning.Binner` for NumPy arrays."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def summarize(self, values: np.ndarray, columns: np.ndarray, first_row: int) -> ColumnSummary:
        matrix = _as_matrix(values)
        total = ColumnSummary.of_no_rows(len(columns))

        def summarize_range(picked: np.ndarray, start: int, stop: int) -> ColumnSummary:
            part = ColumnSummary.of_no_rows(len(picked))
            _summarize(matrix, picked, start, stop, first_row, part.minimum, part.maximum, part.has_nan, part.checksum)
            return part

        def add_columns(first: int, stop: int) -> None:
            total.add(summarize_range(columns[first:stop], 0, len(values)), slice(first, stop))

        if len(columns) > len(values):
            run_ranges(self._threads, len(columns), len(values), add_columns)
        else:
            for part in run_ranges(self._threads, len(values), len(columns), lambda *r: summarize_range(columns, *r)):
                total.add(part)
        return total

    def gather(self, values: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        matrix = _as_matrix(values)
        out = np.empty((len(columns), len(rows)), values.dtype)
        run_ranges(
            self._threads,
            len(columns),
            len(rows),
            lambda first, stop: _gather(matrix, columns[first:stop], rows, out[first:stop]),
        )
        return out

    def packer(self, layout: BinLayout, capacity: int) -> CpuPacker:
        return CpuPacker(layout, capacity, self._threads)
