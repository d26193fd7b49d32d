"""What the binning kernels of both devices take and give.

`values` is always a float32 or float64 matrix `[rows, any columns]` on the binner's device, with no negative
stride, and `columns` is an int64 host array that picks its columns. Neither is copied or changed.
"""

import dataclasses
from typing import Any, Protocol

import numpy as np

WORD_BYTES = 4
GROUP_WORDS = 8
PACKED_GROUP_BYTES = WORD_BYTES * GROUP_WORDS
# Values this close to zero count as zero.
ZERO_THRESHOLD = float(np.float32(1e-35))


@dataclasses.dataclass(frozen=True)
class ColumnSummary:
    """One entry a column. Summaries of row ranges add up to the same result in any order."""

    minimum: np.ndarray  # float64; +inf where there is no number
    maximum: np.ndarray  # float64; -inf where there is no number
    has_nan: np.ndarray  # bool
    checksum: np.ndarray  # uint64: of the values as float64 and their row numbers; a sum that wraps

    @classmethod
    def of_no_rows(cls, columns: int) -> "ColumnSummary":
        return cls(
            np.full(columns, np.inf), np.full(columns, -np.inf), np.zeros(columns, bool), np.zeros(columns, np.uint64)
        )

    def add(self, other: "ColumnSummary", columns: slice | np.ndarray = slice(None)) -> None:
        """Takes in more rows of some of the columns."""
        self.minimum[columns] = np.minimum(self.minimum[columns], other.minimum)
        self.maximum[columns] = np.maximum(self.maximum[columns], other.maximum)
        self.has_nan[columns] |= other.has_nan
        self.checksum[columns] += other.checksum


@dataclasses.dataclass(frozen=True)
class BinLayout:
    """How a row of values becomes a run of 32-byte groups, seen as little-endian 32-bit words.

    A *slot* is one feature's place. Word w holds slots `word_starts[w]` up to `word_starts[w + 1]`; its other bits
    are 0. A value's bin is the number of the slot's edges below it. LightGBM ends the last negative bin at
    -ZERO_THRESHOLD but predicts that very value as zero, so it is binned as the next double above.
    """

    word_starts: np.ndarray  # int64 [8 * groups + 1]
    shifts: np.ndarray  # int32 by slot: the first bit in the word
    nan_bins: np.ndarray  # int32 by slot
    edge_starts: np.ndarray  # int64 by slot, into `edges`
    edge_counts: np.ndarray  # int32 by slot
    edges: np.ndarray  # float64; a slot's ascend and end with +inf

    @property
    def groups(self) -> int:
        return len(self.word_starts) // GROUP_WORDS

    def arrays(self) -> tuple[np.ndarray, ...]:
        """In the order of the kernels' arguments."""
        return self.word_starts, self.shifts, self.nan_bins, self.edge_starts, self.edge_counts, self.edges


class Packer(Protocol):
    """Collects packed rows, up to the capacity that it was made with."""

    def pack(self, values: Any, columns: np.ndarray, at_row: int) -> None:
        """Bins column `columns[slot]` into each slot, and keeps the result from row `at_row` on."""

    def fetch(self, rows: int) -> np.ndarray:
        """The first rows, as a host array uint8 `[groups, rows, 32]`.

        Two buffers take turns, so that the result can be written out until the next `fetch` has returned.
        """


class Binner(Protocol):
    def summarize(self, values: Any, columns: np.ndarray, first_row: int) -> ColumnSummary:
        """`first_row` is the number of the first row in the whole table."""

    def gather(self, values: Any, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A host array `[len(columns), len(rows)]` of the same type as `values`."""

    def packer(self, layout: BinLayout, capacity: int) -> Packer: ...


def element_strides(values: Any) -> tuple[int, int]:
    """The steps from one row and from one column to the next, in elements."""
    return values.strides[0] // values.itemsize, values.strides[1] // values.itemsize
