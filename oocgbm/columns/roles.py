"""Decides what each column of a source is for: the label, a feature, the weight, and so on."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from oocgbm.columns.expectations import Expectations
from oocgbm.columns.names import columns_without, find_columns, find_kept, find_label, match_columns, spread_names
from oocgbm.columns.plink_raw import plink_non_features
from oocgbm.columns.row_numbers import find_row_numbers
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.name_files import all_items, numbers_in_file, recorded_value
from oocgbm.params import Params
from oocgbm.params.column_lists import path_in
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.table import COLUMN_PARAMETERS, KEEPING_PARAMETERS
from oocgbm.readers.source import ColumnKind, Schema, Source
from oocgbm_storage import Names


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """The role of each column of a source. Columns go by their numbers in the source.

    Every column but the label, the kept ones and a file's row numbers has a feature number. As in LightGBM, weights,
    query ids (`group`) and ignored columns have one, and here so do initial scores and the columns that
    `use_columns` leaves out. All those are features of one bin.
    """

    names: Names  # of all features
    features: np.ndarray  # the features that are read, ascending
    columns: np.ndarray  # the source's column for each of those
    categorical: np.ndarray  # whether each of those is categorical
    as_text: frozenset[int]  # the columns to read as text: text features, a label that may be text, the group
    label: int | None
    weight: int | None = None
    group: int | None = None
    init_scores: tuple[int, ...] = ()
    kept: dict[str, int] = dataclasses.field(default_factory=dict)  # by name; the id is among them
    id_name: str | None = None
    may_be_text: frozenset[int] = frozenset()  # columns that are read as numbers, unless a word turns up in them
    column_names: Sequence[str] = ()  # what the source calls the features, if they were renamed
    # For each feature that is binned as the codes of a frame's `category` column, the value of each code.
    lists: Mapping[int, list[Any]] = dataclasses.field(default_factory=dict)
    # For each column that must be read as text and then turned into such codes, the text of each code.
    names_by_code: Mapping[int, list[str]] = dataclasses.field(default_factory=dict)
    row_numbers: tuple[int, ...] = ()  # the columns that only number the rows, and are not among the features
    expectations: Expectations = dataclasses.field(default_factory=Expectations)

    @property
    def is_text(self) -> np.ndarray:
        """Whether each entry of `features` is read as text."""
        return np.isin(self.columns, list(self.as_text))

    def name_of(self, index: int) -> str:
        """Returns the name of the feature at this index of `features`."""
        return self.names[self.features[index]]

    def with_text(self, columns: Collection[int]) -> Self:
        """Returns a copy in which the features in the source's `columns` are read as text, and so are categorical."""
        is_text = np.isin(self.columns, list(columns))
        as_text = self.as_text | set(self.columns[is_text].tolist())
        return dataclasses.replace(self, categorical=self.categorical | is_text, as_text=as_text)


def expect_header(params: Params) -> bool | None:
    """Returns the parameter `header`, or True if it is unset and a parameter gives a column by name."""
    texts = [getattr(params, name) for name in COLUMN_PARAMETERS]
    names = (text for text in texts if text.startswith(BY_NAME) and text != NO_LABEL)
    if params.header is None and any(_needs_header(text, params) for text in names):
        return True
    return params.header


def _needs_header(text: str, params: Params) -> bool:
    """Returns whether a list has a name that a table without names lacks: not a number in a file, nor Column_0."""
    items = [item for item in all_items(text, params) if path_in(item) is None] or [text]
    return numbers_in_file(text, params) is None and not all(item.startswith("Column_") for item in items)


def recorded_columns(params: Params) -> dict[str, Any]:
    """Returns the parameters that give columns their roles, for a record. Later ones are left out if unset."""
    optional = ("use_columns", *KEEPING_PARAMETERS)
    names = (name for name in COLUMN_PARAMETERS if name not in optional or getattr(params, name))
    return {name: recorded_value(params, name) for name in names}


