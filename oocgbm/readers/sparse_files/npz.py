"""The .npz archives of `scipy.sparse.save_npz`, whose arrays are unpacked a part at a time."""

import contextlib
import functools
import math
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.libraries import library_for, reading_as
from oocgbm.readers.sparse_files.entries import Entries, ReadRange, SpooledEntries, checked_pointers, compressed_entries
from oocgbm.readers.sparse_files.listed_entries import ListedEntries
from oocgbm.readers.sparse_files.options import FileOptions
from oocgbm.readers.sparse_files.stored_columns import StoredColumns
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.npy import read_header
from oocgbm.readers.typed.table import StoredTable, row_ranges
from oocgbm_storage.locations import Location

_FORMAT_NAME = ".npz, since it is truncated or damaged"
# SciPy loads a matrix of blocks or diagonals whole, and then its entries.
_LOADING_BYTES_PER_VALUE = 64


class _Member:
    """One array of an open archive, which is read from its start on."""

    def __init__(self, archive: zipfile.ZipFile, name: str, path: Location) -> None:
        self._file = cast(BinaryIO, archive.open(f"{name}.npy"))
        shape, _, self.dtype = read_header(self._file, path)
        self.size, self._start = math.prod(shape), self._file.tell()
        if self.dtype.hasobject:
            raise InputError(f"{path} holds pickled Python objects, which are never loaded")

    def read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)

    def skip_to(self, index: int) -> None:
        self._file.seek(self._start + index * self.dtype.itemsize)


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[zipfile.ZipFile]:
    with reading_as(path, _FORMAT_NAME), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        yield archive


def open_npz(path: Location, opening: Opening, options: FileOptions) -> StoredTable:
    with _opened(path) as archive:
        if not {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
            raise InputError(f"{path} is a .npz archive, but not of a SciPy sparse matrix; save a dense one as .npy")
        kind, data = _Member(archive, "format", path).read(1).astype(str)[0], _Member(archive, "data", path)
        if (lengths := _Member(archive, "shape", path)).size != 2:
            raise InputError(f"{path} must have two dimensions, rows and columns, but has {lengths.size}")
        shape = tuple(lengths.read(2).tolist())
    if kind in ("csr", "csc"):
        opening.require(16 * shape[kind == "csc"], f"the indptr of {path}")
        pointers, is_by_row = _read_pointers(path, shape[kind == "csc"], data.size), kind == "csr"
        if is_by_row == options.is_transposed:
            opener, shape = functools.partial(_open_entries, path), shape[:: -1 if is_by_row else 1]
            return StoredColumns(str(path), shape, data.dtype, pointers, opener, opening, options.scratch)
        read = functools.partial(_compressed_entries, path, pointers, is_by_row)
    elif kind == "coo":
        read = functools.partial(_listed_entries, path)
    else:
        opening.require(_LOADING_BYTES_PER_VALUE * data.size, f"the {kind} matrix in {path}", ", or save it as CSR")
        read = functools.partial(_loaded_entries, path)

    def turned(most: int) -> Iterator[Entries]:
        return ((columns, rows, values) for rows, columns, values in read(most))

    shape, entries = (shape[::-1], turned) if options.is_transposed else (shape, read)
    return (ListedEntries if kind == "coo" else SpooledEntries)(
        str(path), shape, data.dtype, data.size, entries, opening, options.scratch
    )


def _read_pointers(path: Location, lines: int, entries: int) -> np.ndarray:
    with _opened(path) as archive:
        indptr = _Member(archive, "indptr", path)
        return checked_pointers(str(path), indptr.read(min(indptr.size, lines + 2)), lines, entries)


@contextlib.contextmanager
def _open_entries(path: Location) -> Iterator[ReadRange]:
    with _opened(path) as archive:
        indices, data = (_Member(archive, name, path) for name in ("indices", "data"))

        def read(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            indices.skip_to(start)
            data.skip_to(start)
            return indices.read(stop - start), data.read(stop - start)

        yield read
        # An array's checksum is compared only at its end.
        read(data.size, data.size)


def _compressed_entries(path: Location, pointers: np.ndarray, is_by_row: bool, most: int) -> Iterator[Entries]:
    with _open_entries(path) as read:
        yield from compressed_entries(pointers, read, is_by_row, most)


def _listed_entries(path: Location, most: int) -> Iterator[Entries]:
    with _opened(path) as archive:
        has_coords = "coords.npy" in archive.namelist()
        names = ("coords", "coords", "data") if has_coords else ("row", "col", "data")
        rows, columns, data = (_Member(archive, name, path) for name in names)
        columns.skip_to(data.size * has_coords)
        for start, stop in row_ranges(0, data.size, most):
            yield rows.read(stop - start), columns.read(stop - start), data.read(stop - start)


def _loaded_entries(path: Location, most: int) -> Iterator[Entries]:
    library_for(path, "scipy", "sklearn")
    import scipy.sparse

    with reading_as(path, _FORMAT_NAME), path.open("rb") as file:
        matrix = scipy.sparse.load_npz(file).tocoo()
    yield matrix.row, matrix.col, matrix.data
