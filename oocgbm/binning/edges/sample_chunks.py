"""The two forms in which sampled rows are kept: a dense matrix, and entries that are ordered by feature."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from oocgbm.binning.edges.sorted_sample import SortedSample
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows, starts_of
from oocgbm_kernels.cpu.threads import compiled

# Returns a chunk's bytes from a start to a stop, as uint8.
ReadBytes = Callable[[int, int], np.ndarray]


@dataclasses.dataclass(slots=True)
class SampleChunk:
    """Picked rows of a range of the features.

    The bytes of a dense chunk are its values, `[features, rows]`. A sparse chunk has these arrays, one after the other:
    where each feature's entries start, their values, their rows, and whether each feature's other rows are NaN.
    """

    first_column: int
    stop_column: int
    keys: np.ndarray
    dtype: np.dtype
    entries: int | None  # None if it is dense
    data: np.ndarray | None  # uint8, or None once spilled
    path: Path | None = None  # of the file that it was spilled to, if that has a name
    offset: int = 0

    @classmethod
    def of_matrix(cls, first_column: int, keys: np.ndarray, values: np.ndarray) -> Self:
        return cls(
            first_column, first_column + len(values), keys, values.dtype, None, values.reshape(-1).view(np.uint8)
        )

    @classmethod
    def of_matrix_if_sparse(cls, first_column: int, keys: np.ndarray, values: np.ndarray) -> Self:
        """Like `of_matrix`, but returns a sparse chunk if that takes less than half the memory."""
        is_listed = values != 0
        chunk = cls(
            first_column, first_column + len(values), keys, values.dtype, int(np.count_nonzero(is_listed)), None
        )
        if 2 * chunk.size > values.nbytes:
            return cls.of_matrix(first_column, keys, values)
        starts, listed, rows, _ = chunk._allocate()
        cells = np.flatnonzero(is_listed)
        starts[:] = cells.searchsorted(np.arange(len(starts)) * len(keys))
        listed[:], rows[:] = values.reshape(-1)[cells], cells % len(keys)
        return chunk

    @classmethod
    def of_rows(cls, keys: np.ndarray, parts: list[SparseRows]) -> Self:
        """Returns a sparse chunk of all `parts`, which have the same `nan_fill`. Their columns are the features."""
        # A label that was read beside the features may have made them float64.
        width, dtype = parts[0].width, np.dtype(np.float32 if all(map(_fits_float32, parts)) else np.float64)
        chunk, row = cls(0, width, keys, dtype, sum(len(part.values) for part in parts), None), 0
        starts, values, rows, nan_fill = chunk._allocate()
        nan_fill[:] = False if parts[0].nan_fill is None else parts[0].nan_fill
        places = np.zeros(width, np.int64)
        for part in parts:
            _count(part.columns, places)
        starts[:] = starts_of(places)
        places[:] = starts[:-1]
        for part in parts:
            _deal(part.starts, part.columns, part.values, row, places, values, rows)
            row += len(part)
        return chunk

    @classmethod
    def of_columns(cls, first_column: int, keys: np.ndarray, columns: SparseColumns) -> Self:
        chunk = cls(first_column, first_column + columns.width, keys, columns.values.dtype, len(columns.values), None)
        starts, values, rows, _ = chunk._allocate()
        starts[:], values[:], rows[:] = columns.starts, columns.values, columns.rows
        return chunk

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        keys, dtype = record["keys"].copy(), np.dtype(record["type"])
        first, stop = record["columns"]
        return cls(first, stop, keys, dtype, record["entries"], None, None, record["offset"])

    def to_record(self) -> dict[str, Any]:
        """Returns all but the chunk's bytes, which must have been spilled."""
        columns = [self.first_column, self.stop_column]
        return {
            "columns": columns,
            "keys": self.keys,
            "type": self.dtype.str,
            "entries": self.entries,
            "offset": self.offset,
        }

    @property
    def size(self) -> int:
        return sum(np.dtype(dtype).itemsize * length for dtype, length in self._arrays)

    @property
    def _arrays(self) -> list[tuple[Any, int]]:
        width = self.stop_column - self.first_column
        if self.entries is None:
            return [(self.dtype, width * len(self.keys))]
        return [(np.int64, width + 1), (self.dtype, self.entries), (np.uint32, self.entries), (bool, width)]

    def _allocate(self) -> list[np.ndarray]:
        data = self.data = np.zeros(self.size, np.uint8)
        return [self._read(lambda a, b: data[a:b], array, 0, length) for array, (_, length) in enumerate(self._arrays)]

    def _read(self, read: ReadBytes, array: int, start: int, stop: int) -> np.ndarray:
        """Returns the items `start:stop` of the chunk's array with this number."""
        arrays = [(np.dtype(dtype), length) for dtype, length in self._arrays]
        offset, dtype = sum(dtype.itemsize * length for dtype, length in arrays[:array]), arrays[array][0]
        return read(offset + start * dtype.itemsize, offset + stop * dtype.itemsize).view(dtype)

    def add_lengths(self, read: ReadBytes, limit: np.uint64, lengths: np.ndarray) -> None:
        """Adds to each feature's `lengths` a bound on the values that `copy_into` gives it."""
        some, rows = lengths[self.first_column : self.stop_column], np.count_nonzero(self.keys <= limit)
        some += rows if self.entries is None else np.minimum(np.diff(self._read(read, 0, 0, len(some) + 1)), rows)

    def copy_into(self, read: ReadBytes, limit: np.uint64, sample: SortedSample, first: int) -> None:
        """Adds the rows with keys up to `limit` to `sample`, which has the features from `first` on."""
        low, high = max(first, self.first_column), min(first + len(sample.starts), self.stop_column)
        start, stop, is_kept = low - self.first_column, high - self.first_column, self.keys <= limit
        stops, nans = sample.stops[low - first : high - first], sample.nans[low - first : high - first]
        if self.entries is None:
            values = self._read(read, 0, start * len(is_kept), stop * len(is_kept))
            _copy_cells(values, len(is_kept), np.flatnonzero(is_kept), sample.values, stops)
            return
        starts, nan_fill = self._read(read, 0, start, stop + 1), self._read(read, 3, start, stop)
        values, rows = (self._read(read, array, starts[0], starts[-1]) for array in (1, 2))
        before = stops[nan_fill]
        _copy_entries(starts - starts[0], values, rows, is_kept, sample.values, stops)
        nans[nan_fill] += np.count_nonzero(is_kept) - (stops[nan_fill] - before)


