"""The values of a batch of sparse input, which list each row's entries and are never held as a full matrix."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from oocgbm_kernels.cpu.threads import compiled


@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows in CSR form. A row lists a column at most once, in any order, and may list zeros and NaNs.

    The arrays may be views of the user's matrix, so nothing changes them.
    """

    starts: np.ndarray  # int64 [rows + 1], from 0: where each row's entries begin
    columns: np.ndarray  # int32
    values: np.ndarray  # float32 or float64 in a `Batch`
    width: int
    nan_fill: np.ndarray | None = None  # bool [width]: the columns whose absent cells are NaN; all others' are 0

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`, which have the same columns."""
        if len(parts) == 1:
            return parts[0]
        starts = starts_of(np.concatenate([np.diff(part.starts) for part in parts]))
        columns, values = (np.concatenate([getattr(part, name) for part in parts]) for name in ("columns", "values"))
        return dataclasses.replace(parts[0], starts=starts, columns=columns, values=values)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.columns.nbytes + self.values.nbytes

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        """Return a view of consecutive rows, or a copy of the rows with these numbers."""
        entries: slice | np.ndarray
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(len(self))
            starts = self.starts[first : max(first, stop) + 1]
            starts, entries = starts - starts[0], slice(starts[0], starts[-1])
        else:
            counts = self.starts[rows + 1] - self.starts[rows]
            starts = starts_of(counts)
            entries = np.repeat(self.starts[rows] - starts[:-1], counts)
            entries += np.arange(len(entries))
        return dataclasses.replace(self, starts=starts, columns=self.columns[entries], values=self.values[entries])

    def entry_rows(self) -> np.ndarray:
        """Return the row of each entry (int32)."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.starts))

    def first_columns(self, width: int) -> Self:
        if width == self.width:
            return self
        kept, nan_fill = np.flatnonzero(self.columns < width), None if self.nan_fill is None else self.nan_fill[:width]
        return type(self)(kept.searchsorted(self.starts), self.columns[kept], self.values[kept], width, nan_fill)

    def as_floats(self) -> Self:
        """Return the rows with values of the smaller float type that holds them, but for integers beyond 2**53."""
        exact_type = np.float32 if np.can_cast(self.values.dtype, np.float32) else np.float64
        return dataclasses.replace(self, values=self.values.astype(exact_type, copy=False))

    def beside(self, matrix: np.ndarray) -> Self:
        """Return these rows with the columns of a dense `matrix` on their right."""
        if not (added := matrix.shape[1]):
            return self
        is_old = np.ones(len(self.values) + matrix.size, bool)
        starts = self.starts + added * np.arange(len(self.starts))
        new = (starts[1:, None] - added + np.arange(added)).ravel()
        is_old[new] = False
        columns, values = np.empty(len(is_old), np.int32), np.empty(len(is_old), np.result_type(self.values, matrix))
        columns[is_old], values[is_old] = self.columns, self.values
        columns[new], values[new] = np.tile(np.arange(self.width, self.width + added), len(self)), matrix.ravel()
        nan_fill = None if self.nan_fill is None else np.append(self.nan_fill, np.zeros(added, bool))
        return type(self)(starts, columns, values, self.width + added, nan_fill)

    def dense(self, positions: np.ndarray) -> np.ndarray:
        """Return the columns `positions` as a matrix `[rows, len(positions)]`."""
        out = np.zeros((len(self), len(positions)), self.values.dtype)
        if not out.size:
            return out
        numbers = np.arange(1, len(positions) + 1, dtype=np.int32)
        slots = np.zeros(int(positions.max()) + 1, np.int32)
        slots[positions] = numbers
        if self.nan_fill is not None:
            out[:, self.nan_fill[positions]] = np.nan
        _scatter(self.starts, self.columns, self.values, slots, out)
        return out if np.array_equal(slots[positions], numbers) else out[:, slots[positions] - 1]


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Return where each of several runs begins, and where the last ends, if they have these lengths (int64)."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def cut_by_entries(
    starts: np.ndarray, start: int, stop: int, most_items: int, most_entries: int
) -> Iterator[tuple[int, int]]:
    """Cut items [start, stop), whose entries begin at `starts`, into ranges within both limits, or of one item."""
    while start < stop:
        limit = starts.dtype.type(min(int(starts[start]) + most_entries, int(starts[stop])))
        end = max(start + 1, min(int(starts.searchsorted(limit, "right")) - 1, start + most_items, stop))
        yield start, end
        start = end


@compiled
def _scatter(starts: np.ndarray, columns: np.ndarray, values: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """Write each entry into the column of `out` that `slots` gives, counting from 1. A slot of 0 drops the entry."""
    for row in range(len(out)):
        for entry in range(starts[row], starts[row + 1]):
            if columns[entry] < len(slots) and slots[columns[entry]]:
                out[row, slots[columns[entry]] - 1] = values[entry]
