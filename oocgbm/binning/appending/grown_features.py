"""The feature table of a store after an append of rows: the bins that its features gain, and their statistics."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.bin_rule import parts_nan_from_zero, with_missing_zeros, with_strays_in_range
from oocgbm.binning.edges.category_counts import Tally
from oocgbm.binning.edges.category_rule import MOST_CATEGORIES, admit_more
from oocgbm.binning.edges.feature_bins import check_code_size, search_sample
from oocgbm.binning.edges.growth_rule import Sizes, grow_edges
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.passes.first_pass import Values
from oocgbm.binning.passes.reading import Reading
from oocgbm.columns import frame_codes
from oocgbm.columns.frame_codes import Lists
from oocgbm.columns.model_categories import listed_values, spellings
from oocgbm.columns.reference_roles import match_roles
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME
from oocgbm.params.recorded import recorded_lists
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.source import ColumnKind, ReadRules, Source
from oocgbm.readers.table_memory import sample_size
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.binning import ZERO_THRESHOLD
from oocgbm_storage import MISSING_NAN, FeatureTable, Store
from oocgbm_storage.features import MOST_BINS

_STATISTICS = ("missing", "minimum", "maximum", "most_frequent_bin", "split_support")


class BinGrowth:
    """Reads and bins the rows that are appended to a store. `params` have the store's binning parameters."""

    def __init__(self, store: Store, params: Params) -> None:
        self._store, self._params = store, params
        self.may_grow = params.new_bins is not False
        self.max_bins = np.array(params.max_bin_by_feature or np.full(len(store.features), params.max_bin), np.int64)
        self._may_be_text = _may_be_text(store.features, params)

    def match_roles(self, source: Source, record: ColumnRecord) -> tuple[Source, ColumnRoles]:
        """Features that were constant or empty are read too, since the new rows may bring them to life."""
        store = self._store
        lists: frame_codes.Lists = recorded_lists(store)
        roles = match_roles(
            source, self._params, None, store, _constant_features(store, record) if self.may_grow else ()
        )
        if self.may_grow:
            is_text = source.schema.all_kinds()[roles.columns] == ColumnKind.TEXT
            is_open = self._may_be_text[roles.features]
            roles = dataclasses.replace(roles, may_be_text=frozenset(roles.columns[is_open].tolist()))
            roles = roles.with_text(roles.columns[is_text & is_open].tolist())
            lists = with_new_values(lists, source, roles, store, self._params)
        return frame_codes.as_codes(source, roles, lists, record.caseless)

    def sample_rows(self, roles: ColumnRoles) -> int:
        largest = int(self.max_bins[roles.features].max(initial=1))
        return sample_size(self._params.bin_construct_sample_cnt, len(roles.features), largest)

    def grow(self, values: Values, reading: Reading, roles: ColumnRoles, budget: Budget) -> FeatureTable:
        """`values` and `reading` are of the new rows. Every old edge stays an edge, and every category its bin."""
        store, params, old, read = self._store, self._params, self._store.features, roles.features
        if store.origin.get("has_reference") and not self.may_grow:
            return with_strays_in_range(old, read, reading.summary)
        numbers = {field: getattr(old, field).copy() for field in _STATISTICS}
        if self.may_grow and parts_nan_from_zero(params):
            numbers["missing"][read[reading.summary.has_nan & ~roles.categorical]] = MISSING_NAN

        values.sample.picker.extend(reading.rows)
        values.sample.finish()
        values.counts.check_fractions()
        sizes = Sizes(store.rows, store.binning.get("sample_rows", 0), reading.rows, params.min_data_in_bin)
        edges = _find_edges(old, values.sample, reading, read, self.max_bins * self.may_grow, sizes, numbers, budget)
        _widen_ranges(old, reading, read, numbers)

        categories, rows = dict(old.categories), (store.rows, reading.rows)
        for index in np.flatnonzero(roles.categorical & self.may_grow).tolist():
            feature, tally = int(read[index]), values.counts.of(index)
            known = categories.get(feature, [])
            has_others = bool(known) and old.missing[feature] == MISSING_NAN
            categories[feature] = admit_more(known, has_others, tally, rows, self.max_bins[feature], params)
            check_code_size(old.names[feature], categories[feature][len(known) :])
            edges[feature] = np.empty(0)
            _describe_categories(old, feature, categories[feature], tally, rows, numbers)

        all_edges, offsets = _with_edges(old, edges)
        is_full = np.diff(offsets) + (numbers["missing"] == MISSING_NAN) > MOST_BINS
        is_full[[feature for feature, known in categories.items() if len(known) > MOST_CATEGORIES]] = True
        for feature in np.flatnonzero(is_full)[:1]:
            raise InputError(
                f"the new rows need more bins for {quote(old.names[feature])}, but its 16 bits in {store.path} are "
                "full; bin all the data again, or give new_bins=false to put new values into the bins that there are"
            )
        grown = FeatureTable.create(old.names, all_edges, offsets, **numbers, categories=categories)
        return with_missing_zeros(grown, params).placed_like(old)


def _constant_features(store: Store, record: ColumnRecord) -> np.ndarray:
    """The features that have one bin because of their values, and not because they were left unread."""
    is_constant = store.features.num_bins == 1
    is_constant[_ignored_by_parameters(store) if record.unread is None else record.unread] = False
    for features in store.binning.get("role_features", {}).values():
        is_constant[features] = False
    return np.flatnonzero(is_constant)


