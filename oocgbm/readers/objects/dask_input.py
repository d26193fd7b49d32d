"""Opens dask arrays and frames. Each partition is one piece, and is computed by the process that reads it."""

import functools
from collections.abc import Generator, Iterator
from typing import Any

import dask
import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.objects.dask_order import check_row_order
from oocgbm.readers.objects.tables import as_part, as_vector, first_batch_schema, holds_sparse, in_order_of
from oocgbm.readers.source import ColumnKind, Part, Piece, Schema, Source
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.matrix import matrix_layout

_GUESSED_PARTITION_BYTES = 128 << 20


def open_dask(table: Any, label: Any, weight: Any, opening: Opening) -> Source:
    partitions, lengths = _partitions(table, label, weight)
    schema = _find_schema(table, partitions, opening)
    pieces: list[Piece] = []
    first_row = None if lengths is None else 0
    for number, partition in enumerate(partitions):
        rows = None if lengths is None else lengths[number]
        size = _GUESSED_PARTITION_BYTES if rows is None else 8 * rows * schema.width
        read = functools.partial(_read_partition, f"partition {number}", schema, opening, first_row, rows)
        pieces.append(Piece(read, rows, size, partition))
        first_row = None if rows is None else (first_row or 0) + rows

    def parts() -> Generator[Part, None, None]:
        for piece in pieces:
            yield from piece.parts(piece.needs.compute())

    rows, is_sparse = None if lengths is None else sum(lengths), holds_sparse(table._meta)
    return Source(schema, parts, rows, is_sparse=is_sparse, pieces=lambda piece_bytes, spread: pieces)


def compute_in_turn(table: Any, label: Any, weight: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield `(X, y, weight)` in memory for each partition of the dask `table`, computing one at a time."""
    return (partition.compute() for partition in _partitions(table, label, weight)[0])


def _read_partition(
    origin: str, schema: Schema, opening: Opening, first_row: int | None, rows: int | None, computed: Any
) -> Generator[Part, None, None]:
    part = as_part(computed, origin, opening)
    if rows not in (None, part.rows):
        raise InputError(f"{origin} has {part.rows:,} rows, but the collection's chunks say {rows:,}")
    if part.rows:
        part.origin, part.first_row = (origin, 0) if first_row is None else (part.origin, first_row)
        yield in_order_of(schema, part)


def _partitions(table: Any, label: Any, weight: Any) -> tuple[list[Any], list[int] | None]:
    """Return a delayed `(X, y, weight)` for each partition, and the partitions' row counts, or None if unknown."""
    if _is_array(table):
        if table.ndim != 2:
            matrix_layout("the data", table.shape, table.dtype)
        if table.numblocks[1] > 1:
            # Whole rows of a wide array would be far larger than its chunks.
            table = table.rechunk({1: -1} if _lengths(table) is None else {0: "auto", 1: -1})
    elif not hasattr(table, "columns"):
        raise InputError(f"the data is a dask {type(table).__name__}; expected a dask array or frame")
    chunks, lengths = _delayed_chunks(table), _lengths(table)
    check_row_order(table, "the data")
    beside: list[list[Any]] = []
    for role, vector in (("label", label), ("weight", weight)):
        if dask.is_dask_collection(vector):
            check_row_order(vector, f"the {role}")
        if vector is None:
            beside.append([None] * len(chunks))
        elif dask.is_dask_collection(vector) and _is_cut_alike(vector, lengths, len(chunks)):
            beside.append(_delayed_chunks(vector))
        else:
            lengths = lengths or _count_rows(chunks)
            beside.append(_cut_vector(vector, role, lengths))
    return [dask.delayed(_as_tuple)(*each) for each in zip(chunks, *beside, strict=True)], lengths


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _is_array(collection: Any) -> bool:
    return hasattr(collection, "numblocks")


def _delayed_chunks(collection: Any) -> list[Any]:
    return list(collection.to_delayed().ravel() if _is_array(collection) else collection.to_delayed())


def _lengths(collection: Any) -> list[int] | None:
    return list(collection.chunks[0]) if _is_array(collection) and not np.isnan(collection.chunks[0]).any() else None


def _count_rows(chunks: list[Any]) -> list[int]:
    return list(dask.compute(*(chunk.shape[0] for chunk in chunks)))


def _is_cut_alike(vector: Any, lengths: list[int] | None, partitions: int) -> bool:
    """Return whether `vector` is partitioned like the table: by row `lengths`, or by count if neither has lengths."""
    vector_lengths = _lengths(vector)
    return vector_lengths == lengths if vector_lengths or lengths else vector.npartitions == partitions


def _cut_vector(vector: Any, role: str, lengths: list[int]) -> list[Any]:
    rows, description = sum(lengths), f"the data: the {role}"
    if not dask.is_dask_collection(vector):
        vector, ends = as_vector(vector, description, rows, role == "label"), np.cumsum(lengths).tolist()
        return [
            dask.delayed(vector[end - length : end], traverse=False) for end, length in zip(ends, lengths, strict=True)
        ]
    if not _is_array(vector):
        vector = vector.to_dask_array(lengths=True)
    elif _lengths(vector) is None:
        vector = vector.copy().compute_chunk_sizes()
    if vector.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{description} must have one value for each of the {rows} rows, but its shape is {vector.shape}"
        )
    return _delayed_chunks(vector.rechunk({0: tuple(lengths)}))


def _find_schema(table: Any, partitions: list[Any], opening: Opening) -> Schema:
    """Return a dask table's schema from its dtypes or, where they do not tell, from its first partition with rows."""
    if _is_array(table) and table.dtype.kind != "O" and not np.isnan(table.shape[1]):
        return matrix_layout("the data", table.shape, table.dtype).schema
    schema = None
    if not _is_array(table):
        schema = as_part(table._meta, "the data", opening).table.layout.schema
        if not np.isin(schema.all_kinds(), (ColumnKind.EMPTY, ColumnKind.UNREADABLE)).any():
            return schema
    for partition in partitions:
        rows, schema, list_lengths = dask.delayed(functools.partial(_describe, opening))(partition).compute()
        if rows:
            opening.list_lengths.update(list_lengths)
            break
    assert schema is not None
    return schema


def _describe(opening: Opening, batch: Any) -> tuple[int, Schema, dict[str, int]]:
    part = as_part(batch, "the data", opening)
    return part.rows, first_batch_schema(part), opening.list_lengths
