"""Reads the columns of a binary Dataset in batches of bounded size, as the bins that a store's writer takes.

LightGBM shuffles its groups. They are read in the order of their first features, so that a store's tiles are finished
one after another. A batch is many whole columns, or some rows of a long one.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.readers.lightgbm.decoding import PIECE, SOUND, find_cuts, list_entries, pack_pieces
from oocgbm.readers.lightgbm.features import LEFT_OUT
from oocgbm.readers.lightgbm.fields import Damage
from oocgbm.readers.lightgbm.groups import DENSE
from oocgbm.readers.lightgbm.header import Header
from oocgbm.runtime.progress import beat
from oocgbm.runtime.user_text import quote
from oocgbm_storage import FeatureTable
from oocgbm_storage.bin_writer import BinWriter
from oocgbm_storage.feature_runs import expand_ranges
from oocgbm_storage.packing import bytes_of_rows

# The memory that one feature and one listed cell take while they are read, converted and written.
_BYTES_PER_FEATURE, _BYTES_PER_ENTRY = 400, 80
# The writer fills a dense feature's column from a list of cells, at this many bytes a row.
_BYTES_PER_FILLED_ROW = 2
# This many rows fill whole bytes at any width.
_ROW_STEP = 8

# Returns the bytes of the file that are at some offsets and have some sizes, and the place of each among them.
ReadRanges = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Job(NamedTuple):
    """What one batch reads: some `rows` of the columns whose first features are among `features`."""

    features: range
    rows: range
    size: int  # about the bytes that it reads
    entries: range | None = None  # those of a long sparse column that lie in `rows`
    last_row: int = -1  # of the entry before those


class BinBatch(NamedTuple):
    """The bins of some features in some `rows`."""

    rows: range
    packed: list[tuple[np.ndarray, np.ndarray]]  # features of one width, and their packed columns
    listed: np.ndarray  # the other features
    entries: list[np.ndarray]  # the features, rows and bins of their cells outside the commonest bins

    def write_to(self, writer: BinWriter, commonest_bins: np.ndarray) -> None:
        for features, columns in self.packed:
            writer.write_packed(self.rows, features, columns)
        if len(self.listed):
            writer.write_entries(self.rows, *self.entries, features=self.listed, unlisted=commonest_bins)


class Columns:
    """The `columns` of a file, as the bins of `table`. `ranges` are their mappers' values. Threads may share it.

    A dense column of one feature is translated into a packed column. The others become lists of cells.
    """

    def __init__(
        self, header: Header, columns: np.ndarray, ranges: np.ndarray, table: FeatureTable, read: ReadRanges
    ) -> None:
        self._header, self._columns, self._ranges, self._table, self._read = header, columns, ranges, table, read
        self._has_digits = header.version < (3, 0)
        features = np.where(ranges["feature"] == LEFT_OUT, len(table), ranges["feature"])
        firsts = np.minimum.reduceat(features, columns["first_mapper"])
        # The column whose first feature each feature is, or -1. The last item takes the columns that are left out.
        self._column_of = np.full(len(table) + 1, -1, np.int32)
        self._column_of[firsts] = np.arange(len(columns))
        self._is_blank = np.ones(len(table) + 1, bool)  # for features without a column
        self._is_blank[features] = False
        self._is_packed = (columns["entries"] == DENSE) & (columns["mappers"] == 1)
        is_filled = np.append(~table.is_sparse, False)[features]
        self._filled = np.add.reduceat(is_filled, columns["first_mapper"], dtype=np.int32)

    def jobs(self, batch_bytes: int, block_rows: int) -> tuple[int, Iterator[Job]]:
        """Return the total size of the jobs that read every feature once, and those jobs."""
        rows, count, columns = self._header.rows, len(self._table), self._columns
        is_dense = columns["entries"] == DENSE
        cells = np.where(is_dense, rows, columns["entries"])
        stored = cells * (columns["bits"] + 8 * ~is_dense) // 8
        converted = cells * _BYTES_PER_ENTRY + self._filled.astype(np.int64) * rows * _BYTES_PER_FILLED_ROW
        sizes, costs = np.ones(count, np.int64), np.full(count, _BYTES_PER_FEATURE, np.int64)
        costs[self._is_blank[:count] & ~self._table.is_sparse] += rows * _BYTES_PER_FILLED_ROW
        firsts = np.flatnonzero(self._column_of[:count] >= 0)
        own = self._column_of[firsts]
        packed = rows * self._table.bits[firsts].astype(np.int64) // 8
        sizes[firsts] += stored[own]
        costs[firsts] += stored[own] + np.where(self._is_packed[own], packed, converted[own])
        # Costs are capped, so that their sum cannot overflow.
        ends = np.cumsum(costs.clip(max=batch_bytes + 1))

        def cut() -> Iterator[Job]:
            start = 0
            while start < count:
                stop = int(ends.searchsorted((ends[start - 1] if start else 0) + batch_bytes, "right"))
                if stop > start:
                    yield Job(range(start, stop), range(rows), int(sizes[start:stop].sum()))
                else:
                    yield from self._cut_rows(start, int(sizes[start]), batch_bytes, block_rows)
                start = max(stop, start + 1)

        return int(sizes.sum()), cut()

    def _cut_rows(self, feature: int, size: int, batch_bytes: int, block_rows: int) -> Iterator[Job]:
        """Yield the jobs for a `feature` whose column, of `size` bytes, is too long for one batch."""
        rows, number = self._header.rows, self._column_of[feature]
        row_bits = 8 * _BYTES_PER_FILLED_ROW
        if number >= 0 and self._is_packed[number]:
            row_bits = int(self._columns[number]["bits"]) + int(self._table.bits[feature])
        elif number >= 0:
            row_bits += 8 * _BYTES_PER_ENTRY
        step = max(8 * batch_bytes // row_bits, _ROW_STEP)
        step -= step % (block_rows if step > block_rows else _ROW_STEP)
        is_sparse = number >= 0 and self._columns[number]["entries"] != DENSE
        cuts = self._find_cuts(number, step, batch_bytes).tolist() if is_sparse else []
        first_entry, last_row = 0, -1
        for index, start in enumerate(range(0, rows, step)):
            stop = min(start + step, rows)
            job = Job(range(feature, feature + 1), range(start, stop), size * stop // rows - size * start // rows)
            if is_sparse:
                job = job._replace(entries=range(first_entry, max(cuts[index][0], first_entry)), last_row=last_row)
                first_entry, last_row = max((first_entry, last_row), tuple(cuts[index]))
            yield job

    def _find_cuts(self, number: int, step: int, batch_bytes: int) -> np.ndarray:
        """Return `decoding.find_cuts`'s table for a sparse column. A range without entries has (0, -1)."""
        rows, column = self._header.rows, self._columns[number : number + 1]
        cuts, state = np.tile(np.array([0, -1]), (-(-rows // step), 1)), np.zeros(3, np.int64)
        entries = range(column["entries"][0])
        for first in entries[:: (most := max(8 * batch_bytes // (8 + int(column["bits"][0])), 1))]:
            job = Job(range(0), range(rows), 0, entries[first : first + most])
            find_cuts(*self._read_pieces(column, job), first, self._has_digits, step, state, cuts)
            beat()
        return cuts

    def read(self, job: Job) -> BinBatch:
        features, rows = np.arange(job.features.start, job.features.stop), job.rows
        blank, numbers = features[self._is_blank[features]], self._column_of[features]
        features, numbers = features[numbers >= 0], numbers[numbers >= 0]
        is_packed, packed = self._is_packed[numbers], []
        # Columns of one width are read together, which keeps those of 16 bits aligned.
        widths = np.where(is_packed, self._columns["bits"][numbers] << 8 | self._table.bits[features], 0)
        for width in np.unique(widths[is_packed]).tolist():
            chosen, bits = widths == width, width & 255
            buffer, pieces = self._read_pieces(self._columns[numbers[chosen]], job)
            size = bytes_of_rows(rows, bits, rows.start).stop
            columns = np.empty((len(pieces), size + size % 2), np.uint8)
            if (damaged := pack_pieces(buffer, pieces, self._ranges, len(rows), bits, columns)) != SOUND:
                raise self._damage(pieces[damaged])
            packed.append((features[chosen], columns[:, :size]))
        others = self._columns[numbers[~is_packed]]
        listed = self._ranges["feature"][expand_ranges(others["first_mapper"], others["mappers"])]
        return BinBatch(rows, packed, np.sort(np.r_[blank, listed[listed != LEFT_OUT]]), self._list(others, job))

    def _list(self, columns: np.ndarray, job: Job) -> list[np.ndarray]:
        if not len(columns):
            return [np.empty(0, np.int32)] * 3
        buffer, pieces = self._read_pieces(columns, job)
        most = int(np.where(pieces["entries"] == DENSE, len(job.rows), pieces["entries"].clip(max=len(job.rows))).sum())
        entries = [np.empty(most, dtype) for dtype in (np.int32, np.int32, np.uint16)]
        count = list_entries(buffer, pieces, self._ranges, (job.rows.start, job.rows.stop), self._has_digits, *entries)
        if count < 0:
            raise self._damage(pieces[-1 - count])
        return [field[:count] for field in entries]

    def _read_pieces(self, columns: np.ndarray, job: Job) -> tuple[np.ndarray, np.ndarray]:
        """Read the part of each of `columns` that `job` covers. Return the bytes, and a `PIECE` for each column."""
        pieces, bits, is_sparse = np.empty(len(columns), PIECE), columns["bits"], columns["entries"] != DENSE
        for field in ("entries", "bits", "values", "first_mapper", "mappers"):
            pieces[field] = columns[field]
        pieces["last_row"], first = job.last_row, job.rows.start
        gap_bytes = self._header.version.padded(columns["entries"] + 1)  # This is 0 for a dense column.
        read_gaps = gap_bytes
        if job.entries is not None:
            first, pieces["entries"] = job.entries.start, len(job.entries)
            read_gaps = pieces["entries"]
        cells = np.where(is_sparse, pieces["entries"], len(job.rows))
        offsets = np.r_[columns["offset"] + first * is_sparse, columns["offset"] + gap_bytes + first * bits // 8]
        buffer, places = self._read(offsets, np.r_[read_gaps, -(-cells * bits // 8)])
        pieces["gaps_at"], pieces["at"] = places.reshape(2, -1)
        return buffer, pieces

    def _damage(self, piece: np.void) -> Damage:
        name = quote(self._header.names[self._header.used[piece["first_mapper"]]])
        return Damage(f"the column of the feature {name} has a bin or a row that does not exist")
