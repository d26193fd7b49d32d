"""`append=true` and `append=columns`: bins the input into a temporary store, checks it, and adds it to the store."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from oocgbm.binning.appending.advice import advise_rewrite
from oocgbm.binning.appending.new_columns import add_columns, reference_for_columns
from oocgbm.binning.edges.bin_numbers import numbers_after_growth
from oocgbm.binning.edges.forced_bins import has_other_forced_bins
from oocgbm.binning.input_record import (
    files_new_to,
    first_mentions,
    repeated_rows_error,
    warn_of_repeat,
)
from oocgbm.binning.resuming import InputFiles, joined_files
from oocgbm.columns.names import find_columns
from oocgbm.columns.reference_roles import match_roles
from oocgbm.columns.roles import expect_header, recorded_columns
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.column_record import with_appended_rows
from oocgbm.params import Params
from oocgbm.params.recorded import (
    DROPS_COLUMNS,
    lists_record,
    recorded_binning,
    recorded_lists,
    show_history,
    show_setting,
)
from oocgbm.params.table import FORCED_BINS
from oocgbm.readers.folders.paths import find_side_files
from oocgbm.readers.inputs import open_source
from oocgbm.readers.name_matching import match_names
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import Source, has_own_names
from oocgbm.runtime.copy_budget import copying_step
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Appender, Store
from oocgbm_storage.earlier_rows import begins_like_earlier_version, repeats_unrecorded_input
from oocgbm_storage.locations import Location, full_name

_COLUMN_WORDS = {
    "label": "labels",
    "weight": "weights",
    "init_score": "initial scores",
    "position": "positions",
    "query_sizes": "queries",
}

# Bins a source into a new store, with the features of a reference if one is given.
BinNew = Callable[[Source, Location, Params, Store | None], Store]
# Likewise, copies a binary Dataset of LightGBM.
CopyNew = Callable[[Location, Location, Params, Store | None], Store]


def append_source(data: Any, path: str | os.PathLike[str], params: Params, bin_new: BinNew) -> Store:
    """Appends `data`, binned by `bin_new`, to the store at `path`. Skips files added before, so a rerun is safe."""

    def add(appender: Appender, inherited: Params) -> Store:
        store = appender.store
        reference = store if params.append == "rows" else reference_for_columns(params, store)
        precedent = Precedent.of_store(reference)
        if params.append == "columns":
            precedent = dataclasses.replace(precedent, kept=())
        choose = functools.partial(_choose_files, appender, params)
        source = open_source(data, inherited, header=expect_header(inherited), precedent=precedent, choose=choose)

        def stage(settings: Params) -> Store:
            return bin_new(source, appender.staging_path, settings.updated({"overwrite": True}), reference)

        if params.append == "columns":
            return add_columns(source, inherited, appender, reference, stage, _command_marks(source.paths, params))
        _check_roles(source, inherited, store)
        return _add_rows(source.schema.origin, source.paths, stage(inherited), appender, inherited)

    return _append(path, params, add)


def append_binary_file(file: Location, path: str | os.PathLike[str], params: Params, copy_new: CopyNew) -> Store:
    """Appends the rows of a binary Dataset of LightGBM, which must have the store's bins, as `append_source` does."""
    if params.append == "columns":
        params.refuse(("append",), f"{file}, a binary Dataset of LightGBM, which can only add rows")

    def add(appender: Appender, inherited: Params) -> Store:
        _choose_files(appender, params, [file])
        for name in appender.store.kept_names[:1]:
            raise InputError(f"{file} has no column {quote(name)}, which {appender.store.path} keeps")
        staged = copy_new(file, appender.staging_path, inherited.updated({"overwrite": True}), appender.store)
        return _add_rows(str(file), [file], staged, appender, inherited)

    return _append(path, params, add)


def _append(path: str | os.PathLike[str], params: Params, add: Callable[[Appender, Params], Store]) -> Store:
    """Locks the store at `path`, and has `add` grow it, given the parameters with those that the store passes on."""
    params.refuse(("overwrite",), "append")
    if params.append == "rows":
        params.refuse(("input_model", "reference"), "appended rows, which take their bins from the store")
    else:
        params.refuse(("input_model",), "appended columns")
    with Appender(path) as appender:
        store = appender.store
        try:
            grown = add(appender, _inherit_parameters(params, store))
        except _NothingNew as repeated:
            appender.discard_staging()
            warn_of_repeat(repeated.args[0], store)
            return store
        log.info("Appended %s", _describe_growth(store, grown))
        advise_rewrite(grown)
        return grown


class _NothingNew(Exception):
    """Raised when the store already has the whole input. The exception's argument lists the input's files."""


def _choose_files(appender: Appender, params: Params, paths: Sequence[Location]) -> list[bool]:
    """Returns, for each of `paths`, whether to read it. Raises `_NothingNew` if the store already has them all."""

    def has_added(some: Sequence[Location]) -> bool:
        appended = appender.store.manifest.appended
        return bool(appended) and any(mark in appended for mark in _command_marks(some, params))

    if has_added(paths):
        raise _NothingNew(paths)
    is_first = first_mentions(paths)
    if params.append == "columns":
        return is_first
    # A store from an earlier release has no record of its files, but a mark for each append of rows.
    is_new = zip(paths, is_first, files_new_to(appender.store, paths), strict=True)
    chosen = [first and new and not has_added([path]) for path, first, new in is_new]
    repeated = [path for path, first, is_chosen in zip(paths, is_first, chosen, strict=True) if first and not is_chosen]
    if not any(chosen):
        raise _NothingNew(repeated)
    if repeated:
        warn_of_repeat(repeated, appender.store)
    return chosen


