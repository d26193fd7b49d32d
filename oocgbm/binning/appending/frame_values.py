"""Codes for the new values of features that a store has as the codes of a pandas frame's `category` columns."""

import contextlib
from typing import Any

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.columns.frame_codes import Lists
from oocgbm.columns.model_categories import listed_values, spellings
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.source import ReadRules, Source
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Store


def with_new_values(lists: Lists, source: Source, roles: ColumnRoles, store: Store, params: Params) -> Lists:
    """The store's `lists`, each followed by the values that only the source has."""
    places = np.flatnonzero(np.isin(roles.features, list(lists)))
    if source.holds_codes or not len(places):
        return lists
    features, columns = roles.features[places].tolist(), roles.columns[places]
    grown, names = dict(lists), None if source.frame is not None else _read_names(source, columns, params)
    for index, feature in enumerate(features):
        known, name = lists[feature], roles.names[feature]
        if names is None:
            found = listed_values(source.frame.iloc[:, columns[index]].dropna().drop_duplicates(), name)
        else:
            found = [_like(known, text) for text in sorted(names[index].difference(spellings(known)))]
        grown[feature] = list(dict.fromkeys([*known, *found]))
        if len(grown[feature]) > len(known) and not store.features.categorical[feature]:
            raise InputError(
                f"{source.schema.origin} has {quote(str(grown[feature][len(known)]))} in {quote(name)}, which has no "
                f"place among the ordered categories of {store.path}; bin all the data again, or give new_bins=false "
                "to read it as missing"
            )
    return grown


def _read_names(source: Source, columns: np.ndarray, params: Params) -> list[set[str]]:
    names: list[set[str]] = [set() for _ in columns]
    limits, rules = (
        Budget.plan(source, params).reading,
        ReadRules(frozenset(columns.tolist()), bad_rows=params.bad_rows),
    )
    with contextlib.closing(source.parts()) as parts, task("Reading categories", source.rows) as bar:
        for part in parts:
            for block in part.batches(columns, limits, rules):
                for index, dictionary in block.dictionaries.items():
                    cells = block.values[:, block.positions[index]]
                    names[index].update(dictionary.take(np.unique(cells[cells >= 0]).astype(np.int64)).to_pylist())
                bar.advance(block.rows)
    return names


def _like(known: list[Any], text: str) -> Any:
    """The value that a frame with categories of the same type would have for this text."""
    if known and type(known[0]) in (int, float):
        with contextlib.suppress(ValueError):
            return type(known[0])(text)
    return text
