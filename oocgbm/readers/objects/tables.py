"""Tables that are Python objects, whole or in batches, and the labels and weights that come beside them."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.objects.dask_order import check_row_order
from oocgbm.readers.shard import ColumnMap
from oocgbm.readers.source import LOOKING_LIMITS, ColumnKind, Part, ReadRules, Schema, Source, is_on_gpu
from oocgbm.readers.typed.arrow_table import ArrowTable
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.matrix import NUMERIC_KINDS, TEXT_KINDS, Matrix, SparseMatrix
from oocgbm.readers.typed.part import TypedPart
from oocgbm.readers.typed.structured import StructuredArray
from oocgbm.readers.typed.table import Table, row_ranges
from oocgbm.readers.typed.zarr_array import ZarrArray

_USUAL_BATCH_ROWS = 4096
_CELLS_IN_A_LAZY_BATCH = 1 << 21
_LEAST_ROWS_IN_A_LAZY_BATCH = 64


def as_part(batch: Any, origin: str, opening: Opening) -> TypedPart:
    """Return a table, `(X, y)` or `(X, y, weight)` as a part. Only a few of its rows are copied at a time."""
    data, *beside = split_batch(batch, origin)
    table = _as_table(data, origin, opening)
    label, weight = (
        None if vector is None else as_vector(vector, f"{origin}: the {role}", table.rows, role == "label")
        for role, vector in zip(("label", "weight"), beside, strict=True)
    )
    return TypedPart(table, 0, table.rows, table.layout.schema.kinds, "the data", label=label, weight=weight)


def in_order_of(schema: Schema, part: TypedPart) -> Part:
    """Return a batch or a partition as a part of the table that has this schema. Raise if its columns differ."""
    columns = ColumnMap(part.origin, schema.order_in(part.table.layout.schema), schema.kinds)
    part.kinds = columns.file_kinds()
    return columns.map_part(part)


def split_batch(batch: Any, origin: str) -> tuple[Any, Any, Any]:
    """Split a table, `(X, y)` or `(X, y, weight)` into all three, with None for what is absent."""
    if not (isinstance(batch, tuple) and batch and _is_table(batch[0])):
        return batch, None, None
    if len(batch) > 3:
        raise InputError(f"{origin} is a tuple of {len(batch)}; expected (X, y) or (X, y, weight)")
    table, label, weight = (*batch, None, None)[:3]
    return table, label, weight


def first_batch_schema(part: TypedPart) -> Schema:
    """Return the schema of a whole table from its first batch.

    A numeric column without values counts as EMPTY, since pandas gives it the type float whatever follows.
    """
    layout = part.table.layout
    if layout.schema.names is None:
        return layout.schema
    kinds = layout.schema.all_kinds().copy()
    empty = np.flatnonzero(layout.is_plain)
    for batch in part.batches(empty, LOOKING_LIMITS, ReadRules()) if len(empty) else ():
        is_empty = np.isnan(batch.values).all(axis=0)[batch.positions]
        if not (empty := np.intersect1d(empty, np.flatnonzero(layout.is_plain)[is_empty])).size:
            break
    kinds[empty] = ColumnKind.EMPTY
    return layout.schema.with_kinds(kinds)


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Test against classes of a module without importing it. If it is not imported, no such value can exist."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def is_sparse(data: Any) -> bool:
    return is_instance(data, "scipy.sparse", "sparray", "spmatrix")


def as_vector(values: Any, description: str, rows: int | None, may_be_text: bool = False) -> Any:
    """Return labels, weights or the like as a NumPy or CuPy vector of `rows` values. An array is not copied."""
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
        raise InputError(f"{description} must have one value for {wanted}, but its shape is {vector.shape}")
    if vector.dtype.kind not in NUMERIC_KINDS and not (may_be_text and vector.dtype.kind in TEXT_KINDS):
        raise InputError(f"{description} must be numbers, not {vector.dtype}")
    return vector


def is_stacked(data: Any) -> bool:
    """Return whether the data is a `Sequence`, or a list of those or of matrices whose rows follow each other."""
    if not isinstance(data, list):
        return _is_row_sequence(data)
    return bool(data) and all(_is_row_sequence(each) or getattr(each, "ndim", None) == 2 for each in data)


def stacked_batches(data: Any) -> Iterator[Any]:
    """Yield the matrices of stacked data in order, and each `Sequence` in batches of its `batch_size`."""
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
    """Recognise a `Sequence` by its methods, so that LightGBM's base class serves as well as ours."""
    return all(hasattr(type(value), name) for name in ("batch_size", "__len__", "__getitem__"))


def _is_table(value: Any) -> bool:
    """Return whether the first item of a tuple is a table, as in `(X, y)`, and not the first of some rows."""
    if is_stacked(value):
        return True
    if isinstance(value, np.ndarray):
        return value.ndim == 2 or value.dtype.names is not None
    return not isinstance(value, Sequence | np.generic | int | float) and getattr(value, "ndim", 2) == 2


