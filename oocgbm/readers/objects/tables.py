"""Wraps tables in memory as `Part`s, and checks the vectors of labels and weights that are given with them."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oocgbm.errors import InputError, InputTypeError
from oocgbm.readers.objects.dask_order import check_row_order
from oocgbm.readers.shard import ColumnMap
from oocgbm.readers.source import LOOKING_LIMITS, ColumnKind, Part, ReadRules, Schema, is_on_gpu
from oocgbm.readers.typed.arrow_table import ArrowTable
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.matrix import NUMERIC_KINDS, TEXT_KINDS, Matrix
from oocgbm.readers.typed.part import TypedPart
from oocgbm.readers.typed.sparse_matrix import SparseMatrix
from oocgbm.readers.typed.structured import StructuredArray
from oocgbm.readers.typed.table import Table, row_ranges
from oocgbm.readers.typed.zarr_array import ZarrArray

_USUAL_BATCH_ROWS = 4096


def as_part(batch: Any, origin: str, opening: Opening) -> TypedPart:
    """Wrap a table, `(X, y)` or `(X, y, weight)` as a `Part`, without copying it whole. `origin` names it in errors."""
    data, *beside = split_batch(batch, origin)
    table = _as_table(data, origin, opening)
    label, weight = (
        None if vector is None else as_vector(vector, f"{origin}: the {role}", table.rows, role == "label")
        for role, vector in zip(("label", "weight"), beside, strict=True)
    )
    return TypedPart(table, 0, table.rows, table.layout.schema.kinds, "the data", label=label, weight=weight)


def in_order_of(schema: Schema, part: TypedPart) -> Part:
    """Wrap `part` so that its columns are numbered as in `schema`. Raise if it has other columns than `schema`."""
    columns = ColumnMap(part.origin, schema.order_in(part.table.layout.schema), schema.kinds)
    part.kinds = columns.file_kinds()
    return columns.map_part(part)


def split_batch(batch: Any, origin: str) -> tuple[Any, Any, Any]:
    """Return `(X, y, weight)`, with None for what is absent, from a table, `(X, y)` or `(X, y, weight)`."""
    if not (isinstance(batch, tuple) and batch and _is_table(batch[0])):
        return batch, None, None
    if len(batch) > 3:
        raise InputError(f"{origin} is a tuple of {len(batch)}; expected (X, y) or (X, y, weight)")
    table, label, weight = (*batch, None, None)[:3]
    return table, label, weight


def first_batch_schema(part: TypedPart) -> Schema:
    """Return the schema of a table that comes in batches, judged by its first batch, `part`.

    A named numeric column with only NaNs counts as EMPTY, since pandas types it as float even if later rows hold text.
    """
    layout = part.table.layout
    if layout.schema.names is None:
        return layout.schema
    kinds = layout.schema.all_kinds().copy()
    is_sparse = part.table.sparse_fields
    is_dense = True if is_sparse is None else ~is_sparse[layout.fields]
    empty = asked = np.flatnonzero(layout.is_plain & is_dense)
    for batch in part.batches(empty, LOOKING_LIMITS, ReadRules()) if len(empty) else ():
        is_empty = np.isnan(batch.values).all(axis=0)[batch.positions]
        if not (empty := np.intersect1d(empty, asked[is_empty])).size:
            break
    kinds[empty] = ColumnKind.EMPTY
    return layout.schema.with_kinds(kinds)


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Return whether `value` is an instance of one of the named `classes` of `module`, without importing `module`."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def is_sparse(data: Any) -> bool:
    return is_instance(data, "scipy.sparse", "sparray", "spmatrix")


def holds_sparse(data: Any) -> bool:
    """Return whether `data` is read as a sparse table: a sparse matrix, or a frame of mostly sparse columns."""
    if not is_instance(data, "pandas", "DataFrame"):
        return is_sparse(data)
    from oocgbm.readers.typed.sparse_frame import find_sparse_fields

    return find_sparse_fields(data) is not None


def as_vector(values: Any, description: str, rows: int | None, may_be_text: bool = False) -> Any:
    """Return labels or weights as a NumPy or CuPy vector, uncopied if possible. Check its length if `rows` is given."""
    if hasattr(values, "npartitions"):
        check_row_order(values, description)
    if is_instance(values, "pandas", "Series") and not isinstance(values.dtype, np.dtype):
        if values.dtype.kind in NUMERIC_KINDS:
            values = values.to_numpy(np.float64, na_value=np.nan)
    elif np.ma.is_masked(values):
        values = values.astype(np.float64).filled(np.nan)
    vector = values if is_on_gpu(values) else np.asarray(values)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1 or rows not in (None, len(vector)):
        wanted = "each row" if rows is None else f"each of the {rows} rows"
        refusal = InputError if vector.ndim == 1 else InputTypeError
        raise refusal(f"{description} must have one value for {wanted}, but its shape is {vector.shape}")
    if vector.dtype.kind not in NUMERIC_KINDS and not (may_be_text and vector.dtype.kind in TEXT_KINDS):
        raise InputError(f"{description} must be numbers, not {vector.dtype}")
    return vector


def is_stacked(data: Any) -> bool:
    """Return whether `data` is an `oocgbm.Sequence`, or a list of Sequences or matrices to be read as one table."""
    if not isinstance(data, list):
        return _is_row_sequence(data)
    return bool(data) and all(_is_row_sequence(each) or getattr(each, "ndim", None) == 2 for each in data)


def stacked_batches(data: Any) -> Iterator[Any]:
    """Yield the batches of an `oocgbm.Sequence`, or of a list of Sequences and matrices. A matrix is one batch."""
    for table in data if isinstance(data, list) else [data]:
        if not _is_row_sequence(table):
            yield table
            continue
        rows, step = len(table), table.batch_size or _USUAL_BATCH_ROWS
        for start, stop in row_ranges(0, rows, step):
            if len(batch := table[start:stop]) != stop - start:
                raise InputError(f"{type(table).__name__}[{start}:{stop}] gave {len(batch):,} rows")
            yield np.asarray(batch) if isinstance(batch, list) else batch


def _is_row_sequence(value: Any) -> bool:
    """Return whether `value` has the interface of `oocgbm.Sequence`. Subclasses of LightGBM's `Sequence` do too."""
    return all(hasattr(type(value), name) for name in ("batch_size", "__len__", "__getitem__"))


