"""The record of the rows that binning skipped: a bit for each row of a row segment's input."""

import itertools

import numpy as np

from oocgbm_storage.array_reader import ArrayReader
from oocgbm_storage.array_writer import ArrayWriter
from oocgbm_storage.layout import column_layout
from oocgbm_storage.manifest import ArrayEntry
from oocgbm_storage.store import Store, overlaps
from oocgbm_storage.transaction import Transaction


class SkipWriter:
    """Writes a bit for each input row, set if the row was skipped. The flags come in order, any number at a time."""

    def __init__(self, transaction: Transaction, input_rows: int, block_rows: int) -> None:
        self.input_rows, self.rows_written, self.rows_skipped = input_rows, 0, 0
        self._array = ArrayWriter(transaction, "column", column_layout("uint8", (-(-input_rows // 8),), block_rows))
        self._pending = np.empty(0, bool)  # the flags of an unfinished byte

    def add(self, flags: np.ndarray) -> None:
        first_byte = self.rows_written // 8
        self.rows_written += len(flags)
        self.rows_skipped += int(np.count_nonzero(flags))
        flags = np.concatenate([self._pending, flags])
        ready = len(flags) if self.rows_written == self.input_rows else len(flags) // 8 * 8
        self._pending = flags[ready:]
        if ready:
            self._array.write(first_byte, 0, np.packbits(flags[:ready], bitorder="little").reshape(1, -1, 1))

    def finish(self) -> ArrayEntry:
        return self._array.finish()


class SkipReader:
    """Reads which input rows were skipped, across all of a store's row segments. It can be pickled.

    Attributes:
        input_rows: The number of the store's rows, plus those that it records as skipped.
        is_complete: Whether every row segment has a record. One without counts as having skipped nothing.
    """

    def __init__(self, store: Store) -> None:
        segments = store.manifest.row_segments
        self._store = store
        self._starts = list(itertools.accumulate((s.input_rows or s.rows for s in segments), initial=0))
        self._arrays = [ArrayReader(store.folder, s.skipped) if s.skipped else None for s in segments]
        self.input_rows = self._starts[-1]
        self.is_complete = all(segment.input_rows is not None for segment in segments)

    def __reduce__(self) -> tuple[type["SkipReader"], tuple[Store]]:
        return SkipReader, (self._store,)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a bool for each of the input's rows [start, stop), which is true if the row was skipped."""
        flags = np.zeros(stop - start, bool)
        for segment, row, share in overlaps(self._starts, start, stop):
            if (array := self._arrays[segment]) is not None:
                byte, bit = divmod(row, 8)
                bits = bit + share.stop - share.start
                packed = np.empty((-(-bits // 8), 1), np.uint8)
                array.read_rows(byte, packed)
                flags[share] = np.unpackbits(packed, count=bits, bitorder="little")[bit:]
        return flags
