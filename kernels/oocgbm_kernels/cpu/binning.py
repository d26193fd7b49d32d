"""Column summaries, sample gathers and bin packing on the CPU: the twins of `cuda/binning.cu`.

The kernels see a matrix as flat memory and two strides, so that one compilation serves every memory order. They work on
*patches* of a few rows, which stay in the processor's cache from one column to the next. The indices of inner loops are
unsigned, which spares numba's test for negative ones.
"""

import numpy as np

from oocgbm_kernels.binning import (
    GROUP_WORDS,
    PACKED_GROUP_BYTES,
    ZERO_THRESHOLD,
    BinLayout,
    ColumnSummary,
    element_strides,
)
from oocgbm_kernels.cpu.threads import compiled, run_ranges

_PATCH_ROWS = 64
# Up to this many edges, comparing a patch with each of them in vector registers beats a binary search.
_MOST_EDGES_TO_COUNT = 32
_LEAST_ZERO = -ZERO_THRESHOLD
_JUST_ABOVE_LEAST_ZERO = float(np.nextafter(_LEAST_ZERO, 0))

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
def _pack(
    matrix: _Matrix,
    columns: np.ndarray,
    rows: int,
    layout: tuple[np.ndarray, ...],
    words: np.ndarray,
    at_row: int,
    first_patch: int,
    stop_patch: int,
) -> None:
    """Bins `matrix` into `words` from row `at_row` on, for a range of patches: one group of `_PATCH_ROWS` rows each."""
    cells, row_stride, column_stride = matrix
    word_starts, shifts, nan_bins, edge_starts, edge_counts, edges = layout
    values = np.empty(_PATCH_ROWS, np.float64)
    probes = np.empty(_PATCH_ROWS, np.float64)
    bins = np.empty(_PATCH_ROWS, np.int64)
    bits = np.empty(_PATCH_ROWS, np.int64)
    for patch in range(first_patch, stop_patch):
        group, start = patch % len(words), patch // len(words) * _PATCH_ROWS
        count = min(_PATCH_ROWS, rows - start)
        for word in range(GROUP_WORDS):
            for row in range(count):
                bits[row] = 0
            for slot in range(word_starts[group * GROUP_WORDS + word], word_starts[group * GROUP_WORDS + word + 1]):
                first_cell = start * row_stride + columns[slot] * column_stride
                for row in range(count):
                    value = np.float64(cells[np.uint64(first_cell + row * row_stride)])
                    values[row] = _JUST_ABOVE_LEAST_ZERO if value == _LEAST_ZERO else value
                    bins[row] = 0
                first_edge, candidates = edge_starts[slot], np.int64(edge_counts[slot])
                if candidates <= _MOST_EDGES_TO_COUNT:
                    for index in range(first_edge, first_edge + candidates - 1):
                        edge = edges[index]
                        for row in range(count):
                            bins[row] += edge < values[row]
                else:
                    # All rows take each step of the search together: no load waits for another, and the
                    # comparisons, in a loop of their own, become vector instructions.
                    while candidates > 1:
                        half = candidates // 2
                        for row in range(count):
                            probes[row] = edges[np.uint64(first_edge + half - 1 + bins[row])]
                        for row in range(count):
                            bins[row] += half * (probes[row] < values[row])
                        candidates -= half
                nan_bin, shift = nan_bins[slot], shifts[slot]
                for row in range(count):
                    bits[row] |= (nan_bin if values[row] != values[row] else bins[row]) << shift
            for row in range(count):
                words[group, np.uint64(at_row + start + row), word] = bits[row]


class CpuPacker:
    """The `binning.Packer` for NumPy arrays."""

    def __init__(self, layout: BinLayout, capacity: int, threads: int) -> None:
        self._layout = layout
        self._threads = threads
        self._buffers = [np.empty((layout.groups, capacity, PACKED_GROUP_BYTES), np.uint8) for _ in range(2)]

    def pack(self, values: np.ndarray, columns: np.ndarray, at_row: int) -> None:
        matrix, layout, words = _as_matrix(values), self._layout.arrays(), self._buffers[0].view(np.uint32)
        run_ranges(
            self._threads,
            -(-len(values) // _PATCH_ROWS) * len(words),
            min(_PATCH_ROWS, len(values)) * PACKED_GROUP_BYTES,
            lambda first, stop: _pack(matrix, columns, len(values), layout, words, at_row, first, stop),
        )

    def fetch(self, rows: int) -> np.ndarray:
        self._buffers.reverse()
        return np.ascontiguousarray(self._buffers[1][:, :rows])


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
