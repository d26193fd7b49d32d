"""Reads the columns that a model uses from a table to predict, with the model's codes in place of category names."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.columns.expectations import Expectations
from oocgbm.columns.model_categories import NewCategories, codes_of_names, warn_of_new_categories
from oocgbm.columns.model_columns import TrainingLayout, find_id_column, find_model_columns, present_columns
from oocgbm.columns.names import count_kept
from oocgbm.columns.roles import expect_header
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.readers.inputs import open_source
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import (
    Batch,
    ColumnKind,
    Part,
    ReadLimits,
    ReadRules,
    TextInEmptyColumns,
    has_own_names,
    host_columns,
)
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.runtime.progress import log
from oocgbm_storage import Names

_MOST_BATCH_BYTES = 64 << 20
_MOST_LISTED_BAD_ROWS = 10


class ValueBatch(NamedTuple):
    """A batch of rows in prediction. `values` holds the model's features at first, and the rows' predictions later."""

    values: Any  # an array; the features of a sparse table are `SparseRows`
    ids: pa.Table | None = None  # one column, under its name in the input
    is_skipped: np.ndarray | None = None  # marks the rows that only hold the place of an unreadable one


class ReadTally:
    """Counts bad rows and unseen categories in prediction. A worker's tally is quiet: the client adds and logs it."""

    def __init__(self, columns: int, *, is_quiet: bool = False) -> None:
        self.bad_rows = self.skipped_rows = 0
        self.known_rows, self.unseen_rows = np.zeros((2, columns), np.int64)  # by column of categories
        self.new_categories: dict[int, NewCategories] = {}  # for each column that has had no known category yet
        self._messages: list[str] = []
        self._is_quiet = is_quiet

    def note_bad_rows(self, batch: Batch) -> None:
        self._report([row.message for row in batch.bad_rows])
        self.bad_rows += len(batch.bad_rows)
        self.skipped_rows += sum(row.is_skipped for row in batch.bad_rows)

    def add(self, later: "ReadTally") -> None:
        self._report(later._messages)
        self.bad_rows += later.bad_rows
        self.skipped_rows += later.skipped_rows
        self.known_rows += later.known_rows
        self.unseen_rows += later.unseen_rows
        for index, new in later.new_categories.items():
            self.new_categories.setdefault(index, NewCategories(new.known)).add(new)

    def _report(self, messages: list[str]) -> None:
        for message in messages[: _MOST_LISTED_BAD_ROWS - len(self._messages)]:
            self._messages.append(message)
            if not self._is_quiet:
                log.warning("%s", message)


class ModelInput:
    """An open table to predict, in which a model's features can be found.

    Columns are matched by name if both sides have names. Otherwise they go by position, and a file with one column too
    many has its label at `label_index`.
    """

    def __init__(self, data: Any, params: Params, precedent: Precedent, label_index: int = 0) -> None:
        self.source = open_source(data, params, header=expect_header(params), precedent=precedent)
        self.params, self.names = params, precedent.names_in(self.source.schema.names)
        self.record, self._features = precedent.record_under(params), len(self.names)
        self.layout = TrainingLayout(label_index, precedent.record.left_out)
        if params.predict_disable_shape_check:
            self._accept_any_width()

    def _accept_any_width(self) -> None:
        """For `predict_disable_shape_check`: lets a table whose columns match by position have any number of them."""
        source, params, schema = self.source, self.params, self.source.schema
        is_exact_matrix = source.is_bare_matrix and schema.width == self._features
        if is_exact_matrix or (schema.names is not None and has_own_names(self.names)):
            return
        width = schema.width - count_kept(schema, params)
        if width != self._features:
            # As in LightGBM, a file lacks its label only if that makes the numbers agree.
            has_label = bool(source.is_files or params.label_column) and params.label_column != NO_LABEL
            self.names = Names.defaults(width - has_label)

    def columns(self) -> dict[int, int]:
        """Returns the column of each of the model's features that the table has."""
        found = present_columns(self.source, self.params, self.names, self.layout)
        return {feature: column for feature, column in found.items() if feature < self._features}

    def text_features(self) -> list[int]:
        kinds = self.source.schema.kinds
        return [] if kinds is None else [f for f, column in self.columns().items() if kinds[column] == ColumnKind.TEXT]


