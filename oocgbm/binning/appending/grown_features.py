"""Makes the feature table of a store after an append of rows: the bins that its features gain, and their statistics."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.bin_numbers import numbers_after_growth
from oocgbm.binning.edges.bin_rule import has_nan_bins, with_missing_zeros, with_strays_in_range
from oocgbm.binning.edges.categories import MOST_CATEGORIES, ValueCounts, admit_more
from oocgbm.binning.edges.growth_rule import Sizes, grow_edges
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.edges.sorted_sample import SortedSample
from oocgbm.binning.feature_bins import check_code_size, search_sample, value_range
from oocgbm.binning.passes.feature_values import FeatureValues
from oocgbm.binning.passes.reading import PassResult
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
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.binning import ColumnSummary
from oocgbm_storage import MISSING_NAN, FeatureTable, Store
from oocgbm_storage.features import MOST_BINS
from oocgbm_storage.renumbering import stored_like

_STATISTICS = ("missing", "minimum", "maximum", "most_frequent_bin", "split_support")


class BinGrowth:
    """Decides which bins a store's features gain from appended rows. `params` has the store's binning parameters."""

    def __init__(self, store: Store, params: Params) -> None:
        self._store, self._old, self._params = store, store.features, params
        self.may_grow = params.new_bins is not False
        self.max_bins = np.array(params.max_bin_by_feature or np.full(len(store.features), params.max_bin), np.int64)

    def match_roles(self, source: Source, record: ColumnRecord) -> tuple[Source, ColumnRoles]:
        """Returns the source and its columns' roles. If bins may grow, constant features are read, as they may vary."""
        store, old, params = self._store, self._old, self._params
        lists: Lists = recorded_lists(store)
        roles = match_roles(source, params, None, store, _constant_features(store) if self.may_grow else ())
        if self.may_grow:
            is_text = source.schema.all_kinds()[roles.columns] == ColumnKind.TEXT
            # A feature that has had no value yet may turn out to be text. Without a NaN bin, it looks like all zeros.
            has_one_bin = (old.num_bins == 1) & (old.categorical | (not has_nan_bins(params)))
            is_open = (_is_all_nan(old) | has_one_bin)[roles.features]
            roles = dataclasses.replace(roles, may_be_text=frozenset(roles.columns[is_open].tolist()))
            roles = roles.with_text(roles.columns[is_text & is_open].tolist())
            lists = _with_new_values(lists, source, roles, store, params)
        return frame_codes.as_codes(source, roles, lists, record.caseless)

    def grow(self, values: FeatureValues, seen: PassResult, roles: ColumnRoles, budget: Budget) -> FeatureTable:
        """Returns the store's feature table, plus the edges and categories that the appended rows' `values` need."""
        store, params, old, read = self._store, self._params, self._old, roles.features
        if store.origin.get("has_reference") and not self.may_grow:
            return with_strays_in_range(old, read, seen.summary)
        self._statistics = statistics = {field: getattr(old, field).copy() for field in _STATISTICS}
        if self.may_grow and has_nan_bins(params):
            statistics["missing"][read[seen.summary.has_nan & ~roles.categorical]] = MISSING_NAN

        values.finish(seen.rows)
        edges = self._find_edges(values.sample, seen, read, budget)
        self._widen_ranges(seen.summary, read)

        categories, rows = dict(old.categories), (store.rows, seen.rows)
        for index in np.flatnonzero(roles.categorical & self.may_grow).tolist():
            feature, tally = int(read[index]), values.counts.of(index)
            known = categories.get(feature, [])
            has_others = bool(known) and old.missing[feature] == MISSING_NAN
            categories[feature] = admit_more(known, has_others, tally, rows, self.max_bins[feature], params)
            check_code_size(old.names[feature], categories[feature][len(known) :])
            edges[feature] = np.empty(0)
            self._update_category_statistics(feature, categories[feature], tally, seen.rows)

        all_edges, offsets = _with_edges(old, edges)
        is_full = np.diff(offsets) + (statistics["missing"] == MISSING_NAN) > MOST_BINS
        is_full[[feature for feature, known in categories.items() if len(known) > MOST_CATEGORIES]] = True
        for feature in np.flatnonzero(is_full)[:1]:
            raise InputError(
                f"the new rows need more bins for {quote(old.names[feature])}, but its 16 bits in {store.path} are "
                "full; bin all the data again, or give new_bins=false to put new values into the bins that there are"
            )
        grown = FeatureTable.create(old.names, all_edges, offsets, **statistics, categories=categories)
        return stored_like(old, with_missing_zeros(grown, params), numbers_after_growth(old, grown))

    def _find_edges(self, sample: Sample, seen: PassResult, read: np.ndarray, budget: Budget) -> dict[int, np.ndarray]:
        """Maps each of the features `read` that gains edges to all its edges. Updates the features' statistics too."""
        store, old, statistics, summary = self._store, self._old, self._statistics, seen.summary
        sizes = Sizes(store.rows, store.binning.get("sample_rows", 0), seen.rows, self._params.min_data_in_bin)
        facts = (read, summary.minimum, summary.maximum, summary.has_nan, statistics["missing"][read] == MISSING_NAN)
        table = (old.edges, old.edge_offsets, old.minimum, old.maximum, self.max_bins * self.may_grow)
        updated = (statistics["most_frequent_bin"], statistics["split_support"])

        def search(some: slice, ordered: SortedSample) -> dict[int, np.ndarray]:
            counts = np.zeros(len(ordered.starts), np.int64)
            found = grow_edges(ordered, tuple(fact[some] for fact in facts), table, sizes, updated, counts)
            grown = np.flatnonzero(counts)
            return dict(zip(read[some][grown].tolist(), np.split(found, np.cumsum(counts[grown])), strict=False))

        results = search_sample(sample, budget, search)
        return {feature: edges for found in results for feature, edges in found.items()}

    def _widen_ranges(self, summary: ColumnSummary, read: np.ndarray) -> None:
        """Widens the range of the features `read` to cover the new rows. A later append puts edges just outside it."""
        old, statistics = self._old, self._statistics
        has_nan_bin = statistics["missing"][read] == MISSING_NAN
        has_numbers = (summary.has_nan & ~has_nan_bin) | (summary.minimum <= summary.maximum)
        was_empty, chosen = _is_all_nan(old)[read], has_numbers & ~old.categorical[read]
        low, high = value_range(summary, has_nan_bin)
        for field, new, further in (("minimum", low, np.minimum), ("maximum", high, np.maximum)):
            statistics[field][read[chosen]] = np.where(was_empty, new, further(new, getattr(old, field)[read]))[chosen]

    def _update_category_statistics(self, feature: int, known: list[Any], tally: ValueCounts, new_rows: int) -> None:
        (values, counts), old, old_rows, statistics = tally, self._old, self._store.rows, self._statistics
        in_bins = int(counts[np.asarray(pc.is_in(values, pa.array(known, values.type)))].sum()) if len(values) else 0
        codes = range(len(known)) if known and isinstance(known[0], str) else known
        statistics["minimum"][feature], statistics["maximum"][feature] = min(codes, default=0), max(codes, default=0)
        had_none = not old.categories.get(feature)
        if had_none or in_bins < new_rows:
            statistics["missing"][feature] = MISSING_NAN
        if had_none:
            statistics["most_frequent_bin"][feature] = 0
        # The pre-filter never drops a feature of several categories. A single one is split from the missing values.
        all_rows, unbinned = old_rows + new_rows, old.split_support[feature] * old_rows + new_rows - in_bins
        smaller_side = in_bins if had_none else unbinned if old.most_frequent_bin[feature] else all_rows
        statistics["split_support"][feature] = 0.5 if len(known) > 1 else min(0.5, smaller_side / all_rows)


