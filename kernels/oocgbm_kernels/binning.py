"""What a back end implements in order to bin arrays: a `Binner` and its `Packer`.

`values` is always a float32 or float64 matrix `[rows, any columns]` on the binner's device, with no negative stride,
and `columns` is an int64 host array that picks its columns. Neither is copied or changed.
"""

import dataclasses
from typing import Any, Protocol

import numpy as np

# A packer's capacity is a multiple of this many rows, so that each of its columns is whole 32-bit words.
PACKED_ROW_STEP = 32
# Values this close to zero count as zero.
ZERO_THRESHOLD = float(np.float32(1e-35))


@dataclasses.dataclass(frozen=True)
class ColumnSummary:
    """Each column's range, checksum and whether it has NaN. Summaries of batches can be merged in any order."""

    minimum: np.ndarray  # This is float64, and +inf for a column without a number.
    maximum: np.ndarray  # This is float64, and -inf for a column without a number.
    has_nan: np.ndarray
    checksum: np.ndarray  # This uint64 sum, which wraps, mixes each value as float64 with its row number.

    @classmethod
    def of_no_rows(cls, columns: int) -> "ColumnSummary":
        return cls(
            np.full(columns, np.inf), np.full(columns, -np.inf), np.zeros(columns, bool), np.zeros(columns, np.uint64)
        )

    def add(self, other: "ColumnSummary", columns: slice | np.ndarray = slice(None)) -> None:
        """Merges in `other`, a summary of further rows. `columns` picks the columns of `self` that `other` covers."""
        self.minimum[columns] = np.minimum(self.minimum[columns], other.minimum)
        self.maximum[columns] = np.maximum(self.maximum[columns], other.maximum)
        self.has_nan[columns] |= other.has_nan
        self.checksum[columns] += other.checksum


@dataclasses.dataclass(frozen=True)
class BinLayout:
    """How some columns of values become columns of packed bins, which lie in one buffer.

    Each of the features (called slots here) has `bits` bits for every row, low bits first. A value's bin is the number
    of its feature's edges below it. LightGBM ends the last negative bin at -ZERO_THRESHOLD but predicts that very value
    as zero, so it is binned as the next double above.
    """

    row_bits: int  # The buffer has this many bits for each row. Columns that belong to no slot are left as zeros.
    bits_before: np.ndarray  # Each slot's column starts at bit `bits_before * capacity` of the buffer (int64).
    bits: np.ndarray  # Each slot takes 1, 2, 4, 8 or 16 bits a row (int32).
    nan_bins: np.ndarray  # Each slot puts NaN into this bin (int32).
    edge_starts: np.ndarray  # Each slot's edges start at this index of `edges` (int64).
    edge_counts: np.ndarray  # Each slot has this many edges (int32).
    edges: np.ndarray  # Each slot's edges ascend, and end with +inf (float64).

    def arrays(self) -> tuple[np.ndarray, ...]:
        """Returns the layout's arrays in the order that the kernels take them."""
        return self.bits_before, self.bits, self.nan_bins, self.edge_starts, self.edge_counts, self.edges


class Packer(Protocol):
    """Bins rows and collects them as packed columns, up to the capacity that it was made with."""

    def pack(self, values: Any, columns: np.ndarray, at_row: int) -> None:
        """Bins `values` into the packer's rows from `at_row` on. The layout's slot i is column `columns[i]`.

        Earlier rows are kept. Later ones are not, and the rest of each column's last byte becomes zeros.
        """

    def fetch(self) -> np.ndarray:
        """Returns the buffer of columns, as a flat host array of uint8, and starts the next one.

        Two buffers take turns, so the result stays valid until the next `fetch` has returned.
        """


class Binner(Protocol):
    """The kernels that turn batches of values into bins, on the device where the values lie."""

    def summarize(self, values: Any, columns: np.ndarray, first_row: int) -> ColumnSummary:
        """Summarises these columns of a batch. `first_row` is the number of its first row in the whole table."""

    def gather(self, values: Any, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the values at these columns and rows, as a host array `[columns, rows]` of the same type."""

    def packer(self, layout: BinLayout, capacity: int) -> Packer:
        """Makes a `Packer` with room for `capacity` rows, which is a multiple of `PACKED_ROW_STEP`."""


def element_strides(values: Any) -> tuple[int, int]:
    """Returns a matrix's steps from one row to the next and from one column to the next, in elements."""
    return values.strides[0] // values.itemsize, values.strides[1] // values.itemsize
