"""The feature table of a store after an append of rows: the bins that its features gain, and their statistics."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.ingest.budget import Budget
from oocgbm.ingest.edges.category_counts import Tally
from oocgbm.ingest.edges.category_rule import MOST_CATEGORIES, admit_more
from oocgbm.ingest.edges.growth_rule import Sizes, grow_edges
from oocgbm.ingest.edges.missing import parts_nan_from_zero, with_missing_zeros
from oocgbm.ingest.edges.sample import Sample
from oocgbm.ingest.name_matching import ABSENT, match_names
from oocgbm.ingest.passes.sample_search import search_sample
from oocgbm.ingest.passes.scan import Reading
from oocgbm.ingest.passes.survey import Values
from oocgbm.ingest.roles.column_names import BY_NAME
from oocgbm.ingest.roles.columns import ColumnRoles
from oocgbm.params import Params
from oocgbm.user_text import quote
from oocgbm_kernels.binning import ZERO_THRESHOLD
from oocgbm_storage import MISSING_NAN, FeatureTable, Store
from oocgbm_storage.features import MOST_BINS

_STATISTICS = ("missing", "minimum", "maximum", "most_frequent_bin", "split_support")


def gains_bins(store: Store, params: Params) -> bool:
    """Validation data is of use only with the bins of its reference, so by default it keeps them."""
    return not store.origin.get("has_reference") if params.new_bins is None else params.new_bins


def constant_features(store: Store, params: Params) -> np.ndarray:
    """The features of one bin that were read, and that appended rows may therefore bring to life."""
    table, recorded = store.features, store.binning
    is_constant = (table.num_bins == 1) & gains_bins(store, params)
    is_constant[_ignored_by_parameters(store)] = False
    for features in recorded.get("role_features", {}).values():
        is_constant[features] = False
    return np.flatnonzero(is_constant)


def _ignored_by_parameters(store: Store) -> np.ndarray:
    """A store records `ignore_column` only for its first feature segment, so all later features may be ignored."""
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


def empty_features(table: FeatureTable) -> np.ndarray:
    """bool: whether a feature has had only missing values, so that it may still turn out to be text."""
    has_one_edge = np.diff(table.edge_offsets) == 1
    is_all_nan = has_one_edge & (table.missing == MISSING_NAN) & (table.most_frequent_bin == 1)
    return (is_all_nan & (table.split_support == 0)) | (table.categorical & (table.num_bins == 1))


def grow_features(
    store: Store, values: Values, reading: Reading, roles: ColumnRoles, params: Params, budget: Budget
) -> FeatureTable:
    """`values` and `reading` are of the new rows. Every old edge stays an edge, and every category keeps its bin."""
    old, read, summary = store.features, roles.features, reading.summary
    may_grow = gains_bins(store, params)
    max_bins = np.array(params.max_bin_by_feature or np.full(len(old), params.max_bin), np.int64) * may_grow
    numbers = {field: getattr(old, field).copy() for field in _STATISTICS}
    gains_nan_bin = summary.has_nan & ~roles.categorical & (parts_nan_from_zero(params) and may_grow)
    numbers["missing"][read[gains_nan_bin]] = MISSING_NAN

    values.sample.picker.extend(reading.rows)
    values.sample.finish()
    sizes = Sizes(store.rows, store.binning.get("sample_rows", 0), reading.rows, params.min_data_in_bin)
    edges = _find_edges(old, values.sample, reading, read, max_bins, sizes, numbers, budget)
    _widen_ranges(old, reading, read, numbers)

    categories = dict(old.categories)
    for index in np.flatnonzero(roles.categorical & may_grow).tolist():
        feature = int(read[index])
        tally, rows = values.counts.of(index), (store.rows, reading.rows)
        known = categories[feature] = admit_more(categories.get(feature, []), tally, rows, max_bins[feature], params)
        if len(known) > MOST_CATEGORIES:
            raise _no_bits_left(store, feature)
        edges[feature] = np.empty(0)
        _describe_categories(old, feature, known, tally, rows, numbers)
    for feature, some in edges.items():
        if len(some) + (numbers["missing"][feature] == MISSING_NAN) > MOST_BINS:
            raise _no_bits_left(store, feature)
    for feature in np.flatnonzero((old.num_bins == MOST_BINS) & ~old.categorical & (numbers["missing"] != old.missing)):
        raise _no_bits_left(store, feature)

    grown = FeatureTable.create(old.names, *_with_edges(old, edges), **numbers, categories=categories)
    # The old rows' NaN bin, which `input_model` may have asked for, must not be taken for a bin of numbers.
    marked = np.where(grown.missing == MISSING_NAN, grown.missing, with_missing_zeros(grown, params).missing)
    return dataclasses.replace(grown, missing=marked).placed_like(old)


def _no_bits_left(store: Store, feature: int) -> InputError:
    return InputError(
        f"the new rows need more bins for {quote(store.features.names[feature])}, but its 16 bits in {store.path} are "
        "full; bin all the data again, or give new_bins=false to put the new values into the bins that there are"
    )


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
    was_empty, chosen = empty_features(old)[read], has_numbers & ~old.categorical[read]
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