def _add_rows(origin: str, paths: Sequence[Location], staged: Store, appender: Appender, params: Params) -> Store:
    store, table = appender.store, staged.features
    try:
        if paths and repeats_unrecorded_input(store, staged):
            raise _NothingNew(paths)
        _check_columns(origin, staged, store)
        numbers = numbers_after_growth(store.features, table)
        if begins_like_earlier_version(store, staged, numbers):
            raise repeated_rows_error(paths[0], "been rewritten", store)
        binning, record = store.binning | lists_record(recorded_lists(staged)), with_appended_rows(store, staged)
        with copying_step("Renumbering bins", store.rows * bool(numbers), [store.features, table], params) as effort:
            grown = appender.add_rows(staged, numbers, effort, binning, record)
    finally:
        appender.discard_staging()
    if store.origin.get("has_reference") and table.same_bins(store.features):
        log.info("The store keeps the bins of its reference; new_bins=true would give new values their own")
    elif len(gaining := np.flatnonzero(table.num_bins > store.features.num_bins)):
        log.info("%s feature(s) gained bins, such as %s", f"{len(gaining):,}", quote(table.names[gaining[0]]))
    return grown


def _describe_growth(store: Store, grown: Store) -> str:
    if grown.rows > store.rows:
        return f"{grown.rows - store.rows:,} row(s)"
    unbinned = len(grown.kept_names + grown.columns) - len(store.kept_names + store.columns)
    return f"{len(grown.features) - len(store.features):,} feature(s) and {unbinned:,} unbinned column(s)"


def _inherit_parameters(params: Params, store: Store) -> Params:
    """Returns `params` with the store's binning parameters. It is an error if the user gave a different value."""
    recorded, settings = store.binning, recorded_binning(store)
    if params.append == "columns":
        del settings["max_bin_by_feature"]  # a list that is given then describes the new features
    conflicts = [name for name, value in settings.items() if name in params.given and getattr(params, name) != value]
    if params.append == "rows" and has_other_forced_bins(store, params):
        conflicts.append(FORCED_BINS)
    for name in conflicts[:1]:
        raise ParameterError(
            f"{show_setting(name, getattr(params, name))} was given, but {store.path} was binned "
            f"{show_history(name, (recorded | settings).get(name, ''))}: leave it out, or bin all the data again"
        )
    reading = {name: recorded[name] for name in ("bad_rows", "missing_label") if name in recorded}
    if store.origin.get("has_reference") and params.new_bins is None:
        # Validation data is of use only with the bins of its reference.
        params = params.updated({"new_bins": False})
    return params.updated(settings | reading | dict(params.settings))


def _command_marks(paths: Sequence[Location], params: Params) -> list[str]:
    """Returns a list with one hash of this append's files and options, to detect a repeat. Empty without files."""
    if not paths:
        return []
    state = InputFiles([*paths, *find_side_files(paths), *joined_files(params)]).digest
    choice = list(recorded_columns(params).values()) if params.append == "columns" else []
    identity = [params.append, choice, [str(full_name(path, follow_links=True)) for path in paths], state]
    return [xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())]


def _check_roles(source: Source, params: Params, store: Store) -> None:
    """Raises an error, before any binning, if the rows to append do not have the same columns as the store."""
    roles, schema = match_roles(source, params, None, store), source.schema
    for name in [name for name in store.kept_names if name not in roles.kept][:1]:
        raise InputError(f"{schema.origin} has no column {quote(name)}, which {store.path} keeps")
    for name in [name for name in roles.kept if name not in store.kept_names][:1]:
        raise InputError(f"{store.path} keeps no column {quote(name)}; add it to all rows with append=columns")
    if source.is_files and roles.label is None and "label" in store.columns:
        raise InputError(f"{store.path} has labels, but {schema.origin} has none; name their column with label=")
    # A store that `rewrite` made of some columns takes the rows of the whole table.
    if schema.names is not None and has_own_names(store.features.names) and DROPS_COLUMNS not in store.binning:
        known = {*match_names(store.features.names, schema.names).tolist(), *roles.kept.values(), roles.label}
        known.update(roles.row_numbers, roles.init_scores, (roles.weight, roles.group))
        known.update(find_columns(schema, params, "ignore_column", roles.label))
        wanted = find_columns(schema, params, "use_columns", roles.label) or range(schema.width)
        if others := [schema.names[column] for column in wanted if column not in known]:
            more = f" and {len(others) - 1:,} more" * (len(others) > 1)
            raise InputError(
                f"{schema.origin} has the column {quote(others[0])}{more}, which {store.path} lacks; leave it out with "
                "ignore_column, or first add it to the store's rows with append=columns"
            )


def _check_columns(origin: str, staged: Store, store: Store) -> None:
    for name in sorted(set(staged.columns) ^ set(store.columns)):
        has, lacks = (store.path, origin) if name in store.columns else (origin, store.path)
        raise InputError(
            f"{has} has {_COLUMN_WORDS.get(name, name)}, but {lacks} has none; all rows need the same columns"
        )
    if "init_score" in store.columns:
        new, old = (table.read_column("init_score", 0, 0).shape[1:] for table in (staged, store))
        if new != old:
            raise InputError(f"{origin} has {new[0]} initial scores a row, but {store.path} has {old[0]}")