def _fits_float32(rows: SparseRows) -> bool:
    return rows.values.dtype == np.float32 or _are_float32(rows.values)


@compiled
def _are_float32(values: np.ndarray) -> bool:
    differs = False
    for value in values:
        differs |= (np.float32(value) != value) & (value == value)
    return not differs


@compiled
def _count(columns: np.ndarray, counts: np.ndarray) -> None:
    for column in columns:
        counts[np.uint32(column)] += 1


@compiled
def _deal(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    first_row: int,
    places: np.ndarray,
    out_values: np.ndarray,
    out_rows: np.ndarray,
) -> None:
    """Writes each entry of some sparse rows at its column's place, and advances that."""
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            place = places[columns[entry]]
            out_values[place], out_rows[place], places[columns[entry]] = values[entry], first_row + row, place + 1


@compiled
def _copy_cells(values: np.ndarray, rows: int, kept: np.ndarray, out: np.ndarray, stops: np.ndarray) -> None:
    for feature in range(len(stops)):
        source, target = values[feature * rows : (feature + 1) * rows], out[stops[feature] :]
        if len(kept) == rows:
            for row in range(rows):
                target[np.uint64(row)] = source[np.uint64(row)]
        else:
            for row in range(len(kept)):
                target[np.uint64(row)] = source[np.uint64(kept[row])]
        stops[feature] += len(kept)


@compiled
def _copy_entries(
    starts: np.ndarray, values: np.ndarray, rows: np.ndarray, is_kept: np.ndarray, out: np.ndarray, stops: np.ndarray
) -> None:
    for feature in range(len(stops)):
        stop = stops[feature]
        for entry in range(starts[feature], starts[feature + 1]):
            if is_kept[rows[entry]]:
                out[stop] = values[entry]
                stop += 1
        stops[feature] = stop
