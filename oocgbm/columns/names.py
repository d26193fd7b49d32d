"""Finds the columns that a parameter, a model or a store gives by name or number."""

from collections.abc import Sequence

import numpy as np

from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL
from oocgbm.readers.name_matching import ABSENT, match_names, plain_name
from oocgbm.readers.source import Schema
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Names, Store

_LISTS = ("ignore_column", "categorical_feature", "init_score_column", "keep_columns")
_MAY_BE_NONE = ("weight_column", "init_score_column")


def columns_without(width: int, *left_out: int | None) -> np.ndarray:
    return np.delete(np.arange(width), [column for column in left_out if column is not None])


def find_columns(
    schema: Schema, parameter: str, text: str, label: int | None, *, aliases: Sequence[str] | None = None
) -> list[int]:
    """Returns the columns in a parameter's `text`, such as `0,2` or `name:a,b`. Numbers do not count the label.

    `aliases` has a second name for each column, which is tried first.
    """
    if not text.startswith(BY_NAME):
        return _find_numbers(schema, parameter, [int(word) for word in text.split(",") if word], label)
    namings = [names for names in (aliases, schema.names) if names is not None]
    if text == NO_LABEL and parameter in _MAY_BE_NONE and not any("none" in names for names in namings):
        return []
    text = text.removeprefix(BY_NAME)
    if not namings:
        raise ParameterError(f"{parameter} names {quote(text)}, but {schema.origin} has no column names")
    is_list = parameter in _LISTS and not any(text in names for names in namings)
    wanted = list(dict.fromkeys(_split_names(text, namings))) if is_list else [text]
    found = np.full(len(wanted), ABSENT)
    for names in namings:
        found = np.where(found == ABSENT, match_names(wanted, names), found)
    for index in np.flatnonzero(found == ABSENT)[:1]:
        raise ParameterError(
            f"{parameter}: {schema.origin} has no column {quote(wanted[index])}{_hint(wanted[index], namings[0])}"
        )
    return [int(column) for column in found]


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
    return find_columns(schema, "label_column", params.label_column, None)[0] if params.label_column else default


def find_kept(schema: Schema, params: Params, label: int | None) -> tuple[dict[str, int], str | None]:
    """Returns the kept columns by name, and the id's name. Without a header, the names are `id` and `kept_NUMBER`."""
    ids = find_columns(schema, "id_column", params.id_column, label)
    others = [
        column for column in find_columns(schema, "keep_columns", params.keep_columns, label) if column not in ids
    ]
    if schema.names is not None:
        kept = {schema.names[column]: column for column in ids + others}
    else:
        kept = dict(zip(["id"], ids, strict=False)) | {f"kept_{number_of(column, label)}": column for column in others}
    return kept, next(iter(kept)) if ids else None


def number_of(column: int, label: int | None) -> int:
    """Returns a column's number as parameters such as `ignore_column` count it, which is without the label's column."""
    return column - (label is not None and label < column)


def count_kept(schema: Schema, params: Params) -> int:
    """Returns how many columns `id_column` and `keep_columns` name together."""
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
    absent = used[found[used] == ABSENT]
    if len(absent):
        more = f" (nor {len(absent) - 1} more)" if len(absent) > 1 else ""
        raise InputError(f"{origin} has no column {quote(names[absent[0]])}{more}, which {owner} uses")
    return found


def _split_names(text: str, namings: Sequence[Sequence[str]]) -> list[str]:
    """Splits `text` at its commas, except those within a column's name. `namings` are lists of the columns' names."""
    with_commas = {name for names in namings for name in names if "," in name}
    most_words = max((name.count(",") + 1 for name in with_commas), default=1)
    words, found, start = text.split(","), [], 0
    while start < len(words):
        runs = (",".join(words[start : start + count]) for count in range(most_words, 1, -1))
        found.append(next((run for run in runs if run in with_commas), words[start]))
        start += found[-1].count(",") + 1
    return found


def _find_numbers(schema: Schema, parameter: str, numbers: list[int], label: int | None) -> list[int]:
    if not numbers:
        return []
    columns = columns_without(schema.width, label)
    if max(numbers) >= len(columns):
        beside = "" if label is None else " beside the label"
        problem = (
            f"{parameter}={max(numbers)} counts from 0, but {schema.origin} has only {len(columns)} columns{beside}"
        )
        # One too many suggests that all the numbers count the label, or from 1. LibSVM hides its last features if
        # they are all zeros.
        is_off_by_one = max(numbers) == len(columns) and not schema.starts_with_label
        if parameter != "categorical_feature" or is_off_by_one:
            raise ParameterError(problem)
        log.warning("%s; it has no effect", problem)
    return [int(columns[number]) for number in dict.fromkeys(numbers) if number < len(columns)]


def _hint(wanted: str, names: Sequence[str]) -> str:
    near = [name for name in names if plain_name(name) == plain_name(wanted)]
    if near:
        return f"; did you mean {' or '.join(map(quote, near[:2]))}?"
    return f"; its first is {quote(next(filter(None, names), ''))}"
