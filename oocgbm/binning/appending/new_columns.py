"""`append=columns`: adds features and row columns to the rows that a store has."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.binning.appending.repeated_columns import Repeats, find_repeats, refuse_copies
from oocgbm.binning.budget import Budget
from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.binning.rows.row_columns import RowColumns
from oocgbm.binning.rows.row_log import RowLog
from oocgbm.binning.rows.row_table import RowTable
from oocgbm.binning.steps import describe_binning
from oocgbm.columns.inherited_columns import InheritedColumns
from oocgbm.columns.names import find_kept, first_in_store
from oocgbm.columns.reference_roles import match_roles
from oocgbm.columns.roles import ColumnRoles, assign_roles
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.locations import open_store
from oocgbm.model.column_record import join_records
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.recorded import recorded_binning, side_by_side
from oocgbm.readers.source import ReadRules, Source, has_own_names
from oocgbm.runtime.copy_budget import copying_step
from oocgbm.runtime.progress import log, task
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowSelection
from oocgbm_storage import Appender, Names, Store
from oocgbm_storage.scratch_stores import scratch_lease

_COPY_ROWS = 1 << 18
_SAME_ROWS = "appended columns must have the store's rows, in the same order"


class _NotTheSameColumn(InputError):
    """The input's column `name` has other values than the store's column of almost the same name."""

    name: str


def reference_for_columns(params: Params, store: Store) -> Store | None:
    """Returns the part of the `reference=` store that has the features about to be appended to `store`, or None."""
    if params.reference is None:
        return None
    reference = open_store(params.reference, params)
    old, new = store.features, reference.features
    if len(new) <= len(old) or not old.same_bins(new.take(np.arange(len(old)))):
        raise InputError(
            f"reference={params.reference} must have the features of {store.path}, with the same bins, and appended to "
            "those the new ones; otherwise bin all the columns again with that reference"
        )
    return reference.reference_from(len(old))


def add_columns(
    source: Source,
    given: Params,
    appender: Appender,
    reference: Store | None,
    stage: Callable[[Params], Store],
    marks: Sequence[str],
) -> Store:
    """Appends the source's columns to the store of `appender`, and returns the grown store.

    `stage` bins the source into a temporary store. `marks` are hashes by which a repeat of this append is recognised.
    """
    store = appender.store

    def attempt(repeats: Repeats) -> Store:
        params = given.updated(repeats.settings | {"chunk_rows": appender.block_rows})
        if reference is None:
            roles = assign_roles(source, params, None)
        else:
            roles = match_roles(source, params, None, reference)
        names = _new_names(source, roles, store, repeats)
        sink = _ColumnMerger(source, roles, appender, repeats)
        if source.rows is not None and params.bad_rows != "skip" and params.missing_label != "skip":
            sink.line_up(InputRows(source.schema.origin, source.rows, source.rows), params)
        # A staging that is interrupted is not discarded, so that the same command continues it.
        staged = stage(params) if len(roles.features) else None
        try:
            if staged is None:
                binning, record = _joined_binning(store, _read_columns(source, roles, params, sink), False), None
            else:
                sink.line_up(InputRows.of(staged, source.schema.origin), params)
                _copy_columns(staged, sink)
                if reference is None and given.label_column != NO_LABEL:
                    refuse_copies(source.schema, roles, staged, store, sink.rows)
                binning = _joined_binning(store, staged.binning, True) | _joined_max_bins(store, staged, params)
                record = join_records([store, staged])
            if not sink.has_compared:
                log.info("The rows are matched by their order alone; an id_column on both sides would check it")
            tables = [some.features for some in (store, staged) if some is not None]
            with copying_step("Adding columns", store.rows * (staged is not None), tables, params) as effort:
                return appender.add_columns(staged, names, binning, marks, record, sink.rows, effort)
        finally:
            appender.discard_staging()

    different: set[str] = set()
    while True:
        repeats = find_repeats(source.schema, given, store, different)
        try:
            return attempt(repeats)
        except _NotTheSameColumn as error:
            # The column counts as new if another column confirms the order of the rows, or if keep_columns names it.
            has_witness = repeats.stored_names.keys() - repeats.doubtful or given.id_column
            is_kept = given.keep_columns.startswith(BY_NAME) and error.name in find_kept(source.schema, given, None)[0]
            if not has_witness and not is_kept:
                raise InputError(*error.args) from None
            different.add(error.name)
            appender.forget_columns()


def _joined_binning(store: Store, new: dict[str, Any], has_features: bool) -> dict[str, Any]:
    """Returns `store.binning`, plus the label, id and other roles from `new`, which is the new columns' `binning`."""
    binning = dict(store.binning)
    if "label" not in store.columns and new["label_column"] != NO_LABEL:
        binning |= {key: new[key] for key in ("label_column", "label_name", "label_classes") if key in new}
    if "id_column" in new:
        binning.setdefault("id_column", new["id_column"])
    if has_features and "role_features" in new:
        moved = {role: [len(store.features) + f for f in features] for role, features in new["role_features"].items()}
        binning["role_features"] = moved | binning.get("role_features", {})
    return binning