def _ignored_by_parameters(store: Store) -> np.ndarray:
    """For a store without a record. Its `ignore_column` is the first feature segment's, so all later ones count."""
    table, text = store.features, store.binning.get("ignore_column", "")
    later = np.arange(table.segment_starts[1], len(table))
    if text.startswith(BY_NAME):
        text = text.removeprefix(BY_NAME)
        wanted = [*text.split(","), *(name for name in table.names if "," in name and name in text)]
        found = match_names(list(dict.fromkeys(wanted)), table.names)
        return np.append(later, found[found != ABSENT])
    numbers = np.array([int(word) for word in text.split(",") if word], np.int64)
    kept = sorted(store.binning.get("kept_numbers", {}).values())
    found = np.setdiff1d(numbers, kept)
    found -= np.searchsorted(kept, found)
    return np.append(later, found[found < len(table)])


def _is_all_nan(table: FeatureTable) -> np.ndarray:
    has_one_edge = np.diff(table.edge_offsets) == 1
    return has_one_edge & (table.missing == MISSING_NAN) & (table.most_frequent_bin == 1) & (table.split_support == 0)


def _may_be_text(table: FeatureTable, params: Params) -> np.ndarray:
    """Whether each feature has had no value yet. Without a NaN bin, that looks like a column of zeros."""
    has_one_bin = (table.num_bins == 1) & (table.categorical | (not parts_nan_from_zero(params)))
    return _is_all_nan(table) | has_one_bin


def _find_edges(
    old: FeatureTable,
    sample: Sample,
    reading: Reading,
    read: np.ndarray,
    max_bins: np.ndarray,
    sizes: Sizes,
    numbers: dict[str, np.ndarray],
    budget: Budget,
) -> dict[int, np.ndarray]:
    """The edges of the numerical features that gain any. Their `numbers` are brought up to date, but for the range."""
    summary, rows = reading.summary, min(sample.picker.size, reading.rows)
    facts = (summary.minimum, summary.maximum, summary.has_nan, numbers["missing"][read] == MISSING_NAN)
    table = (old.edges, old.edge_offsets, old.minimum, old.maximum, max_bins)

    def search(span: slice, ordered: np.ndarray) -> dict[int, np.ndarray]:
        new = (fact[span] for fact in facts)
        statistics = (numbers["most_frequent_bin"], numbers["split_support"])
        counts = np.zeros(len(ordered), np.int64)
        found = grow_edges(ordered, read[span], *new, *table, sizes, *statistics, counts)
        grown = np.flatnonzero(counts)
        return dict(zip(read[span][grown].tolist(), np.split(found, np.cumsum(counts[grown])), strict=False))

    panels = search_sample(sample, rows, len(read), budget, search)
    return {feature: edges for found in panels for feature, edges in found.items()}


def _widen_ranges(old: FeatureTable, reading: Reading, read: np.ndarray, numbers: dict[str, np.ndarray]) -> None:
    """A later append cuts bins just outside these ranges, so they must hold every row as the bins see it."""
    summary = reading.summary
    has_zero = summary.has_nan & (numbers["missing"][read] != MISSING_NAN)
    has_numbers = has_zero | (summary.minimum <= summary.maximum)
    was_empty, chosen = _is_all_nan(old)[read], has_numbers & ~old.categorical[read]
    for field, further in (("minimum", np.minimum), ("maximum", np.maximum)):
        new = np.where(has_zero, further(getattr(summary, field), 0), getattr(summary, field))
        new[np.abs(new) <= ZERO_THRESHOLD] = 0
        numbers[field][read[chosen]] = np.where(was_empty, new, further(new, getattr(old, field)[read]))[chosen]


def _describe_categories(
    old: FeatureTable,
    feature: int,
    known: list[Any],
    tally: Tally,
    rows: tuple[int, int],
    numbers: dict[str, np.ndarray],
) -> None:
    values, counts = tally
    old_rows, new_rows = rows
    in_bins = int(counts[np.asarray(pc.is_in(values, pa.array(known, values.type)))].sum()) if len(values) else 0
    codes = range(len(known)) if known and isinstance(known[0], str) else known
    numbers["minimum"][feature], numbers["maximum"][feature] = min(codes, default=0), max(codes, default=0)
    had_none = not old.categories.get(feature)
    if had_none or in_bins < new_rows:
        numbers["missing"][feature] = MISSING_NAN
    if had_none:
        numbers["most_frequent_bin"][feature] = 0
    # The pre-filter never drops a feature of several categories. With one, it parts that from the missing values.
    unbinned = old.split_support[feature] * old_rows + new_rows - in_bins
    smaller_side = in_bins if had_none else unbinned if old.most_frequent_bin[feature] else old_rows + new_rows
    numbers["split_support"][feature] = 0.5 if len(known) > 1 else min(0.5, smaller_side / (old_rows + new_rows))


def _with_edges(old: FeatureTable, replaced: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The table's edges and their offsets, with those of some features replaced."""
    counts, pieces, start = np.diff(old.edge_offsets), [], 0
    for feature in sorted(replaced):
        pieces += [old.edges[start : old.edge_offsets[feature]], replaced[feature]]
        counts[feature], start = len(replaced[feature]), old.edge_offsets[feature + 1]
    edges = np.concatenate([*pieces, old.edges[start:]]) if pieces else old.edges
    return edges, np.append(0, np.cumsum(counts))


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
