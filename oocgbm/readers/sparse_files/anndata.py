"""AnnData, as .h5ad or zarr. `X` has the features, which `var` names, and `obs` has the annotations of the rows.

Both forms hold the same tree of arrays, which h5py or zarr slices. The library anndata would load whole parts of it.
"""

import functools
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.libraries import library_for, reading_as
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_files.annotated import AnnotatedMatrix, Annotations, ReadRows
from oocgbm.readers.sparse_files.entries import StoredRows, checked_pointers
from oocgbm.readers.sparse_files.options import FileOptions
from oocgbm.readers.sparse_files.stored_columns import StoredColumns
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.matrix import MatrixBatch, matrix_layout
from oocgbm.readers.typed.table import StoredTable, TypedBatch, cut_rows, row_ranges, rows_to_copy
from oocgbm.readers.typed.zarr_array import ZarrArray, open_zarr_node, refuse_pickles
from oocgbm_storage.locations import Location

# An index without a name is stored under the first name, and its column gets the second.
_UNNAMED_INDEX, _ID = "_index", "obs_names"


def open_anndata(path: Location, opening: Opening, options: FileOptions) -> StoredTable:
    if options.is_transposed:
        raise InputError(f"{path} is AnnData, which always has a row for each observation; leave out transposed=true")
    with reading_as(path, "AnnData"):
        if path.is_dir():
            root = open_zarr_node(path)
        else:
            h5py = library_for(path, "h5py", "anndata")
            root = h5py.File(path, "r", locking=False) if isinstance(path, Path) else h5py.File(path.open(), "r")
        tree = _Tree(root, str(path))
        if not all(name in root and _UNNAMED_INDEX in root[name].attrs for name in ("obs", "var")):
            raise InputError(
                f"{path} is not AnnData as anndata 0.7 and later write it; save the table as Parquet or zarr"
            )
        if "X" not in root:
            raise InputError(f"{path} has no matrix X")
        matrix, obs, var = tree.matrix(root["X"], opening, options), root["obs"], root["var"]
        names = tree.column(var, var.attrs[_UNNAMED_INDEX], matrix.layout.schema.width)(0, matrix.layout.schema.width)
        index = obs.attrs[_UNNAMED_INDEX]
        keys = {_ID if key == _UNNAMED_INDEX else key: key for key in (index, *obs.attrs["column-order"])}
        openers = {name: functools.partial(tree.column, obs, key, matrix.rows) for name, key in keys.items()}
        annotations = Annotations(openers, next(iter(keys)))
        return AnnotatedMatrix(matrix, names.cast(pa.string()).fill_null("").to_pylist(), annotations, options.asked)


class _Tree:
    """Reads the elements under `root`, which is an HDF5 file or a zarr group."""

    def __init__(self, root: Any, origin: str) -> None:
        self._root, self._origin = root, origin

    def matrix(self, node: Any, opening: Opening, options: FileOptions) -> StoredTable:
        origin = self._origin
        if hasattr(node, "dtype"):
            return ZarrArray(node, origin, opening) if hasattr(node, "metadata") else _DenseDataset(node, origin)
        if (encoding := node.attrs.get("encoding-type")) not in ("csr_matrix", "csc_matrix"):
            raise InputError(f"{origin}: X is stored as {encoding}, and not as an array, CSR or CSC")
        shape, is_by_row = tuple(map(int, node.attrs["shape"])), encoding == "csr_matrix"
        pointers, indices, values = (self._array(node, name) for name in ("indptr", "indices", "data"))
        opening.require(16 * pointers.shape[0], f"the indptr of {origin}")
        count = min(indices.shape[0], values.shape[0])
        pointers = checked_pointers(origin, pointers[:], shape[0 if is_by_row else 1], count)

        def read(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            with reading_as(origin, "AnnData"):
                return indices[start:stop], values[start:stop]

        if is_by_row:
            return StoredRows(origin, shape, values.dtype, pointers, read)
        scratch = options.scratch
        return StoredColumns(origin, shape, values.dtype, pointers, lambda: nullcontext(read), opening, scratch)

    def column(self, frame: Any, key: str, rows: int) -> ReadRows:
        """Open the column `key` of `obs` or `var`, which must have so many `rows`."""
        node, categories, mask = frame[key], None, None
        if hasattr(node, "dtype"):
            values = self._array(frame, key)
            if "__categories" in frame and key in frame["__categories"]:  # as anndata 0.7 wrote them
                categories = _as_arrow(self._array(frame["__categories"], key)[:])
        elif node.attrs.get("encoding-type") == "categorical":
            values, count = self._array(node, "codes"), _length(node["categories"])
            categories = self.column(node, "categories", count)(0, count)
        else:
            values, mask = self._array(node, "values"), self._array(node, "mask")
        if values.shape != (rows,):
            raise InputError(f"{self._origin} is damaged: {key} has the shape {values.shape}, but X calls for {rows:,}")

        def read(start: int, stop: int) -> pa.Array:
            with reading_as(self._origin, "AnnData"):
                cells = values[start:stop]
                if categories is not None:
                    return pa.DictionaryArray.from_arrays(pa.array(cells, mask=cells < 0), categories)
                return _as_arrow(cells, None if mask is None else mask[start:stop])

        return read

    def _array(self, group: Any, key: str) -> Any:
        if hasattr(array := group[key], "metadata"):
            refuse_pickles(array, self._origin)
        return array


def _length(node: Any) -> int:
    return (node if hasattr(node, "dtype") else node["values"]).shape[0]


def _as_arrow(cells: np.ndarray, mask: np.ndarray | None = None) -> pa.Array:
    if cells.dtype.kind in "biuf":
        return pa.array(cells.astype(cells.dtype.newbyteorder("=")), mask=mask)
    return pa.array(cells.astype(object), pa.large_string(), mask=mask)


class _DenseDataset(StoredTable):
    """A matrix in an HDF5 file, which is read in ranges of whole rows."""

    def __init__(self, dataset: Any, origin: str) -> None:
        self.layout, self._dataset = matrix_layout(origin, dataset.shape, dataset.dtype), dataset
        self.rows, width = dataset.shape
        self.cuts, self.sizes = cut_rows(self.rows, width * dataset.dtype.itemsize, (dataset.chunks or [1])[0])

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        columns = np.arange(fields[0], fields[-1] + 1)
        for first, last in row_ranges(start, stop, rows_to_copy(limits, 8 * len(columns))):
            with reading_as(self.layout.schema.origin, "AnnData"):
                values = self._dataset[first:last, int(columns[0]) : int(columns[-1]) + 1]
            yield MatrixBatch(values, columns)