def _constant_features(store: Store) -> np.ndarray:
    """Returns the features that have one bin because they were constant, not because their columns were unread."""
    is_constant = store.features.num_bins == 1
    is_constant[unread_features(store)] = False
    for features in store.binning.get("role_features", {}).values():
        is_constant[features] = False
    return np.flatnonzero(is_constant)


def unread_features(store: Store) -> np.ndarray:
    """Returns the features, ascending, whose columns were ignored or had another role."""
    if (unread := ColumnRecord.of_store(store).unread) is not None:
        return unread
    guessed = np.unique(_ignored_by_parameters(store))
    return guessed[store.features.num_bins[guessed] == 1]


def _ignored_by_parameters(store: Store) -> np.ndarray:
    """Guesses the unread features of a store that records none: those in `ignore_column`, and all appended ones."""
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


def _with_edges(old: FeatureTable, replaced: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `edges` and `edge_offsets` of `old`, with new edges for each feature that is a key of `replaced`."""
    counts, slices, start = np.diff(old.edge_offsets), [], 0
    for feature in sorted(replaced):
        slices += [old.edges[start : old.edge_offsets[feature]], replaced[feature]]
        counts[feature], start = len(replaced[feature]), old.edge_offsets[feature + 1]
    edges = np.concatenate([*slices, old.edges[start:]]) if slices else old.edges
    return edges, np.append(0, np.cumsum(counts))


def _with_new_values(lists: Lists, source: Source, roles: ColumnRoles, store: Store, params: Params) -> Lists:
    """Returns `lists` (the store's pandas categories of each feature), with the source's new values at their ends."""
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
            found = [_typed_like(known, text) for text in sorted(names[index].difference(spellings(known)))]
        grown[feature] = list(dict.fromkeys([*known, *found]))
        if len(grown[feature]) > len(known) and not store.features.categorical[feature]:
            raise InputError(
                f"{source.schema.origin} has {quote(str(grown[feature][len(known)]))} in {quote(name)}, which has no "
                f"place among the ordered categories of {store.path}; bin all the data again, or give new_bins=false "
                "to read it as missing"
            )
    return grown


def _read_names(source: Source, columns: np.ndarray, params: Params) -> list[set[str]]:
    """Reads the whole source, and returns the distinct texts of each of `columns`."""
    names: list[set[str]] = [set() for _ in columns]
    limits = Budget.plan(source, params).reading
    rules = ReadRules(frozenset(columns.tolist()), bad_rows=params.bad_rows)
    with contextlib.closing(source.parts()) as parts, task("Reading categories", source.rows) as bar:
        for part in parts:
            for batch in part.batches(columns, limits, rules):
                for index, dictionary in batch.dictionaries.items():
                    cells = batch.values[:, batch.positions[index]]
                    names[index].update(dictionary.take(np.unique(cells[cells >= 0]).astype(np.int64)).to_pylist())
                bar.advance(batch.rows)
    return names


def _typed_like(known: list[Any], text: str) -> Any:
    """Returns `text` as an int or float if the `known` categories have that type and it parses, or else unchanged."""
    if known and type(known[0]) in (int, float):
        with contextlib.suppress(ValueError):
            return type(known[0])(text)
    return text
