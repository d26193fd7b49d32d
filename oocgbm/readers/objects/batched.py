"""A table that comes in batches, from a function or from a lazy table."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from oocgbm.errors import InputError
from oocgbm.readers.objects.sparse_batches import join_sparse_batches
from oocgbm.readers.objects.tables import (
    as_part,
    as_vector,
    first_batch_schema,
    in_order_of,
    is_instance,
    is_stacked,
    split_batch,
    stacked_batches,
)
from oocgbm.readers.source import Part, Schema, Source
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.part import TypedPart

_CELLS_IN_A_LAZY_BATCH = 1 << 21
_LEAST_ROWS_IN_A_LAZY_BATCH = 64


def open_batches(make_batches: Callable[[], Iterable[Any]], opening: Opening) -> Source:
    """Open the tables that a function yields as one source. The function is called again for each pass."""
    empty_schemas: list[Schema] = []

    def read_batches() -> Generator[TypedPart, None, None]:
        batches = make_batches()
        if not isinstance(batches, Iterable):
            raise InputError(f"the batch function must return an iterator, not a {type(batches).__name__}")
        number = first_row = 0
        # Nothing here may hold a batch while the next is made (`enumerate` would): two may not fit the GPU.
        for batch, count in join_sparse_batches(_in_memory(batches)):
            part = as_part(batch, f"batch {number}", opening)
            del batch
            part.first_row = first_row
            # An empty frame often has no types, or not even columns.
            if part.rows:
                yield part
            else:
                empty_schemas[:] = [part.table.layout.schema]
            part.release()
            number, first_row = number + count, first_row + part.rows

    # The first batch gives the columns. The first pass carries on from it, so that no batch is made for nothing.
    started = read_batches()
    first = next(started, None)
    is_sparse = first is not None and first.table.sparse_fields is not None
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

    return Source(schema, parts, is_sparse=is_sparse)


def is_dask(table: Any) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(table)


def is_lazy(table: Any) -> bool:
    """Return whether `table` is read in batches: an `oocgbm.Sequence`, list of matrices, LazyFrame or Arrow dataset."""
    if is_stacked(table):
        return True
    return is_instance(table, "polars", "LazyFrame") or is_instance(table, "pyarrow.dataset", "Dataset", "Scanner")


def _in_memory(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield each of `batches` as a table in memory. A lazy or dask table is computed, and may give several."""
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
    """Yield `(table, y, weight)` for each table, with its rows of `given["label"]` and `given["weight"]`, or None."""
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
