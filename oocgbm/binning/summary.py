"""Says what binning decided, in a few lines however wide the table is."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from oocgbm.binning.rows.row_table import RowTable
from oocgbm.binning.rows.side_files import SideFiles
from oocgbm.columns.labels import describe_classes
from oocgbm.columns.roles import ColumnRoles
from oocgbm.readers.name_matching import is_id_name
from oocgbm.readers.source import ColumnKind, Source
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_storage import FeatureTable, Store
from oocgbm_storage.locations import Location

_MOST_NAMES = 5
_LEAST_ROWS_FOR_IDS = 20
_DISTINCT_SHARE_OF_AN_ID = 0.9
_ROLE_WORDS = {"weight": "Weights", "group": "Queries", "init_score": "Initial scores", "position": "Positions"}


def log_summary(
    source: Source, roles: ColumnRoles, rows: RowTable, store: Store, distinct: Mapping[int, int] | None
) -> None:
    """Logs the input, the label, the other roles and the features, and warns of skipped rows.

    `distinct` has the number of values of each categorical feature. It is None if a reference decided the features.
    """
    lines = [*_describe_reading(source), _describe_label(source, roles, rows, store)]
    lines += _describe_roles(source, roles, rows, store)
    if distinct is not None:
        lines += _describe_features(source, roles, store, distinct, rows.input_rows)
    for line in lines:
        log.info("%s", line)
    counts = rows.counts
    bad = {"Skipped {:,} bad row(s)": counts["skipped"], "Read bad fields as missing in {:,} row(s)": counts["mended"]}
    _warn_of_rows(" and ".join(text.format(count) for text, count in bad.items() if count), rows.bad_places)
    _warn_of_rows(f"Skipped {counts['unlabelled']:,} row(s) without a label", rows.unlabelled_places)


def log_import(path: Location, store: Store, table: FeatureTable, scores: SideFiles | None) -> None:
    """Logs what came from LightGBM's binary Dataset at `path`. `scores` are its side files, unless an array won."""
    parts = {"label": "labels", "weight": "weights", "query_sizes": "queries"}
    found = "".join(f", {word}" for name, word in parts.items() if name in store.columns)
    log.info("Input: %s, a binary Dataset of LightGBM, with its own bins%s", path, found)
    if scores is not None and "init_score" in store.columns:
        log.info("%s: %s", _ROLE_WORDS["init_score"], scores)
    groups = {"categorical": np.flatnonzero(table.categorical), "not used": np.flatnonzero(table.num_bins == 1)}
    log.info("%s", _count_features(table, groups))


def _count_features(table: FeatureTable, groups: Mapping[str, np.ndarray]) -> str:
    """Returns the line that counts the features of each kind in `groups`. All others are numerical."""
    numerical = len(table) - sum(map(len, groups.values()))
    named = [f"{len(some):,} {kind} ({_name_some(table.names, some)})" for kind, some in groups.items() if len(some)]
    return f"Features: {', '.join([f'{numerical:,} numerical', *named])}"


def _name_some(names: Sequence[str], chosen: Sequence[int] | np.ndarray) -> str:
    more = f" and {len(chosen) - _MOST_NAMES:,} more" if len(chosen) > _MOST_NAMES else ""
    return ", ".join(quote(names[index]) for index in chosen[:_MOST_NAMES]) + more


def _warn_of_rows(what: str, places: Sequence[str]) -> None:
    if places:
        log.warning("%s; the first:%s", what, "".join("\n  " + place.replace("\n", "\\n") for place in places))


def _describe_reading(source: Source) -> Iterator[str]:
    if source.is_files:
        files = f"{len(source.paths):,} files" if len(source.paths) > 1 else source.schema.origin
        header = "no column names" if source.schema.names is None else "column names"
        yield f"Input: {'; '.join([f'{files} with {header}', *source.notes[: 2 * _MOST_NAMES]])}"


def _describe_label(source: Source, roles: ColumnRoles, rows: RowTable, store: Store) -> str:
    if "label" not in store.columns:
        return "Label: none"
    is_column = roles.label is not None and "label" not in rows.given
    line = f"Label: {source.schema.describe(roles.label or 0) if is_column else 'given beside the table'}"
    if rows.label_classes is not None:
        line += f", with {describe_classes(rows.label_classes)}"
    return line


def _describe_roles(source: Source, roles: ColumnRoles, rows: RowTable, store: Store) -> Iterator[str]:
    columns = {"weight": roles.weight, "group": roles.group, "init_score": next(iter(roles.init_scores), None)}
    for role, column in (columns | {"position": None}).items():
        if role in rows.side_files:
            yield f"{_ROLE_WORDS[role]}: {rows.side_files[role]}"
        elif column is not None and role not in rows.given:
            more = len(roles.init_scores) - 1 if role == "init_score" else 0
            yield f"{_ROLE_WORDS[role]}: {source.schema.describe(column)}" + (f" and {more:,} more" if more else "")
        elif role == "group" and role not in rows.given and "query_sizes" in store.columns:
            yield f"{_ROLE_WORDS[role]}: by qid"
    if roles.row_numbers:
        yield f"Row numbers, left out: {', '.join(map(source.schema.describe, roles.row_numbers[:_MOST_NAMES]))}"
    if roles.kept:
        the_id = "" if roles.id_name is None else f"; the id is {quote(roles.id_name)}"
        yield f"Kept unbinned: {_name_some(list(roles.kept), np.arange(len(roles.kept)))}{the_id}"


def _describe_features(
    source: Source, roles: ColumnRoles, store: Store, distinct: Mapping[int, int], input_rows: int
) -> Iterator[str]:
    table, read = store.features, roles.features
    kinds, is_categorical = source.schema.all_kinds()[roles.columns], table.categorical[read]
    groups = {
        "categorical": read[is_categorical],
        "true/false": read[~is_categorical & (kinds == ColumnKind.BOOLEAN)],
        "dates or times, as seconds": read[~is_categorical & (kinds == ColumnKind.DATE)],
        "not used": np.delete(np.arange(len(table)), read),
    }
    yield _count_features(table, groups)

    is_constant = (table.minimum == table.maximum) & (table.missing == 0) | (table.split_support == 0)
    if len(constant := read[is_constant[read]]):
        yield f"Constant, so of no use ({len(constant):,}): {_name_some(table.names, constant)}"
    if ids := _likely_ids(store, read[~is_constant[read]], distinct, input_rows):
        yield f"Likely ids ({len(ids):,}): {_name_some(table.names, ids)}; see id_column and ignore_column"


def _likely_ids(store: Store, features: np.ndarray, distinct: Mapping[int, int], input_rows: int) -> list[int]:
    """Returns the `features` like user_id or a row counter, and those whose `distinct` count nears the row count."""
    table, least = store.features, _DISTINCT_SHARE_OF_AN_ID * store.rows
    if store.rows < _LEAST_ROWS_FOR_IDS:
        return []
    low, high = table.minimum[features], table.maximum[features]
    with np.errstate(invalid="ignore", over="ignore"):
        span = high - low + 1
    is_wide = ~table.categorical[features] & (low == np.floor(low)) & (high == np.floor(high)) & (span >= least)
    is_counter = (span >= store.rows) & (span <= input_rows) & np.isin(low, (0, 1))
    numbers = [
        feature
        for feature, counts in zip(features[is_wide].tolist(), is_counter[is_wide].tolist(), strict=True)
        if counts or is_id_name(table.names[feature])
    ]
    return sorted([*numbers, *(feature for feature, count in distinct.items() if count >= least)])
