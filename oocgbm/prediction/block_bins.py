"""Holds some features of a few blocks of a store as compactly as they are stored, and unpacks a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.model.forest import Forest
from oocgbm.prediction.sparse_tables import SparseLayout, SparseTable
from oocgbm.prediction.walker import Walker
from oocgbm_kernels.cpu.threads import compiled, run_ranges
from oocgbm_kernels.forest_records import STORED_COLUMN
from oocgbm_kernels.records import ENTRY_BYTES
from oocgbm_storage import Store
from oocgbm_storage.chunks import ChunkPlaces

BYTES_PER_BIN = 2
# An entry is stored in 4 bytes. It takes this many times as much while the entries are sorted by row.
_GROWTH_OF_ENTRIES = 3
_LEAST_ROWS_ON_THE_CPU = 256
_READ_BYTES_PER_STEP = 16


def bytes_to_hold(store: Store, blocks: range, features: np.ndarray) -> np.ndarray:
    """Return the memory that `BlockBins` takes for each of `features`. Those that share a chunk get equal parts."""
    places, rows = store.find_chunks(blocks.start, features), _rows_in(store, blocks)
    sizes = sum(store.chunk_sizes(block)[places.chunks] for block in blocks)
    shares = sizes / np.bincount(places.chunks)[places.chunks]
    bins = np.select(
        [places.stride == 0, _is_in_strip(places)], [shares * _GROWTH_OF_ENTRIES, rows * BYTES_PER_BIN], shares
    )
    return bins + len(blocks) * STORED_COLUMN.itemsize


class BlockBins:
    """The bins of `features` in consecutive `blocks` of one kind, on the walker's device.

    They are the columns that a narrowed `forest` reads in `trees`. If `may_stay_sparse`, there is only one block.
    """

    def __init__(
        self,
        walker: Walker,
        store: Store,
        blocks: range,
        features: np.ndarray,
        forest: Forest,
        trees: range,
        may_stay_sparse: bool,
    ) -> None:
        self._walker, self._block_rows = walker, _rows_in(store, blocks[:1])
        places = store.find_chunks(blocks.start, features)
        dense, sparse = np.flatnonzero(places.stride > 0), np.flatnonzero(places.stride == 0)
        omitted_bins = store.outline().omitted_bin[features].clip(0)
        self._sparse: SparseTable | None = None
        # Dense rows go down trees faster, so a few sparse columns among many dense ones are unpacked too.
        if may_stay_sparse and len(sparse) > len(dense):
            layout = SparseLayout(forest, sparse.astype(np.int32), omitted_bins, dense, trees)
            offsets, rows, bins = store.read_entries(blocks.start, features[sparse])
            arrays = np.zeros(self._block_rows + 1, np.int64), np.empty(len(bins), np.int32), np.empty_like(bins)
            _sort_by_row(offsets, rows, bins, *arrays)
            self._sparse = SparseTable(layout, *arrays)
            features, places, omitted_bins = features[dense], places.take(dense), omitted_bins[dense]
        self._width = len(features)
        self._chunks = walker.send(_read(walker, store, blocks, features, places, omitted_bins))
        self._columns = walker.device.view(self._chunks, (len(blocks), len(features)), STORED_COLUMN)

    def tables(self, first_row: int, rows: int, most_bytes: int) -> Iterator[tuple[Any, slice]]:
        """Unpack `rows` rows from `first_row` on, into tables for the forest of about `most_bytes` each.

        Each table comes with the place of its rows among those asked for.
        """
        least = _LEAST_ROWS_ON_THE_CPU if self._walker.device.is_host else 1
        step = max(most_bytes // (BYTES_PER_BIN * self._width), least) if self._width else rows
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield self._table(first_row + start, first_row + stop), slice(start, stop)

    def _table(self, start: int, stop: int) -> Any:
        bins = self._walker.matrix((self._width, stop - start), np.uint16)
        self._walker.device.forest_kernels.unpack_columns(self._chunks, self._columns, self._block_rows, start, bins)
        return bins.T if self._sparse is None else self._sparse.rows(start, stop)._replace(dense=bins)


def _read(
    walker: Walker, store: Store, blocks: range, features: np.ndarray, places: ChunkPlaces, omitted_bins: np.ndarray
) -> np.ndarray:
    """Return staged bytes that hold the STORED_COLUMN of each block and feature, and then the chunks that they name."""
    # Most of a strip is other features, so those that are wanted are held as columns of 16 bits instead.
    in_strip, is_sparse = _is_in_strip(places), places.stride == 0
    chunks, which = np.unique(places.chunks[~in_strip], return_inverse=True)
    items = np.empty(len(features), np.int64)
    items[~in_strip], items[in_strip] = which, len(chunks) + np.arange(np.count_nonzero(in_strip))
    from_strips, rows = features[in_strip], _rows_in(store, blocks[:1])
    sizes = np.full((len(blocks), len(chunks) + len(from_strips)), rows * BYTES_PER_BIN)
    sizes[:, : len(chunks)] = [store.chunk_sizes(block)[chunks] for block in blocks]
    starts = np.cumsum(np.append(len(blocks) * len(features) * STORED_COLUMN.itemsize, sizes))

    staged = walker.staging(int(starts[-1]))
    columns = np.ndarray((len(blocks), len(features)), STORED_COLUMN, staged)
    columns["offset"] = starts[:-1].reshape(sizes.shape)[:, items] + np.where(
        is_sparse | in_strip, 0, places.first // 8
    )
    columns["entries"] = np.where(is_sparse, sizes[:, items] // ENTRY_BYTES, -1)
    columns["feature"], columns["omitted_bin"] = places.first * is_sparse, omitted_bins
    columns["bits"] = np.where(in_strip, 8 * BYTES_PER_BIN, places.bits)

    def read_items(start: int, stop: int) -> None:
        for index in range(start // sizes.shape[1], (stop - 1) // sizes.shape[1] + 1):
            base = index * sizes.shape[1]
            low, high = max(start - base, 0), min(stop - base, sizes.shape[1])
            if low < (middle := min(high, len(chunks))):
                store.read_chunks(blocks[index], chunks[low:middle], staged[starts[base + low] : starts[base + middle]])
            if (middle := max(low, len(chunks))) < high:
                bins = store.read_feature_bins(blocks[index], from_strips[middle - len(chunks) : high - len(chunks)])
                staged[starts[base + middle] : starts[base + high]] = bins.reshape(-1).view(np.uint8)

    if sizes.size:
        # Threads that shared a block would each read the same strips.
        unit = sizes.shape[1] if len(from_strips) else 1
        steps = len(staged) * unit // (sizes.size * _READ_BYTES_PER_STEP)
        run_ranges(walker.threads, sizes.size // unit, steps, lambda start, stop: read_items(start * unit, stop * unit))
    return staged


def _rows_in(store: Store, blocks: range) -> int:
    return int(store.block_starts[blocks.stop] - store.block_starts[blocks.start])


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
