"""Gives a stored matrix names for its columns, and puts the annotations of its rows on their right."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.annotations import AskedColumns
from oocgbm.readers.source import ReadLimits, Schema
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.typed.field_columns import Layout
from oocgbm.readers.typed.table import FrameBatch, SparseBatch, StoredTable, Table, TypedBatch
from oocgbm.readers.values.arrow_columns import kind_of
from oocgbm.runtime.user_text import quote
from oocgbm_storage.names import Names

# Returns an annotation's values in the rows from a start to a stop.
ReadRows = Callable[[int, int], pa.Array]


class Annotations(NamedTuple):
    """By name, a function that opens each annotation of a file's rows. The one called `id_name` has their ids."""

    openers: Mapping[str, Callable[[], ReadRows]]
    id_name: str


class AnnotatedMatrix(StoredTable):
    """A `matrix` whose columns have these `names`, followed by those of its `annotations` that are `asked` for."""

    def __init__(
        self, matrix: StoredTable, names: Sequence[str], annotations: Annotations, asked: AskedColumns
    ) -> None:
        origin, self._width = matrix.layout.schema.origin, len(names)
        chosen, roles = asked.choose(list(annotations.openers), annotations.id_name, None, len(names))
        all_names = Names.join([names, chosen])
        for column in all_names.repeats()[:1]:
            raise InputError(
                f"{origin}: more than one column is named {quote(all_names[column])}; make the names unique"
            )
        self._matrix: Table = matrix
        self._readers = [annotations.openers[name]() for name in chosen]
        kinds = np.append(np.zeros(len(names), np.uint8), [kind_of(read(0, 0).type) for read in self._readers])
        schema = Schema(origin, len(all_names), all_names, own_roles=roles).with_kinds(kinds.astype(np.uint8))
        is_of_matrix = np.arange(schema.width) < len(names)
        self.layout = Layout(schema, np.arange(schema.width), np.broadcast_to(-1, schema.width), is_of_matrix, {})
        self.sparse_fields = None if matrix.sparse_fields is None else is_of_matrix
        self.rows, self.cuts, self.sizes, self.held_bytes = matrix.rows, matrix.cuts, matrix.sizes, matrix.held_bytes
        self.metadata_bytes = matrix.metadata_bytes + all_names.nbytes

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> int | None:
        return self._matrix.most_columns(start, stop, limits)

    def sparse_columns(self, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        return self._matrix.sparse_columns(fields, limits) if (fields < self._width).all() else None

    def narrowed(self, fields: np.ndarray) -> Table:
        narrow = copy.copy(self)
        narrow._matrix = self._matrix.narrowed(fields[fields < self._width])
        return narrow

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        own = fields[fields < self._width]
        if not len(own) and self.sparse_fields is None:
            own = np.zeros(1, np.int64)
        for batch in self._matrix.batches(start, stop, own, limits):
            field, start = functools.partial(self._field, batch, start), start + batch.rows
            if isinstance(batch, SparseBatch):
                yield SparseBatch(
                    dataclasses.replace(batch.entries, width=self.layout.schema.width), batch.numbers, field
                )
            else:
                yield FrameBatch(batch.rows, batch.numbers, field)

    def _field(self, batch: TypedBatch, start: int, field: int) -> pa.Array:
        return (
            batch.field(field) if field < self._width else self._readers[field - self._width](start, start + batch.rows)
        )