def _joined_max_bins(store: Store, staged: Store, params: Params) -> dict[str, Any]:
    """Returns the store's binning parameters, with `max_bin_by_feature` extended to the new features in `staged`."""
    recorded, old, new = recorded_binning(store), len(store.features), len(staged.features)
    given = params.max_bin_by_feature
    if params.reference is not None:
        given = recorded_binning(open_store(params.reference, params))["max_bin_by_feature"][old : old + new]
    return side_by_side([(recorded, old), (recorded | {"max_bin_by_feature": given}, new)])


def _new_names(source: Source, roles: ColumnRoles, store: Store, repeats: Repeats) -> Names:
    """Returns the names of the new features. A name that the store has already is an error."""
    names = roles.names
    if not has_own_names(names):
        names = Names.defaults(len(names), first=len(store.features))
    new_kept = [name for name in roles.kept if name not in store.kept_names and name not in repeats.dropped]
    if (name := first_in_store(store, Names.join([names if len(roles.features) else (), new_kept]))) is not None:
        raise InputError(
            f"{store.path} already has a column {quote(name)}; rename that of {source.schema.origin}, "
            "or name it in ignore_column"
        )
    has_row_column = roles.label is not None or roles.weight is not None or not repeats.dropped.issuperset(roles.kept)
    if not len(roles.features) and not has_row_column:
        raise ParameterError(f"{source.schema.origin} has no column that is left to be appended")
    return names