def _is_table(value: Any) -> bool:
    """Return whether `value`, a tuple's first item, is the X of `(X, y)`, and not the first row in a tuple of rows."""
    if is_stacked(value):
        return True
    if isinstance(value, np.ndarray):
        return value.ndim == 2 or value.dtype.names is not None
    return not isinstance(value, Sequence | np.generic | int | float) and getattr(value, "ndim", 2) == 2


def _as_table(data: Any, origin: str, opening: Opening) -> Table:
    """Wrap `data`, an array or frame in memory, in its subclass of `Table`. A new type needs one more branch here."""
    if is_instance(data, "pandas", "DataFrame"):
        from oocgbm.readers.typed.sparse_frame import open_frame

        return open_frame(data, origin, opening)
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return ArrowTable(data, origin, opening)
    if is_instance(data, "polars", "DataFrame"):
        from oocgbm.readers.typed.polars_frame import PolarsFrame

        return PolarsFrame(data, origin, opening)
    if is_instance(data, "zarr", "Array"):
        return ZarrArray(data, origin, opening)
    if is_sparse(data):
        return SparseMatrix(data, origin)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        try:
            data = np.array(data, np.float64)
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"{origin} is not a table of numbers: {error}") from None
    if isinstance(data, np.ndarray) and (data.dtype.names or data.dtype == object):
        return StructuredArray(data, origin, opening)
    if isinstance(data, np.ndarray) or (is_on_gpu(data) and hasattr(data, "strides")):
        return Matrix(data, origin)
    raise InputTypeError(
        f"{origin} is a {type(data).__name__}; expected a NumPy, CuPy, SciPy, zarr or dask array, "
        "a pandas, Polars or dask frame, or an Arrow table"
    )
