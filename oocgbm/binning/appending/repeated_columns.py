"""Finds the columns of an `append=columns` that the store has already, and that must not become new features."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.columns.names import find_columns, number_of
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.source import Schema
from oocgbm.selection import RowSelection
from oocgbm_storage import Store

_UNREAD = ("ignore_column", "weight_column", "group_column", "init_score_column")
_STEP_ROWS = 1 << 18
_STEP_CELLS = 1 << 22


@dataclasses.dataclass(frozen=True)
class Repeats:
    """The input's columns that the store has too, judging by their names. Names are spelt as in the input."""

    settings: dict[str, Any]  # parameters that make these columns the label, the id or kept columns
    stored_names: dict[str, str]  # the store's name for each column whose values are to be compared
    dropped: frozenset[str]  # ignored columns, which are read as kept ones so that they get no feature number
    doubtful: frozenset[str]  # columns whose names match only apart from case or spaces, and so may be new


def find_repeats(schema: Schema, params: Params, store: Store, different: Collection[str]) -> Repeats:
    """Finds the input's columns that the store has too, by name. The names in `different` are known to be new."""
    settings: dict[str, Any] = {"label_column": params.label_column or NO_LABEL}
    if (names := schema.names) is None:
        return Repeats(settings, {name: name for name in store.kept_names}, frozenset(), frozenset())
    label_name, id_name = store.binning.get("label_name"), store.binning.get("id_column")
    wanted = list(dict.fromkeys([*store.kept_names, *filter(None, [label_name])]))
    found = zip(wanted, match_names(wanted, names).tolist(), strict=True)
    stored = {names[column]: name for name, column in found if column != ABSENT and names[column] not in different}
    given_names = {name: given for given, name in stored.items()}

    label = None
    if params.label_column not in ("", NO_LABEL):
        label = find_columns(schema, params, "label_column", None)[0]
    elif label_name in given_names and not params.label_column:
        label = names.index(given_names[label_name])

    def named_in(parameter: str) -> list[str]:
        text = getattr(params, parameter)
        return [] if text == NO_LABEL else [names[column] for column in find_columns(schema, params, parameter, label)]

    unread = {name for parameter in _UNREAD for name in named_in(parameter)} - stored.keys()
    if params.use_columns:
        unread |= {*names} - {*named_in("use_columns"), *stored}
    dropped = {name for name in unread if name in store.kept_names or name in store.features.names}
    dropped |= stored.keys() & named_in("ignore_column")
    if label is not None and not params.label_column and names[label] not in dropped:
        settings["label_column"] = BY_NAME + names[label]
    if id_name in given_names and not params.id_column and given_names[id_name] not in dropped:
        settings["id_column"] = BY_NAME + given_names[id_name]
    if kept := [name for name in stored if stored[name] in store.kept_names] + sorted(dropped):
        settings["keep_columns"] = BY_NAME + ",".join([*kept, *named_in("keep_columns")])
    doubtful = {given for given, name in stored.items() if name not in (given, id_name)} - {*named_in("id_column")}
    if params.label_column and label is not None:
        doubtful.discard(names[label])
    compared = {given: name for given, name in stored.items() if given not in dropped}
    return Repeats(settings, compared, frozenset(dropped), frozenset(doubtful))


def refuse_copies(schema: Schema, roles: ColumnRoles, staged: Store, store: Store, rows: RowSelection) -> None:
    """Refuses a new feature (in `staged`) that equals the label or id of `store` in all `rows`, whatever its name."""
    if "label" in store.columns and (feature := _find_copy(staged, store, None, rows)) is not None:
        column = int(roles.columns[np.searchsorted(roles.features, feature)])
        raise InputError(
            f"{schema.describe(column)} of {schema.origin} equals the label of {store.path} in every row; give "
            f"label={column} to check it and leave it out, or label=none to make it a feature"
        )
    id_name = store.binning.get("id_column") if roles.id_name is None else None
    if id_name and (feature := _find_copy(staged, store, id_name, rows)) is not None:
        column = int(roles.columns[np.searchsorted(roles.features, feature)])
        raise InputError(
            f"{schema.describe(column)} of {schema.origin} equals the id of {store.path} in every row; give "
            f"id_column={number_of(column, roles.label)} to check it and leave it out"
        )


def _find_copy(staged: Store, store: Store, kept_name: str | None, rows: RowSelection) -> int | None:
    """Returns the first new feature (in `staged`) that seems to be a copy of the label of `store`, or None.

    Only bins can be compared, in the `rows` that both stores have. `kept_name` names a kept column to seek instead.
    """
    table, classes = staged.features, [] if kept_name else store.binning.get("label_classes", [])

    def read(start: int, stop: int) -> np.ndarray:
        if kept_name is None:
            return store.read_column("label", start, stop)
        return store.read_kept(kept_name, start, stop).cast(pa.float64()).to_numpy()

    low, high = np.inf, -np.inf
    try:
        for start in range(0, store.rows, _STEP_ROWS):
            values = read(start, min(start + _STEP_ROWS, store.rows))
            low, high = np.minimum(low, values.min()), np.maximum(high, values.max())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None  # An id of text is of no use to a tree.
    if not low < high:
        return None
    has_range = (table.minimum <= low) & (table.maximum >= high)
    if rows.count == staged.rows:
        has_range &= np.isclose(table.minimum, low) & np.isclose(table.maximum, high)
    # Where the label is text: for each text feature that has all its classes, the class of each bin.
    by_bin = {
        feature: np.array([np.nan, *(classes.index(name) if name in classes else np.nan for name in lowered)])
        for feature, names in (table.categories.items() if classes else ())
        if set(lowered := [str(name).lower() for name in names]) >= set(classes)
    }
    suspects = sorted([*np.flatnonzero(has_range & ~table.categorical & (table.num_bins > 1)).tolist(), *by_bin])
    starts = staged.block_starts.tolist()
    for block in range(len(starts) - 1):
        if not suspects:
            break
        mask, first = rows.mask(starts[block], starts[block + 1]), rows.count_before(starts[block])
        values, step, alike = read(first, first + int(mask.sum())), max(1, _STEP_CELLS // len(mask)), []
        for some in (suspects[at : at + step] for at in range(0, len(suspects), step)):
            for feature, bins in zip(some, staged.read_feature_bins(block, some)[:, mask], strict=True):
                if feature in by_bin:
                    is_alike = (by_bin[feature][bins] == values).all()
                else:
                    is_alike = (np.searchsorted(table.edges_of(feature), values) == bins).all()
                alike += [feature] if is_alike else []
        suspects = alike
    return next(iter(suspects), None)