def _as_table(data: Any, origin: str, opening: Opening) -> Table:
    """Return the reader for a table in memory. A new type of table needs one more branch here."""
    if is_instance(data, "pandas", "DataFrame"):
        from oocgbm.readers.typed.pandas_frame import PandasFrame

        return PandasFrame(data, origin, opening)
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
            raise InputError(f"{origin} is not a table of numbers: {error}") from None
    if isinstance(data, np.ndarray) and (data.dtype.names or data.dtype == object):
        return StructuredArray(data, origin, opening)
    if isinstance(data, np.ndarray) or (is_on_gpu(data) and hasattr(data, "strides")):
        return Matrix(data, origin)
    raise InputError(
        f"{origin} is a {type(data).__name__}; expected a NumPy, CuPy, SciPy, zarr or dask array, "
        "a pandas, Polars or dask frame, or an Arrow table"
    )


def open_batches(make_batches: Callable[[], Iterable[Any]], opening: Opening) -> Source:
    """Open the tables that a function yields as one source. The function is called again for each pass."""
    empty_schemas: list[Schema] = []

    def read_batches() -> Generator[TypedPart, None, None]:
        batches = make_batches()
        if not isinstance(batches, Iterable):
            raise InputError(f"the batch function must return an iterator, not a {type(batches).__name__}")
        number = first_row = 0
        # Nothing here may hold a batch while the next is made (`enumerate` would): two may not fit the GPU.
        for batch in _in_memory(batches):
            part = as_part(batch, f"batch {number}", opening)
            del batch
            part.first_row = first_row
            # An empty frame often has no types, or not even columns.
            if part.rows:
                yield part
            else:
                empty_schemas[:] = [part.table.layout.schema]
            part.release()
            number, first_row = number + 1, first_row + part.rows

    # The first batch gives the columns. The first pass carries on from it, so that no batch is made for nothing.
    started = read_batches()
    first = next(started, None)
    if first is not None:
        schema, unread = first_batch_schema(first), [first]
        first.kinds = schema.kinds
    elif empty_schemas:
        schema, unread = empty_schemas[0], []
    else:
        raise InputError("the data has no rows: it came in no batches")

    def parts() -> Generator[Part, None, None]:
        rest = started if unread else read_batches()
        # A pass that stops early must let go of its batch.
        with contextlib.closing(rest):
            if unread:
                yield unread.pop()
            for part in rest:
                yield in_order_of(schema, part)

    return Source(schema, parts)


def is_dask(table: Any) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(table)


def is_lazy(table: Any) -> bool:
    """Return whether the table makes its rows in batches: a stack of tables, a LazyFrame or an Arrow dataset."""
    if is_stacked(table):
        return True
    return is_instance(table, "polars", "LazyFrame") or is_instance(table, "pyarrow.dataset", "Dataset", "Scanner")


def _in_memory(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield batches that are in memory. A batch that is itself a lazy table gives several."""
    for batch in batches:
        table, label, weight = split_batch(batch, "a batch")
        if is_dask(table):
            from oocgbm.readers.objects.dask_input import compute_in_turn

            yield from compute_in_turn(table, label, weight)
        elif is_lazy(table) or is_instance(table, "pyarrow", "RecordBatchReader"):
            yield from _with_vectors(_run_lazy(table), {"label": label, "weight": weight})
        else:
            yield batch
        del batch, table, label, weight


def _run_lazy(table: Any) -> Iterable[Any]:
    if is_stacked(table):
        return stacked_batches(table)
    is_polars = is_instance(table, "polars", "LazyFrame")
    if not is_polars and not is_instance(table, "pyarrow.dataset", "Dataset"):
        return table.to_batches() if hasattr(table, "to_batches") else table
    width = len(table.collect_schema() if is_polars else table.schema)
    rows = max(_LEAST_ROWS_IN_A_LAZY_BATCH, _CELLS_IN_A_LAZY_BATCH // max(width, 1))
    if not is_polars:
        return table.to_batches(batch_size=rows, batch_readahead=1, fragment_readahead=1)
    if not hasattr(table, "collect_batches"):
        raise InputError("this version of Polars cannot run a LazyFrame in batches; upgrade it, or call collect()")
    return table.collect_batches(chunk_size=rows)


def _with_vectors(tables: Iterable[Any], given: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Yield each table with its share of the label and the weight, which cover the rows of all tables."""
    vectors = {
        role: as_vector(each, f"the {role}", None, role == "label") for role, each in given.items() if each is not None
    }
    row = 0
    for table in tables:
        start, row = row, row + table.shape[0]
        for role, vector in vectors.items():
            if len(vector) < row:
                raise InputError(f"the {role} has {len(vector):,} values, but the data has more rows")
        yield table, *(vectors[role][start:row] if role in vectors else None for role in given)
    for role, vector in vectors.items():
        if len(vector) > row:
            raise InputError(f"the {role} has {len(vector):,} values, but the data has {row:,} rows")