def assign_roles(
    source: Source, params: Params, feature_names: Sequence[str] | None, needed: Collection[str] = ()
) -> ColumnRoles:
    """Returns the roles that the parameters give a source's columns. The result may have no features.

    The columns named in `needed`, which `input_model` uses, are features even if they only number the rows.
    """
    schema, kinds = source.schema, source.schema.all_kinds()
    label = find_label(schema, params, default=0 if source.is_files else None)
    kept, id_name = find_kept(schema, params, label)
    slots = columns_without(schema.width, label, *kept.values())
    counters = [c for c in find_row_numbers(source, params) if c in slots and (schema.names or ())[c] not in needed]
    # A table in memory keeps its shape, and so does a file whose row numbers were given a feature name.
    may_drop = source.is_files and (feature_names is None or len(feature_names) == len(slots) - len(counters))
    aliases = spread_names(schema, slots[~np.isin(slots, counters)] if may_drop and counters else slots, feature_names)
    weight, group, scores = (
        find_columns(schema, params, name, label, aliases=aliases) for name in COLUMN_PARAMETERS[1:4]
    )
    ignored, declared, used = (
        match_columns(schema, params, name, label, aliases=aliases, slots=slots).columns
        for name in ("ignore_column", "categorical_feature", "use_columns")
    )
    is_unread = np.zeros(schema.width, bool)
    is_unread[ignored] = True
    is_unread[weight + group + scores] = True
    is_unread[plink_non_features(schema, declared)] = True
    is_first = label is not None and not params.label_column and schema.own_roles is None
    if is_first and (is_unread[0] or kept.get(id_name or "") == 0):
        raise ParameterError(
            f"{schema.describe(0)} of {schema.origin} has another role, but as the first column it is also the label; "
            "name the label with label=NAME, or give label=none"
        )
    if feature_names is None:
        counters = [column for column in counters if not (is_unread[column] or column in declared)]
    if counters and params.append != "columns" and (is_unread[slots] | np.isin(slots, counters)).all():
        counters = []
    row_numbers = counters if may_drop else []
    slots, is_unread[counters] = slots[~np.isin(slots, row_numbers)], True
    if params.use_columns:
        is_unread[np.delete(np.arange(schema.width), used)] = True
    if aliases is not None or schema.names is not None:
        names = Names.of(aliases or schema.names or ()).take(slots)
    else:
        names = Names.defaults(len(slots))
    features = np.flatnonzero(~is_unread[slots])
    columns = slots[features]
    for column, conflict in source.conflicts.items():
        if column == label or (column in columns and column not in declared):
            raise InputError(
                f"{conflict}; give the column one type in all files, or name it in categorical_feature or ignore_column"
            )
    is_text = kinds[columns] == ColumnKind.TEXT
    as_text = {*columns[is_text].tolist(), *group, *text_label(schema, label)}
    column_names = Names.of(schema.names).take(slots) if aliases and schema.names else names
    roles = ColumnRoles(
        names,
        features,
        columns,
        is_text | np.isin(columns, declared),
        frozenset(as_text),
        None if params.label_column == NO_LABEL else label,
        weight[0] if weight else None,
        group[0] if group else None,
        tuple(scores),
        kept,
        id_name,
        frozenset(declared.tolist()),
        () if column_names == names else column_names,
        row_numbers=tuple(row_numbers),
    )
    return checked_roles(schema, roles)


def text_label(schema: Schema, label: int | None) -> list[int]:
    """Returns the label's column in a list if it may hold text, and otherwise an empty list."""
    return [label] if label is not None and schema.all_kinds()[label] in (ColumnKind.TEXT, ColumnKind.EMPTY) else []


def checked_roles(schema: Schema, roles: ColumnRoles) -> ColumnRoles:
    """Returns `roles`, or raises an error if a column's type does not suit its role."""
    beside = [column for column in (roles.label, roles.weight, roles.group, *roles.init_scores) if column is not None]
    read = np.concatenate([roles.columns, np.array(beside, np.int64)])
    for column in read[schema.all_kinds()[read] == ColumnKind.UNREADABLE][:1].tolist():
        raise InputError(
            f"{schema.origin}: {schema.describe(column)} holds neither numbers, dates nor text; "
            "convert it, or name it in ignore_column or keep_columns"
        )
    for column in roles.as_text.intersection([roles.weight, *roles.init_scores]):
        raise ParameterError(f"{schema.describe(column)} cannot be both text or query ids, and weights or scores")
    return roles
