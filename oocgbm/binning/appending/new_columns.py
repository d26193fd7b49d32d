"""`append=columns`: more features, and more kept columns, for the rows that a store has."""

import contextlib
from collections.abc import Callable, Sequence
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
from oocgbm.columns.reference_roles import match_roles
from oocgbm.columns.roles import ColumnRoles, find_roles
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.locations import open_store
from oocgbm.model.column_record import join_records
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.recorded import recorded_binning, side_by_side
from oocgbm.readers.source import ReadRules, Source, default_name, has_own_names
from oocgbm.runtime.progress import log, task
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowSelection
from oocgbm_storage import Appender, FeatureTable, Store
from oocgbm_storage.scratch_stores import scratch_lease

_COPY_ROWS = 1 << 18
_SAME_ROWS = "appended columns must have the store's rows, in the same order"


class _OtherColumn(InputError):
    """A column differs from the store's of almost the same name."""

    name: str


def reference_for_columns(params: Params, store: Store) -> Store | None:
    """A validation store follows its training store: the features that were appended there next are the reference."""
    if params.reference is None:
        return None
    reference = open_store(params.reference, params)
    own, theirs = store.features.segments(), reference.features.segments()
    if len(theirs) <= len(own) or not all(map(FeatureTable.same_bins, own, theirs)):
        raise InputError(
            f"reference={params.reference} must have the features of {store.path}, with the same bins, and appended to "
            "those the new ones; otherwise bin all the columns again with that reference"
        )
    return reference.feature_segment(len(own))


def add_columns(
    source: Source,
    params: Params,
    appender: Appender,
    reference: Store | None,
    stage: Callable[[Params], Store],
    marks: Sequence[str],
) -> Store:
    """`stage` bins the source into a store of its own."""
    others: set[str] = set()
    while True:
        repeats = find_repeats(source.schema, params, appender.store, others)
        try:
            return _add_columns(source, params, repeats, appender, reference, stage, marks)
        except _OtherColumn as error:
            # It is a new column if another one can vouch for the order of the rows, or if the user has named it.
            has_witness = repeats.stored_names.keys() - repeats.doubtful or params.id_column
            if not has_witness and error.name not in params.keep_columns.removeprefix(BY_NAME).split(","):
                raise InputError(*error.args) from None
            others.add(error.name)
            appender.forget_columns()


def _add_columns(
    source: Source,
    given: Params,
    repeats: Repeats,
    appender: Appender,
    reference: Store | None,
    stage: Callable[[Params], Store],
    marks: Sequence[str],
) -> Store:
    store, params = appender.store, given.updated(repeats.settings | {"chunk_rows": appender.block_rows})
    roles = find_roles(source, params, None) if reference is None else match_roles(source, params, None, reference)
    names = _new_names(source, roles, store, repeats)
    sink = _NewColumns(source, roles, appender, repeats)
    if source.rows is not None and params.bad_rows != "skip" and params.missing_label != "skip":
        sink.line_up(InputRows(source.schema.origin, source.rows, source.rows), params)
    # An interrupted staging stays, so that the same command carries on with it.
    staged = stage(params) if len(roles.features) else None
    try:
        if staged is None:
            described = _read_columns(source, roles, params, sink)
        else:
            sink.line_up(InputRows.of(staged, source.schema.origin), params)
            described = _copy_columns(staged, sink)
            if reference is None and given.label_column != NO_LABEL:
                refuse_copies(source.schema, roles, staged, store, sink.rows)
        if not sink.has_compared:
            log.info("The rows are matched by their order alone; an id_column on both sides would check it")
        binning = _joined_binning(store, described, staged is not None)
        if staged is not None:
            binning |= _joined_max_bins(store, staged, params)
        record = None if staged is None else join_records([store, staged])
        return appender.add_columns(staged, names, binning, marks, record, sink.rows.mask)
    finally:
        appender.discard_staging()


def _joined_binning(store: Store, new: dict[str, Any], has_features: bool) -> dict[str, Any]:
    """What the store records, with the roles that it has only now."""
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
    """The store's record of its binning parameters, with a `max_bin_by_feature` for all features if any had one."""
    own, old, new = recorded_binning(store), len(store.features), len(staged.features)
    given = params.max_bin_by_feature
    if params.reference is not None:
        given = recorded_binning(open_store(params.reference, params))["max_bin_by_feature"][old : old + new]
    return side_by_side([(own, old), (own | {"max_bin_by_feature": given}, new)])


