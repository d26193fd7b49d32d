"""Turns a typed table's fields into the batches that binning and prediction read, whatever the format."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import (
    BadRow,
    Batch,
    ColumnKind,
    Part,
    ReadLimits,
    ReadRules,
    TextInEmptyColumns,
    host_columns,
    is_on_gpu,
)
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.typed.matrix import MatrixBatch
from oocgbm.readers.typed.table import SparseBatch, Table, TypedBatch, row_ranges, rows_to_copy
from oocgbm.readers.values.arrow_columns import as_names, as_numbers, kind_of
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

_ROWS_WORTH_MEASURING = 256
_MEASURING_BYTES_PER_FIELD = 1 << 16
_COPIES_OF_TEXT = 2
_DATES_AND_NUMBERS = ({ColumnKind.DATE, ColumnKind.NUMBER}, {ColumnKind.DATE, ColumnKind.BOOLEAN})


@dataclasses.dataclass
class TypedPart(Part):
    """Rows [start, stop) of a typed table."""

    table: Table
    start: int
    stop: int
    kinds: np.ndarray | None  # the `ColumnKind` that each column has in the whole source
    origin: str  # names the file or the data in error messages
    first_row: int = 0  # the number that error messages give to the table's first row
    may_drop_rows: bool = False  # if bad rows may be skipped, all columns of a row must be read together
    label: Any = None
    weight: Any = None
    path: Location | None = None

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def release(self) -> None:
        """Drop the references to the table, labels and weights, so that their memory is free for the next batch."""
        del self.table, self.label, self.weight

    def most_columns(self, limits: ReadLimits) -> int | None:
        return None if self.may_drop_rows else self.table.most_columns(self.start, self.stop, limits)

    def sparse_columns(self, columns: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        if self.may_drop_rows or self.rows < self.table.rows:
            return None
        return self.table.sparse_columns(self.table.layout.fields[columns], limits)

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        request: _Request | _SparseRequest
        columns, is_sparse = np.asarray(columns, np.int64), self.table.sparse_fields
        if rules.allows_sparse and is_sparse is not None and is_sparse[self.table.layout.fields[columns]].any():
            request = _SparseRequest(self, columns, rules, is_sparse)
        else:
            request = _Request(self, columns, rules)
        if self.rows and self.table.rows > _ROWS_WORTH_MEASURING:
            self._measure_text(request.fields)
        row = self.start
        limits = dataclasses.replace(limits, allows_views=not request.is_copied)
        is_read = len(request.fields) or isinstance(request, _SparseRequest)
        table = self.table
        if is_read and is_sparse is not None:
            table = table.narrowed(np.append(request.fields, table.layout.fields[columns]))
        batches = table.batches(self.start, self.stop, request.fields, limits) if is_read else self._bare(limits)
        for typed in batches:
            label, weight = (None if v is None else v[row : row + typed.rows] for v in (self.label, self.weight))
            yield request.batch(typed, _place_rows(self.origin, self.first_row + row), label, weight)
            row += typed.rows

    def _bare(self, limits: ReadLimits) -> Iterator[TypedBatch]:
        """Return batches without fields, for a caller that wants only the rows, or the vectors beside them."""
        ranges = row_ranges(self.start, self.stop, rows_to_copy(limits, 0))
        return (MatrixBatch(np.empty((last - first, 0))) for first, last in ranges)

    def _measure_text(self, fields: np.ndarray) -> None:
        """Read a few rows to estimate `Layout.field_bytes` for the text among `fields`, as no metadata gives it."""
        layout = self.table.layout
        if not (unmeasured := sorted(layout.unmeasured.intersection(fields.tolist()))):
            return
        layout.unmeasured.difference_update(unmeasured)
        limits = ReadLimits(_MEASURING_BYTES_PER_FIELD * len(unmeasured), threads=1, allows_views=False)
        fields = np.array(unmeasured)
        rows = next(self.table.narrowed(fields).batches(self.start, self.stop, fields, limits))
        for field in unmeasured:
            if not pa.types.is_dictionary((column := rows.field(field)).type):
                layout.field_bytes[field] += _COPIES_OF_TEXT * column.nbytes // rows.rows


class _Request:
    """The columns wanted from a part, grouped by how they are read. A *slot* is an index among the distinct columns."""

    def __init__(self, part: TypedPart, columns: np.ndarray, rules: ReadRules) -> None:
        self._layout = layout = part.table.layout
        self._rules, self._path = rules, part.path
        self._columns, self._slot_of = np.unique(columns, return_inverse=True)
        self._kinds = np.zeros(len(self._columns), np.uint8) if part.kinds is None else part.kinds[self._columns]
        is_settled = np.isin(self._columns, list(rules.expected))
        self._kinds[is_settled] = [rules.expected[column] for column in self._columns[is_settled].tolist()]
        self._verbatim = np.array(rules.verbatim, np.int64)
        self._is_text = np.isin(self._columns, list(rules.as_text))
        fields = layout.fields[self._columns]
        is_plain = layout.is_plain[self._columns] & ~self._is_text & (self._kinds != ColumnKind.DATE)
        is_listed = (layout.elements[self._columns] >= 0) & ~self._is_text
        self._plain = np.flatnonzero(is_plain)
        self._listed = {
            field: np.flatnonzero(is_listed & (fields == field)) for field in set(fields[is_listed].tolist())
        }
        self._others = np.flatnonzero(~is_plain & ~is_listed).tolist()
        self.fields = np.flatnonzero(np.bincount(np.append(fields, layout.fields[self._verbatim])))
        self.is_copied = len(self._plain) < len(self._columns) or len(self._verbatim) > 0 or rules.will_be_copied

    def batch(self, rows: TypedBatch, place: Callable[[int], str], label: Any, weight: Any) -> Batch:
        matrices = [
            (slots, self._layout.expand(field, rows.field(field), place), self._layout.elements[self._columns[slots]])
            for field, slots in self._listed.items()
        ]
        if len(self._plain):
            matrices.append((self._plain, *rows.numbers(self._layout.fields[self._columns[self._plain]])))
        positions = np.arange(len(self._columns))
        if len(matrices) == 1 and not self._others:
            slots, values, positions[slots] = matrices[0]
        else:
            values = np.empty((rows.rows, len(positions)), order="F")
            for slots, numbers, places in matrices:
                values[:, slots] = host_columns(numbers, places)
        names, bad_fields = self._read_others(rows, place, values)
        asked_as_text = np.flatnonzero(self._is_text[self._slot_of]).tolist()
        batch = Batch(
            values,
            positions[self._slot_of],
            place,
            label,
            weight,
            dictionaries={index: names[self._slot_of[index]] for index in asked_as_text},
            verbatim=[self._column(rows, column, place) for column in self._verbatim],
            path=self._path,
        )
        return self._apply_bad_rows(batch, bad_fields) if bad_fields else batch

    def _column(self, rows: TypedBatch, column: int, place: Callable[[int], str]) -> pa.Array:
        field = rows.field(int(self._layout.fields[column]))
        return field if self._layout.elements[column] < 0 else self._layout.element(column, field, place)

    def _read_others(
        self, rows: TypedBatch, place: Callable[[int], str], values: np.ndarray
    ) -> tuple[dict[int, pa.Array], dict[int, str]]:
        """Convert the columns that are neither plain numbers nor lists, such as text and dates, into `values`.

        Return each text column's category names by its index in `values`, and an error message by bad row.
        """
        names, not_empty = {}, []
        bad_fields: dict[int, str] = {}
        schema = self._layout.schema
        for slot in self._others:
            column, described = self._column(rows, self._columns[slot], place), schema.describe(self._columns[slot])
            if column.null_count == len(column):
                column = pa.nulls(len(column))
            if kind_of(column.type) == ColumnKind.UNREADABLE:
                raise InputError(
                    f"{schema.origin}: {described} holds {quote(str(column.type))[1:-1]}, "
                    "which is neither numbers nor text; convert it, or name it in ignore_column"
                )
            try:
                if self._is_text[slot]:
                    values[:, slot], names[slot] = as_names(column, self._rules.missing)
                    continue
                expected = self._rules.expected.get(self._columns[slot])
                values[:, slot], is_bad = as_numbers(column, self._rules.missing, expected)
            except pa.ArrowInvalid:
                raise InputError(
                    f"{schema.origin}: {described} holds bytes that are not UTF-8 text; name it in ignore_column"
                ) from None
            is_absent, kinds = np.isnan(values[:, slot]), {schema.all_kinds()[self._columns[slot]], self._kinds[slot]}
            if kinds in _DATES_AND_NUMBERS and not is_absent.all():
                raise InputError(
                    f"{place(int(is_absent.argmin()))}, {described}: the column holds dates in some rows of the table "
                    "and numbers in others; give it one type, or name it in ignore_column"
                )
            if is_bad is not None and is_bad.any():
                if self._kinds[slot] == ColumnKind.EMPTY or self._columns[slot] in self._rules.may_be_text:
                    not_empty.append(int(self._columns[slot]))
                values[is_bad, slot] = np.nan
                for row in np.flatnonzero(is_bad)[: 1 if self._rules.bad_rows == "error" else None].tolist():
                    noun = "date" if expected == ColumnKind.DATE else "number"
                    bad_fields.setdefault(row, f"{described}: {quote(str(column[row].as_py()))} is not a {noun}")
        if not_empty:
            raise TextInEmptyColumns(not_empty)
        return names, bad_fields

    def _apply_bad_rows(self, batch: Batch, bad_fields: dict[int, str]) -> Batch:
        """Raise, drop the rows or keep them, as the parameter `bad_rows` says. `bad_fields` has a message by row."""
        is_skipped = self._rules.bad_rows == "skip"
        bad_rows = [
            BadRow(f"{batch.place(row)}, {bad_fields[row]}", is_skipped, row - (number if is_skipped else 0))
            for number, row in enumerate(sorted(bad_fields))
        ]
        if self._rules.bad_rows == "error":
            raise InputError(
                f"{bad_rows[0].message}; mend it, name the column in categorical_feature or ignore_column, "
                "or set bad_rows=skip or bad_rows=missing"
            )
        if not is_skipped:
            return dataclasses.replace(batch, bad_rows=bad_rows)
        kept = np.delete(np.arange(batch.rows), list(bad_fields))
        beside = batch.label, batch.weight
        label, weight = (None if v is None else (v.get() if is_on_gpu(v) else v)[kept] for v in beside)
        return dataclasses.replace(
            batch,
            values=batch.values[kept],
            place=lambda row: batch.place(int(kept[row])),
            label=label,
            weight=weight,
            verbatim=[_take_rows(column, kept) for column in batch.verbatim],
            bad_rows=bad_rows,
        )


class _SparseRequest:
    """The columns wanted from a sparse table. Those that are dense, or are read as text, join the entries."""

    def __init__(self, part: TypedPart, columns: np.ndarray, rules: ReadRules, is_sparse: np.ndarray) -> None:
        self._positions = part.table.layout.fields[columns]
        self._dense = np.flatnonzero(~is_sparse[self._positions] | np.isin(columns, list(rules.as_text)))
        self._positions[self._dense] = len(is_sparse) + np.arange(len(self._dense))
        self._request = _Request(part, columns[self._dense], rules)
        self.fields, self.is_copied = self._request.fields, self._request.is_copied

    def batch(self, rows: TypedBatch, place: Callable[[int], str], label: Any, weight: Any) -> Batch:
        assert isinstance(rows, SparseBatch)
        batch, entries = self._request.batch(rows, place, label, weight), rows.entries
        if batch.rows < rows.rows:
            skipped = np.array([bad.rows_before for bad in batch.bad_rows]) + np.arange(len(batch.bad_rows))
            entries = entries[np.delete(np.arange(rows.rows), skipped)]
        return dataclasses.replace(
            batch,
            values=entries.beside(batch.values[:, batch.positions]),
            positions=self._positions,
            dictionaries={int(self._dense[index]): names for index, names in batch.dictionaries.items()},
        )


def _place_rows(origin: str, first_row: int) -> Callable[[int], str]:
    return lambda row: f"{origin}, row {first_row + row} (counting from 0)"


def _take_rows(column: pa.Array, rows: np.ndarray) -> pa.Array:
    return (column.cast(pa.large_string()) if column.type == pa.string_view() else column).take(rows)