class _ColumnMerger:
    """Receives the input's row columns: appends any that the store lacks, and checks that the rest match the store."""

    def __init__(self, source: Source, roles: ColumnRoles, appender: Appender, repeats: Repeats) -> None:
        self.has_compared = False
        self.rows: RowSelection = RowRange(0, appender.store.rows)  # the new table's rows that the store has too
        self._origin, self._appender, self._store = source.schema.origin, appender, appender.store
        self._repeats, names = repeats, source.schema.names
        self._label_name = None if names is None or roles.label is None else names[roles.label]
        self._stored_names = {name: old for name, old in repeats.stored_names.items() if old in self._store.kept_names}
        if roles.id_name is not None and "id_column" in self._store.binning:
            self._stored_names[roles.id_name] = self._store.binning["id_column"]
        self._kept_rows = dict.fromkeys(roles.kept, 0)

    def line_up(self, new: InputRows, params: Params) -> None:
        """Sets `rows` to those rows of the `new` table that the store has too. Fails if the two do not line up."""
        old = InputRows.of(self._store)
        if (rows := old.rows_beside(new, params.row_numbers)) is None:
            skips = "".join(f"; {table.describe()}" for table in (old, new) if table.may_have_gaps)
            raise InputError(
                f"{new.origin} has {new.stored:,} rows, but {old.origin} has {old.stored:,}; {_SAME_ROWS}{skips}"
            )
        self.rows = rows

    def write_skipped(self, input_rows: int, flags: np.ndarray) -> None:
        """Does nothing, since the store keeps its own record of skipped rows."""

    def write_column(self, name: str, first_row: int, values: np.ndarray) -> None:
        if name == "query_sizes":
            sizes = self.rows.count_in_runs(values)
            if len(sizes) and not np.array_equal(sizes, self._store.read_query_sizes()):  # type: ignore[arg-type]
                raise InputError(f"{self._origin} has queries that {self._store.path} lacks; they cannot be appended")
            return
        first_row, values = self.rows.count_before(first_row), values[self._mask(first_row, values)]
        if not len(values):
            return
        if name in self._store.columns:
            stored = self._store.read_column(name, first_row, first_row + len(values))
            differs = (
                (stored != values).reshape(len(values), -1).any(axis=1) if stored.shape == values.shape else [True]
            )
            column = self._label_name if name == "label" else None
            self._compare(f"the {name}", column, first_row, differs, values, stored)
        else:
            self._appender.write_column(name, first_row, values)

    def write_kept(self, name: str, values: pa.Array) -> None:
        if name in self._repeats.dropped:
            return
        first_row = self._kept_rows[name]
        self._kept_rows[name] += len(values)
        first_row, values = self.rows.count_before(first_row), values.filter(self._mask(first_row, values))
        if name not in self._stored_names:
            self._appender.write_kept(name, first_row, values)
            return
        stored = self._store.read_kept(self._stored_names[name], first_row, first_row + len(values)).combine_chunks()
        self.has_compared = True
        if not stored.equals(values):
            given, stored = _as_texts(values), _as_texts(stored)
            self._compare(quote(name), name, first_row, given != stored, given, stored)

    def _mask(self, first_row: int, values: Any) -> np.ndarray:
        return self.rows.mask(first_row, first_row + len(values))

    def _compare(
        self, what: str, name: str | None, first_row: int, differs: Any, given: np.ndarray, stored: np.ndarray
    ) -> None:
        for row in np.flatnonzero(differs)[:1]:
            problem = (
                f"{self._origin}, row {first_row + row} (counting from 0): {what} is {quote(str(given[row]))}, but "
                f"{quote(str(stored[row]))} in {self._store.path}"
            )
            if name is None or name not in self._repeats.doubtful:
                raise InputError(f"{problem}; {_SAME_ROWS}")
            error = _NotTheSameColumn(
                f"{problem}, where it is called {quote(self._repeats.stored_names[name])}. Either the rows are in "
                f"another order, or {quote(name)} is another column: then rename it, or name it in keep_columns or "
                "ignore_column"
            )
            error.name = name
            raise error


def _as_texts(values: pa.Array) -> np.ndarray:
    """Returns the values as strings, so that an id from a text file equals the same id from a typed one."""
    with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
        values = values.cast(pa.string())
    return np.array(["" if value is None else str(value).strip() for value in values.to_pylist()], object)


def _copy_columns(staged: Store, sink: _ColumnMerger) -> None:
    with task("Matching rows", staged.rows, "rows") as bar:
        for start in range(0, staged.rows, _COPY_ROWS):
            stop = min(start + _COPY_ROWS, staged.rows)
            for name in staged.kept_names:
                sink.write_kept(name, staged.read_kept(name, start, stop).combine_chunks())
            for name in staged.columns:
                if name != "query_sizes":
                    sink.write_column(name, start, staged.read_column(name, start, stop))
            bar.advance(stop - start)
    if (sizes := staged.read_query_sizes()) is not None:
        sink.write_column("query_sizes", 0, sizes)


def _read_columns(source: Source, roles: ColumnRoles, params: Params, sink: _ColumnMerger) -> dict[str, Any]:
    """Reads a source that has row columns but no features into `sink`. Returns what would be its `Store.binning`."""
    columns, limits = RowColumns(source, roles, params), Budget.plan(source, params).reading
    rules = ReadRules(roles.as_text, columns.verbatim, params.bad_rows)
    expectations = InheritedColumns.of_nothing(params).expectations(source, roles)
    with scratch_lease(scratch_folder(params)) as lease:
        path = lease.folder / "rows"
        with closing(RowLog(path)) as row_log, closing(source.parts()) as parts, task("Reading", source.rows) as bar:
            for part in parts:
                for batch in expectations.batches(part, columns.columns, limits, rules):
                    row_log.add(columns.take(batch))
                    bar.advance(batch.rows)
        table = RowTable([path], source, {})
        sink.line_up(table.input_rows_in(lease.folder / "skipped", source.schema.origin), params)
        table.write(sink)
    return describe_binning(source, roles, params, None, table.label_classes)
