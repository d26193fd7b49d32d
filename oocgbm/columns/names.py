"""Finds the columns that a parameter, a model or a store gives by name or number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm.columns.finder import ColumnFinder, ListedColumns, Naming
from oocgbm.errors import InputError, ParameterError, ParameterTypeError
from oocgbm.files.name_files import numbers_in_file
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.params.table import KEEPING_PARAMETERS, LISTS_OF_COLUMNS
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.source import Schema
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Names, Store

_MAY_BE_NONE = ("weight_column", "init_score_column", "event_column")


def columns_without(width: int, *left_out: int | None) -> np.ndarray:
    return np.delete(np.arange(width), [column for column in left_out if column is not None])


def find_columns(
    schema: Schema, params: Params, parameter: str, label: int | None, *, aliases: Sequence[str] | None = None
) -> list[int]:
    """Returns the distinct columns that `parameter` gives in `params`, in its order. See `match_columns`."""
    return match_columns(schema, params, parameter, label, aliases=aliases).distinct.tolist()


def match_columns(
    schema: Schema,
    params: Params,
    parameter: str,
    label: int | None,
    *,
    aliases: Sequence[str] | None = None,
    slots: np.ndarray | None = None,
) -> ListedColumns:
    """Returns the columns in the value of `parameter`, such as `0,2` or `name:a,b*`. Numbers do not count the label.

    `aliases` has a second name for each column, which is tried first. In a table without names, the columns `slots`
    go by the features' default names.
    """
    text = getattr(params, parameter)
    namings = [Naming(Names.of(names)) for names in (aliases, schema.names) if text and names is not None]
    if text and not namings and parameter in LISTS_OF_COLUMNS:
        text = numbers_in_file(text, params) or text
    if text == NO_LABEL and parameter in _MAY_BE_NONE and not any("none" in names for names, _ in namings):
        text = ""
    if not text.startswith(BY_NAME):
        return _find_numbers(schema, parameter, text, label)
    origin, name = schema.origin, text.removeprefix(BY_NAME)
    if not namings and slots is not None:
        origin += " has no column names; under the default ones it"
        namings = [Naming(Names.defaults(len(slots)), slots)]
    if not namings:
        raise ParameterError(f"{parameter} names {quote(name)}, but {origin} has no column names")
    finder = ColumnFinder(origin, namings)
    try:
        if parameter not in LISTS_OF_COLUMNS:
            return ListedColumns(np.array([finder.find_name(name)]), np.zeros(1, np.int64), lambda _: quote(name))
        # A label may be kept too, but it takes no other role.
        return finder.find_list(text, params, label=None if parameter == "keep_columns" else label)
    except ParameterError as error:
        refusal = ParameterTypeError if parameter == "categorical_feature" else ParameterError
        raise refusal(f"{parameter}: {error}") from None


def numbered_constraints(params: Params, features: Names) -> dict[str, Any]:
    """Returns `interaction_constraints` and `working_set_keep` with numbers for the `features` that they name.

    A setting that names none is left out.
    """
    settings: dict[str, Any] = {}

    def numbers(parameter: str, names: str) -> list[int]:
        try:
            return ColumnFinder("the data", [Naming(features)]).find_list(names, params).distinct.tolist()
        except ParameterError as error:
            raise ParameterError(f"{parameter}: {error}") from None

    if any(isinstance(members[0], str) for members in params.interaction_constraints):
        settings["interaction_constraints"] = [
            numbers("interaction_constraints", ",".join(members)) if isinstance(members[0], str) else members
            for members in params.interaction_constraints
        ]
    if (kept := params.working_set_keep).startswith(BY_NAME):
        settings["working_set_keep"] = sorted(numbers("working_set_keep", kept))
    elif kept and (highest := max(map(int, kept.split(",")))) >= len(features):
        raise ParameterError(f"working_set_keep names feature {highest}, but the features are 0 to {len(features) - 1}")
    return settings


def find_label(schema: Schema, params: Params, default: int | None) -> int | None:
    """Returns the label's column (`default` if unset), or None. For LibSVM it is always 0, which is never a feature."""
    if schema.starts_with_label:
        if params.label_column not in ("", "0", NO_LABEL):
            raise ParameterError(f"label={params.label_column}: {schema.origin} is LibSVM, whose label comes first")
        return 0
    if params.label_column == NO_LABEL:
        if "none" in (schema.names or ()):
            raise ParameterError(f"label=none is ambiguous: {schema.origin} has a column of that name; give its number")
        return None
    if params.label_column:
        return find_columns(schema, params, "label_column", None)[0]
    return default if schema.own_roles is None else schema.own_roles.label