def _new_names(source: Source, roles: ColumnRoles, store: Store, repeats: Repeats) -> list[str]:
    names = roles.names
    if not has_own_names(names):
        names = [default_name(len(store.features) + feature) for feature in range(len(names))]
    taken = {*store.features.names, *store.kept_names}
    new_kept = [name for name in roles.kept if name not in store.kept_names and name not in repeats.dropped]
    for name in [name for name in [*(names if len(roles.features) else ()), *new_kept] if name in taken][:1]:
        raise InputError(
            f"{store.path} already has a column {quote(name)}; rename that of {source.schema.origin}, "
            "or name it in ignore_column"
        )
    if (
        not len(roles.features)
        and repeats.dropped.issuperset(roles.kept)
        and roles.label is None
        and roles.weight is None
    ):
        raise ParameterError(f"{source.schema.origin} has no column that is left to be appended")
    return names


class _NewColumns:
    """Passes on the row columns that the store lacks, and compares those that it has."""

    def __init__(self, source: Source, roles: ColumnRoles, appender: Appender, repeats: Repeats) -> None:
        self.has_compared = False
        self.rows: RowSelection = RowRange(0, appender.store.rows)  # those of the new table that the store has too
        self._origin, self._appender, self._store = source.schema.origin, appender, appender.store
        self._repeats, names = repeats, source.schema.names
        self._label_name = None if names is None or roles.label is None else names[roles.label]
        self._stored_names = {name: old for name, old in repeats.stored_names.items() if old in self._store.kept_names}
        if roles.id_name is not None and "id_column" in self._store.binning:
            self._stored_names[roles.id_name] = self._store.binning["id_column"]
        self._kept_rows = dict.fromkeys(roles.kept, 0)

    def line_up(self, new: InputRows, params: Params) -> None:
        own = InputRows.of(self._store)
        if (rows := own.rows_beside(new, params.row_numbers)) is None:
            skips = "".join(f"; {table.describe()}" for table in (own, new) if table.may_have_gaps)
            raise InputError(
                f"{new.origin} has {new.stored:,} rows, but {own.origin} has {own.stored:,}; {_SAME_ROWS}{skips}"
            )
        self.rows = rows

    def write_skipped(self, input_rows: int, flags: np.ndarray) -> None:
        """The store's own record stays."""

    def write_column(self, name: str, first_row: int, values: np.ndarray) -> None:
        if name == "query_sizes":
            values = self.rows.count_in_runs(values)
        else:
            first_row, values = self.rows.count_before(first_row), values[self._mask(first_row, values)]
        if not len(values):
            return
        if name == "query_sizes":
            if not np.array_equal(values, self._store.read_query_sizes()):  # type: ignore[arg-type]
                raise InputError(f"{self._origin} has queries that {self._store.path} lacks; they cannot be appended")
        elif name in self._store.columns:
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
            error = _OtherColumn(
                f"{problem}, where it is called {quote(self._repeats.stored_names[name])}. Either the rows are in "
                f"another order, or {quote(name)} is another column: then rename it, or name it in keep_columns or "
                "ignore_column"
            )
            error.name = name
            raise error


def _as_texts(values: pa.Array) -> np.ndarray:
    """So that an id from a text file equals the same id from a typed one."""
    with contextlib.suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
        values = values.cast(pa.string())
    return np.array(["" if value is None else str(value).strip() for value in values.to_pylist()], object)


def _copy_columns(staged: Store, sink: _NewColumns) -> dict[str, Any]:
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
    return staged.binning


def _read_columns(source: Source, roles: ColumnRoles, params: Params, sink: _NewColumns) -> dict[str, Any]:
    """With no feature to bin, one reading is enough."""
    columns, limits = RowColumns(source, roles, params), Budget.plan(source, params).reading
    rules = ReadRules(roles.as_text, columns.verbatim, params.bad_rows)
    expectations = InheritedColumns.of_nothing(params).expectations(source, roles)
    with scratch_lease(scratch_folder(params)) as lease:
        path = lease.folder / "rows"
        with RowLog(path) as row_log, contextlib.closing(source.parts()) as parts, task("Reading", source.rows) as bar:
            for part in parts:
                for block in expectations.batches(part, columns.columns, limits, rules):
                    row_log.add(columns.take(block))
                    bar.advance(block.rows)
        table = RowTable([path], source, {})
        sink.line_up(table.input_rows_in(lease.folder / "skipped", source.schema.origin), params)
        table.write(sink)
    return describe_binning(source, roles, params, None, table.label_classes)
