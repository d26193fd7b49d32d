"""Collects columns in a scratch file, for a format that can only be read from its start, or only in whole columns."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from oocgbm.readers.by_feature.matrix import FeatureMatrix, PackedMatrix, SideBySide, read_lines
from oocgbm.readers.packed_genotypes import pack_values
from oocgbm.readers.scratch_file import ScratchFile


class Spool:
    """Takes columns of `rows` numbers. A number takes two bits in a batch of genotypes, or else 4 or 8 bytes."""

    def __init__(self, rows: int, folder: Path) -> None:
        self._rows, self._file = rows, ScratchFile(folder)
        self._sections: list[_Codes | _Floats] = []

    def add(self, values: np.ndarray) -> None:
        """Append the floats `values` [columns, rows]."""
        if not len(values):
            return
        stored = pack_values(values)
        if stored is None:
            with np.errstate(over="ignore"):
                stored = values.astype(np.float32, copy=False)
            stored = stored if stored is values or np.array_equal(stored, values, equal_nan=True) else values
        offset = self._file.append(stored)
        if not self._sections or self._sections[-1].dtype != stored.dtype:
            kind = _Codes if stored.dtype == np.uint8 else _Floats
            self._sections.append(kind(self._file, offset, self._rows, stored.dtype))
        self._sections[-1].width += len(values)

    def finish(self) -> FeatureMatrix:
        """Return the columns, of which there must be at least one."""
        return SideBySide(self._sections)


class _Section:
    """Neighbouring columns of one type."""

    def __init__(self, file: ScratchFile, offset: int, rows: int, dtype: np.dtype) -> None:
        self.file, self.offset, self.rows, self.dtype, self.width = file, offset, rows, dtype, 0

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        return self.file.opened()


class _Codes(_Section, PackedMatrix):
    pass


class _Floats(_Section, FeatureMatrix):
    def read(self, columns: np.ndarray, start: int, stop: int) -> np.ndarray:
        out = np.empty((len(columns), stop - start), self.dtype)
        with self.opened() as file:
            read_lines(file, self.offset + start * out.itemsize, self.rows * out.itemsize, columns, out)
        return out