def find_kept(schema: Schema, params: Params, label: int | None) -> tuple[dict[str, int], str | None]:
    """Returns the kept columns by name, and the id's name. Without a header, the names are `id` and `kept_NUMBER`."""
    ids = find_columns(schema, params, "id_column", label) or own_id(schema)
    listed = (find_columns(schema, params, parameter, label) for parameter in ("keep_columns", *KEEPING_PARAMETERS))
    others = [column for columns in listed for column in columns if column not in ids]
    if schema.names is not None:
        kept = {schema.names[column]: column for column in ids + others}
    else:
        kept = dict(zip(["id"], ids, strict=False)) | {f"kept_{number_of(column, label)}": column for column in others}
    return kept, next(iter(kept)) if ids else None


def own_id(schema: Schema) -> list[int]:
    """Returns in a list the column that the table's format makes the id, such as IID, or else an empty list."""
    return [] if schema.own_roles is None or schema.own_roles.id is None else [schema.own_roles.id]


def number_of(column: int, label: int | None) -> int:
    """Returns a column's number as parameters such as `ignore_column` count it, which is without the label's column."""
    return column - (label is not None and label < column)


def count_kept(schema: Schema, params: Params) -> int:
    """Returns how many columns the parameters keep, the id included."""
    return len(find_kept(schema, params, None)[0])


def spread_names(schema: Schema, slots: np.ndarray, feature_names: Sequence[str] | None) -> Names | None:
    """Returns a name for every column: `feature_names[i]` for column `slots[i]`, "" for the rest. None if not given."""
    if feature_names is None:
        return None
    if len(feature_names) != len(slots):
        raise InputError(f"feature_name has {len(feature_names)} names, but the data has {len(slots)} features")
    places = np.full(schema.width, len(slots))
    places[slots] = np.arange(len(slots))
    return Names.join([Schema.named("feature_name", feature_names).names or (), [""]]).take(places)


def first_in_store(store: Store, names: Sequence[str]) -> str | None:
    """Returns the first of `names` that `store` has for a feature or a kept column, or None."""
    is_taken = store.features.names.find(names) != ABSENT
    if store.kept_names:
        is_taken |= Names.of(store.kept_names).find(names) != ABSENT
    return names[int(is_taken.argmax())] if is_taken.any() else None


def match_by_name(origin: str, given: Sequence[str], names: Sequence[str], used: np.ndarray, owner: str) -> np.ndarray:
    """Returns the index in the header `given` of each of `names`, or ABSENT. Those in `names[used]` must be there."""
    found = match_names(names, given)
    absent = list(dict.fromkeys(used[found[used] == ABSENT].tolist()))
    if len(absent):
        more = f" (nor {len(absent) - 1} more)" if len(absent) > 1 else ""
        raise InputError(f"{origin} has no column {quote(names[absent[0]])}{more}, which {owner} uses")
    return found


def _find_numbers(schema: Schema, parameter: str, text: str, label: int | None) -> ListedColumns:
    numbers, count = [int(word) for word in text.split(",") if word], schema.width - (label is not None)
    if numbers and max(numbers) >= count:
        beside = "" if label is None else " beside the label"
        problem = f"{parameter}={max(numbers)} counts from 0, but {schema.origin} has only {count} columns{beside}"
        # One too many suggests that all the numbers count the label, or from 1. LibSVM hides its last features if
        # they are all zeros.
        is_off_by_one = max(numbers) == count and not schema.starts_with_label
        if parameter != "categorical_feature" or is_off_by_one:
            raise ParameterError(problem)
        log.warning("%s; it has no effect", problem)
    found = np.array([number for number in numbers if number < count], np.int64)
    columns = found if label is None else found + (found >= label)
    return ListedColumns(columns, np.arange(len(found)), lambda item: f"number {found[item]}")