class ModelReader:
    """Reads a model's `used` features from a table, dense or sparse. It can be pickled, and shared by threads.

    `categories` lists each text feature's names in the order of their codes, and any other name becomes NaN. The
    features in `coded` come as codes already.
    """

    def __init__(
        self,
        table: ModelInput,
        used: np.ndarray,
        categories: Mapping[int, Sequence[str]],
        limits: ReadLimits,
        *,
        with_ids: bool = False,
        coded: Sequence[int] = (),
    ) -> None:
        source, params, used = table.source, table.params, np.asarray(used, np.int64)
        self._schema, self._limits = source.schema, limits
        try:
            self._columns = columns = find_model_columns(source, params, table.names, used, table.layout)
        except InputError as error:
            if source.schema.names is not None and has_own_names(table.names) and params.absent_columns == "error":
                error.add_note("Add its table with join=, or predict without it with absent_columns=missing")
            raise
        self._expectations = Expectations.of(
            source, table.record, used, columns, is_numerical=np.ones(len(used), bool), names=categories, coded=coded
        )
        known = self._expectations.categories
        self._names = {index: known[column].names for index, column in enumerate(columns.tolist()) if column in known}
        id_column = find_id_column(source, params, len(table.names), table.layout) if with_ids else None
        verbatim = () if id_column is None else (id_column[1],)
        # In LibSVM an absent cell of a text feature would need a category's code.
        allows_sparse = not (known and source.schema.starts_with_label)
        self._rules = ReadRules(frozenset(known), verbatim, params.bad_rows, allows_sparse=allows_sparse)
        self._id_name = "" if id_column is None else id_column[0]

    def new_tally(self, *, is_quiet: bool = False) -> ReadTally:
        return ReadTally(len(self._columns), is_quiet=is_quiet)

    def read(self, parts: Generator[Part, None, None], tally: ReadTally | None = None) -> Iterator[ValueBatch]:
        """Yields the batches of `parts` in order, then warns of bad rows. With a `tally`, the caller calls `sum_up`."""
        counted = tally or self.new_tally()
        with contextlib.closing(parts):
            for part in parts:
                yield from self._rows_of(part, counted)
        if tally is None:
            self.sum_up(counted)

    def _rows_of(self, part: Part, tally: ReadTally) -> Iterator[ValueBatch]:
        most = part.most_columns(self._limits)
        try:
            if most is None or most >= len(self._columns):
                yield from self._whole_rows(part, tally)
            else:
                yield from self._windows(part, most, tally)
        except TextInEmptyColumns as error:
            column = self._schema.describe(error.args[0][0])
            raise InputError(
                f"{self._schema.origin}: {column} holds text, but the model takes it for numbers"
            ) from None

    def sum_up(self, tally: ReadTally) -> None:
        """Warns of the whole table's bad rows and unseen categories, and refuses categories that seem renamed."""
        if tally.bad_rows:
            log.warning(
                "bad_rows=%s: %s rows could not be read and are predicted as nan, and %s had fields read as missing",
                self._rules.bad_rows,
                f"{tally.skipped_rows:,}",
                f"{tally.bad_rows - tally.skipped_rows:,}",
            )
        # One unseen category is ordinary, but a whole column of them is likely a mistake, such as codes for names.
        for index in np.flatnonzero((tally.known_rows == 0) & (tally.unseen_rows > 1)).tolist():
            column = f"{self._schema.origin}: {self._schema.describe(self._columns[index])}"
            if self._rules.bad_rows != "missing":
                tally.new_categories[index].check(column, tally.unseen_rows[index])
            warn_of_new_categories(column, self._names[index][:2].to_pylist())

    def _whole_rows(self, part: Part, tally: ReadTally) -> Iterator[ValueBatch]:
        limits = self._limits
        batch_bytes = min(limits.memory // 2, limits.gpu_memory, _MOST_BATCH_BYTES)
        dense_step = max(1, batch_bytes // (8 * len(self._columns) + 8))
        for batch in self._expectations.batches(part, self._columns, limits, self._rules):
            tally.note_bad_rows(batch)
            gaps = np.array([row.rows_before for row in batch.bad_rows if row.is_skipped], np.int64)
            is_sparse = isinstance(batch.values, SparseRows)
            step = max(batch.rows, 1) if is_sparse else dense_step
            for start in range(0, batch.rows, step):
                rows = slice(start, start + step)
                values = (
                    self._entries(batch, tally)
                    if is_sparse
                    else np.ascontiguousarray(self._values(batch, rows, 0, tally))
                )
                read = ValueBatch(values, self._ids(batch, rows))
                yield _with_gaps(read, gaps[(gaps >= start) & (gaps < start + len(read.values))] - start)
            if last := np.count_nonzero(gaps == batch.rows):
                ids = pa.table({self._id_name: pa.nulls(last)}) if self._rules.verbatim else None
                yield ValueBatch(np.zeros((last, len(self._columns))), ids, np.ones(last, bool))

    def _windows(self, part: Part, most: int, tally: ReadTally) -> Iterator[ValueBatch]:
        """Yields a part's rows when only `most` columns can be read at once, by rereading it for each range of rows."""
        assert part.rows is not None
        columns = self._columns
        window_rows = max(1, self._limits.memory // 2 // (8 * len(columns)))
        for window_start in range(0, part.rows, window_rows):
            window, ids = np.empty((min(window_rows, part.rows - window_start), len(columns))), []
            for first in range(0, len(columns), most):
                rules = dataclasses.replace(self._rules, verbatim=()) if first else self._rules
                row = -window_start
                for batch in self._expectations.batches(part, columns[first : first + most], self._limits, rules):
                    start, stop = max(row, 0), min(row + batch.rows, len(window))
                    if row >= 0:  # or else an earlier window has counted this batch
                        tally.note_bad_rows(batch)
                    if start < stop:
                        rows = slice(start - row, stop - row)
                        window[start:stop, first : first + most] = self._values(batch, rows, first, tally)
                        ids += [self._ids(batch, rows)] if rules.verbatim else []
                    row += batch.rows
                    if row >= len(window):
                        break
            yield ValueBatch(window, pa.concat_tables(ids) if ids else None)

    def _values(self, batch: Batch, rows: slice, first: int, tally: ReadTally) -> np.ndarray:
        """Returns a batch's `rows`, with codes for text. The batch's column 0 is the used feature at index `first`."""
        values = host_columns(batch.values[rows], batch.positions)
        for index, dictionary in batch.dictionaries.items():
            is_given = ~np.isnan(values[:, index])
            values[is_given, index] = self._codes(values[is_given, index], dictionary, first + index, tally)
        return values

    def _entries(self, batch: Batch, tally: ReadTally) -> SparseRows:
        """Returns the entries of a sparse batch in the used features, with codes for text."""
        given: SparseRows = batch.values
        slots = np.full(given.width, -1, np.int32)
        slots[batch.positions] = np.arange(len(batch.positions))
        kept = np.flatnonzero(slots[given.columns] >= 0)
        columns, values = slots[given.columns[kept]], given.values[kept]
        for index, dictionary in batch.dictionaries.items():
            is_given = (columns == index) & ~np.isnan(values)
            values[is_given] = self._codes(values[is_given], dictionary, index, tally)
        nan_fill = None if given.nan_fill is None else given.nan_fill[batch.positions]
        return SparseRows(kept.searchsorted(given.starts), columns, values, len(batch.positions), nan_fill)

    def _codes(self, cells: np.ndarray, dictionary: pa.Array, index: int, tally: ReadTally) -> np.ndarray:
        """Returns the model's codes for the `cells` of the used feature at `index`, which point into `dictionary`."""
        found = codes_of_names(cells, dictionary, self._names[index])
        unseen = np.count_nonzero(np.isnan(found))
        tally.unseen_rows[index] += unseen
        tally.known_rows[index] += len(found) - unseen
        if not tally.known_rows[index]:
            tally.new_categories.setdefault(index, NewCategories(self._names[index])).note(dictionary)
        return found

    def _ids(self, batch: Batch, rows: slice) -> pa.Table | None:
        return pa.table({self._id_name: batch.verbatim[0][rows]}) if self._rules.verbatim else None


def _with_gaps(rows: ValueBatch, gaps: np.ndarray) -> ValueBatch:
    """Inserts a placeholder row before each index in `gaps`, so that skipped rows do not shift later predictions."""
    if not len(gaps):
        return rows
    order = np.insert(np.arange(len(rows.values)), gaps, -1)
    return ValueBatch(
        rows.values[order.clip(0)], rows.ids and rows.ids.take(pa.array(order, mask=order < 0)), order < 0
    )
