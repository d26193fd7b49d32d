"""Holds some features of one block of a store as compactly as they are stored, and unpacks a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.model.forest import Forest
from oocgbm.prediction.sparse_tables import SparseLayout, SparseTable
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage import Store
from oocgbm_storage.chunks import ChunkPlaces, unpack_dense

_BYTES_PER_BIN = 2
# An entry is stored in 4 bytes. It takes this many times as much while the entries are sorted by row.
_GROWTH_OF_ENTRIES = 3
# Bins are packed, so unpacking starts at a multiple of this many rows.
_ROW_STEP = 8
_LEAST_UNPACKED_ROWS = 256


def bytes_to_hold(store: Store, block: int, features: np.ndarray) -> np.ndarray:
    """Return the memory that `BlockBins` takes for each of `features`. Those that share a chunk get equal parts."""
    places, rows = store.find_chunks(block, features), _rows_in(store, block)
    shares = store.chunk_sizes(block)[places.chunks] / np.bincount(places.chunks)[places.chunks]
    return np.select(
        [places.stride == 0, _is_in_strip(places)], [shares * _GROWTH_OF_ENTRIES, rows * _BYTES_PER_BIN], shares
    )


class BlockBins:
    """The bins of `features` in a block, which are the columns that a narrowed `forest` reads in `trees`."""

    def __init__(self, store: Store, block: int, features: np.ndarray, forest: Forest, trees: slice) -> None:
        places = store.find_chunks(block, features)
        dense, sparse = np.flatnonzero(places.stride > 0), np.flatnonzero(places.stride == 0)
        self._read_dense(store, block, features[dense], places.take(dense))
        self._sparse: SparseTable | None = None
        # Dense rows go down trees faster, so a few sparse columns among many dense ones are unpacked too.
        self._stays_sparse = len(sparse) > len(dense)
        self._unpacked_row_bytes = _BYTES_PER_BIN * len(dense)
        if len(sparse) and not self._stays_sparse:
            self._unpacked_row_bytes += _BYTES_PER_BIN * len(features)
        if len(sparse):
            layout = SparseLayout(
                forest, sparse.astype(np.int32), store.outline().omitted_bin[features].clip(0), dense, trees
            )
            offsets, rows, bins = store.read_entries(block, features[sparse])
            arrays = np.zeros(_rows_in(store, block) + 1, np.int64), np.empty(len(bins), np.int32), np.empty_like(bins)
            _sort_by_row(offsets, rows, bins, *arrays)
            self._sparse = SparseTable(layout, *arrays)

    def _read_dense(self, store: Store, block: int, features: np.ndarray, places: ChunkPlaces) -> None:
        # Most of a strip is other features, so those that are wanted are held as columns of 16 bits instead.
        in_strip = _is_in_strip(places)
        chunks, which = np.unique(places.chunks[~in_strip], return_inverse=True)
        ends = np.append(0, np.cumsum(store.chunk_sizes(block)[chunks]))
        data = np.empty(ends[-1], np.uint8)
        store.read_chunks(block, chunks, data)
        lines = np.flatnonzero(~in_strip)
        self._packed = data, ends[which] + places.first[lines] // 8, places.take(lines), lines
        self._unpacked = store.read_feature_bins(block, features[in_strip]), np.flatnonzero(in_strip)

    def tables(self, first_row: int, rows: int, most_bytes: int) -> Iterator[tuple[Any, int, slice]]:
        """Unpack `rows` rows from `first_row` on, into tables for the forest of about `most_bytes` each.

        Each table comes with its first row that is wanted, and with the place of its rows among those asked for.
        """
        most_rows = most_bytes // self._unpacked_row_bytes if self._unpacked_row_bytes else rows + 2 * _ROW_STEP
        step, end = max(most_rows - most_rows % _ROW_STEP, _LEAST_UNPACKED_ROWS), first_row + rows
        for start in range(first_row - first_row % _ROW_STEP, end, step):
            wanted, stop = max(start, first_row), min(start + step, end)
            yield self._table(start, stop), wanted - start, slice(wanted - first_row, stop - first_row)

    def _table(self, start: int, stop: int) -> np.ndarray | SparseTable:
        (data, offsets, places, lines), (bins, strip_lines) = self._packed, self._unpacked
        if len(lines):
            dense = np.empty((len(lines) + len(strip_lines), stop - start), np.uint16)
            unpack_dense(data, offsets, places._replace(first=start * places.stride.astype(np.int64)), dense, lines)
            dense[strip_lines] = bins[:, start:stop]
        else:
            dense = np.ascontiguousarray(bins[:, start:stop])
        if self._sparse is None:
            return dense.T
        table = self._sparse._replace(starts=self._sparse.starts[start : stop + 1], dense=dense)
        return table if self._stays_sparse else table.as_matrix(0, stop - start)


def _rows_in(store: Store, block: int) -> int:
    return int(store.block_starts[block + 1] - store.block_starts[block])


def _is_in_strip(places: ChunkPlaces) -> np.ndarray:
    return places.stride > places.bits


@compiled
def _sort_by_row(
    offsets: np.ndarray, rows: np.ndarray, bins: np.ndarray, starts: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> None:
    """Turn each column's (`rows`, `bins`) into CSR form. `starts` must be zeros."""
    for row in rows:
        starts[np.int64(row) + 1] += 1
    for row in range(1, len(starts)):
        starts[row] += starts[row - 1]
    free = starts.copy()
    for column in range(len(offsets) - 1):
        for entry in range(offsets[column], offsets[column + 1]):
            place = free[rows[entry]]
            columns[place], values[place] = column, bins[entry]
            free[rows[entry]] = place + 1
