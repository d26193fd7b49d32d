"""What the reader of a format that holds a feature at a time implements, and how several such files become one."""

import abc
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oocgbm.readers.packed_genotypes import unpack_values
from oocgbm.readers.sparse_rows import starts_of
from oocgbm_storage.feature_runs import run_heads


class FeatureMatrix(abc.ABC):
    """Numbers that are stored column by column. The `columns` that its methods are given ascend."""

    rows: int
    width: int
    is_packed: bool = False  # whether every value is 0, 1, 2 or missing, and `read_codes` works
    slices_rows: bool = True  # whether reading a few rows of a column costs less than reading all
    held_bytes: int = 0  # the memory that the open file needs

    @abc.abstractmethod
    def read(self, columns: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return rows [start, stop) of `columns`, as a new array of floats [columns, rows]."""

    def read_codes(self, columns: np.ndarray) -> np.ndarray:
        """Return whole `columns` as uint8 [columns, bytes], in the codes of `packed_genotypes`. Threads call this."""
        raise NotImplementedError


class PackedMatrix(FeatureMatrix):
    """Columns of two-bit codes that lie back to back in a file from `offset` on, each in whole bytes."""

    is_packed = True
    offset: int = 0

    @abc.abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the calling thread has the file to itself."""

    def read(self, columns: np.ndarray, start: int, stop: int) -> np.ndarray:
        return unpack_values(self.read_bytes(columns, start // 4, -(-stop // 4)), start % 4, start % 4 + stop - start)

    def read_codes(self, columns: np.ndarray) -> np.ndarray:
        return self.read_bytes(columns, 0, -(-self.rows // 4))

    def read_bytes(self, columns: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return the bytes [start, stop) of each of `columns`."""
        out = np.empty((len(columns), stop - start), np.uint8)
        with self.opened() as file:
            read_lines(file, self.offset + start, -(-self.rows // 4), columns, out)
        return out


def read_lines(file: Any, offset: int, line_bytes: int, lines: np.ndarray, out: np.ndarray) -> None:
    """Fill each `out[i]` from `offset + lines[i] * line_bytes` on. Neighbours that are read whole take one request."""
    is_whole = out.shape[1] * out.itemsize == line_bytes
    heads = run_heads(lines - np.arange(len(lines))).tolist() if is_whole else range(len(lines))
    for first, stop in itertools.pairwise([*heads, len(lines)]):
        file.seek(offset + int(lines[first]) * line_bytes)
        if file.readinto(out[first:stop].reshape(-1).view(np.uint8).data) != out[first:stop].nbytes:
            raise OSError("it became shorter while it was being read")


class SideBySide(FeatureMatrix):
    """The columns of several `matrices` with the same rows, one matrix after another."""

    def __init__(self, matrices: Sequence[FeatureMatrix]) -> None:
        self._matrices, self._starts = matrices, starts_of(np.array([matrix.width for matrix in matrices]))
        self.rows, self.width = matrices[0].rows, int(self._starts[-1])
        self.is_packed = all(matrix.is_packed for matrix in matrices)
        self.slices_rows = all(matrix.slices_rows for matrix in matrices)
        self.held_bytes = sum(matrix.held_bytes for matrix in matrices)

    def read(self, columns: np.ndarray, start: int, stop: int) -> np.ndarray:
        return _joined([matrix.read(own, start, stop) for matrix, own in self._shares(columns)])

    def read_codes(self, columns: np.ndarray) -> np.ndarray:
        return _joined([matrix.read_codes(own) for matrix, own in self._shares(columns)])

    def _shares(self, columns: np.ndarray) -> Iterator[tuple[FeatureMatrix, np.ndarray]]:
        bounds = columns.searchsorted(self._starts)
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            yield self._matrices[index], columns[bounds[index] : bounds[index + 1]] - self._starts[index]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
