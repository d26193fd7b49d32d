"""Column summaries, sample gathers and bin packing on the CPU: the twins of `cuda/binning.cu`.

The kernels see a matrix as flat memory and two strides, so that one compilation serves every memory order. They work on
*patches* of a few rows, which stay in the processor's cache from one column to the next. The indices of inner loops are
unsigned, which spares numba's test for negative ones.
"""

import numpy as np

from oocgbm_kernels.binning import ZERO_THRESHOLD, BinLayout, ColumnSummary, element_strides
from oocgbm_kernels.cpu.threads import compiled, inlined, run_ranges

_PATCH_ROWS = 64
# Packing takes a patch of this many slots and rows at a time. It is longer, so that it writes runs of each column.
_PACKED_SLOTS, _PACKED_ROWS = 32, 128
# Up to this many edges, comparing a patch with each of them in vector registers beats a binary search.
_MOST_EDGES_TO_COUNT = 32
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


@compiled
def _search(
    values: np.ndarray, count: int, edges: np.ndarray, nan_bin: int, probes: np.ndarray, bins: np.ndarray
) -> None:
    """Sets the first `count` of `bins` to the bins of `values` among many `edges`. `probes` is spare room."""
    # The first two steps of the binary search need only three edges, which stay in registers.
    quarter = (len(edges) + 3) // 4
    third = len(edges) - 3 * quarter  # The last quarter overlaps the third, which is left with this many bins.
    low, middle, high = edges[quarter - 1], edges[2 * quarter - 1], edges[2 * quarter + third - 1]
    for row in range(count):
        value = values[row] = _JUST_ABOVE_LEAST_ZERO if values[row] == _LEAST_ZERO else values[row]
        bins[row] = quarter * (low < value) + quarter * (middle < value) + third * (high < value)
    # All rows take each further step together: no load waits for another, and the comparisons, in a loop of their
    # own, become vector instructions.
    candidates = quarter
    while candidates > 1:
        half = candidates // 2
        for row in range(count):
            probes[row] = edges[np.uint64(half - 1 + bins[row])]
        for row in range(count):
            bins[row] += half if probes[row] < values[row] else 0
        candidates -= half
    for row in range(count):
        bins[row] = nan_bin if values[row] != values[row] else bins[row]


@inlined
def _join(bins: np.ndarray, number: int, count: int, bits: int) -> int:
    """Returns the `count` bins from `count * number` on, of `bits` bits each, packed into one integer."""
    packed = 0
    for row in range(count):
        packed |= bins[np.uint64(count * number + row)] << row * bits
    return packed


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
    bits_before, slot_bits, nan_bins, edge_starts, edge_counts, edges = layout
    values = np.zeros(_PACKED_ROWS, np.float64)
    probes = np.empty(_PACKED_ROWS, np.float64)
    bins = np.empty(_PACKED_ROWS, np.int64)
    pairs, fours = out.view(np.uint16), out.view(np.uint32)
    patches_across = -(-len(columns) // _PACKED_SLOTS)
    for patch in range(first_patch, stop_patch):
        first_slot = patch % patches_across * _PACKED_SLOTS
        patch_start = patch // patches_across * _PACKED_ROWS - at_row % 8
        lead, end = max(-patch_start, 0), min(_PACKED_ROWS, rows - patch_start)
        start, count, octets = patch_start + lead, end - lead, (end + 7) // 8
        for slot in range(first_slot, min(first_slot + _PACKED_SLOTS, len(columns))):
            first_cell = start * row_stride + columns[slot] * column_stride
            for row in range(count):
                values[np.uint64(lead + row)] = cells[np.uint64(first_cell + row * row_stride)]
            first_edge, candidates, nan_bin = edge_starts[slot], np.int64(edge_counts[slot]), nan_bins[slot]
            if candidates <= _MOST_EDGES_TO_COUNT:
                for row in range(end):
                    bins[row] = nan_bin if values[row] != values[row] else 0
                for index in range(first_edge, first_edge + candidates - 1):
                    edge = _JUST_BELOW_LEAST_ZERO if edges[index] == _LEAST_ZERO else edges[index]
                    for row in range(end):
                        bins[row] += edge < values[row]
            else:
                _search(values, end, edges[first_edge : first_edge + candidates], nan_bin, probes, bins)
            bits = np.int64(slot_bits[slot])
            at = (bits_before[slot] * capacity + (at_row + patch_start) * bits) >> 3
            if bits == 16:
                for row in range(lead, end):
                    pairs[np.uint64((at >> 1) + row)] = bins[row]
                continue
            for row in range(lead):
                bins[row] = out[at + row * bits // 8] >> row * bits % 8 & (1 << bits) - 1
            for row in range(end, 8 * octets):
                bins[row] = 0
            if bits == 8:
                for word in range(2 * octets):
                    fours[np.uint64((at >> 2) + word)] = _join(bins, word, 4, 8)
            elif bits == 4:
                for octet in range(octets):
                    fours[np.uint64((at >> 2) + octet)] = _join(bins, octet, 8, 4)
            elif bits == 2:
                for octet in range(octets):
                    pairs[np.uint64((at >> 1) + octet)] = _join(bins, octet, 8, 2)
            else:
                for octet in range(octets):
                    out[np.uint64(at + octet)] = _join(bins, octet, 8, 1)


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
