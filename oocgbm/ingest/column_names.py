"""Finds the columns that a parameter, a model or a store names."""

from collections.abc import Sequence

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.ingest.name_matching import ABSENT, match_names, plain_name
from oocgbm.ingest.source import Schema, default_name, quote
from oocgbm.progress import log

BY_NAME = "name:"
NO_LABEL = "name:none"

_LISTS = ("ignore_column", "categorical_feature", "init_score_column", "keep_columns")


def columns_without(width: int, *left_out: int | None) -> np.ndarray:
    return np.delete(np.arange(width), [column for column in left_out if column is not None])


def has_own_names(names: Sequence[str]) -> bool:
    return any(name != default_name(index) for index, name in enumerate(names))


def find_columns(
    schema: Schema, parameter: str, text: str, label: int | None, *, aliases: Sequence[str] | None = None
) -> list[int]:
    """Reads `0,2` or `name:a,b`. Numbers do not count the label. `aliases` are further names, one for each column."""
    if not text.startswith(BY_NAME):
        return _find_numbers(schema, parameter, [int(word) for word in text.split(",") if word], label)
    text = text.removeprefix(BY_NAME)
    namings = [names for names in (aliases, schema.names) if names is not None]
    if not namings:
        raise ParameterError(f"{parameter} names {quote(text)}, but {schema.origin} has no column names")
    is_list = parameter in _LISTS and not any(text in names for names in namings)
    wanted = list(dict.fromkeys(text.split(","))) if is_list else [text]
    found = np.full(len(wanted), ABSENT)
    for names in namings:
        found = np.where(found == ABSENT, match_names(wanted, names), found)
    for index in np.flatnonzero(found == ABSENT)[:1]:
        raise ParameterError(
            f"{parameter}: {schema.origin} has no column {quote(wanted[index])}{_hint(wanted[index], namings[0])}"
        )
    return [int(column) for column in found]


def _find_numbers(schema: Schema, parameter: str, numbers: list[int], label: int | None) -> list[int]:
    if not numbers:
        return []
    columns = columns_without(schema.width, label)
    if max(numbers) >= len(columns):
        beside = "" if label is None else " beside the label"
        problem = (
            f"{parameter}={max(numbers)} counts from 0, but {schema.origin} has only {len(columns)} columns{beside}"
        )
        if parameter != "categorical_feature":
            raise ParameterError(problem)
        log.warning("%s; it has no effect", problem)
    return [int(columns[number]) for number in dict.fromkeys(numbers) if number < len(columns)]


def _hint(wanted: str, names: Sequence[str]) -> str:
    near = [name for name in names if plain_name(name) == plain_name(wanted)]
    if near:
        return f"; did you mean {' or '.join(map(quote, near[:2]))}?"
    return f"; its first is {quote(next(filter(None, names), ''))}"
