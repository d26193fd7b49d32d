"""Makes the feature table from what the first pass found: edges from the sample, and categories from their counts."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.bin_rule import find_edges, has_nan_bins
from oocgbm.binning.edges.categories import MOST_CATEGORIES, admit
from oocgbm.binning.edges.commonest_bins import CommonestBins, KnownBins
from oocgbm.binning.edges.forced_bins import ForcedBounds, ForcedEdges, count_bounds, warn_of_unmet_bounds
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.edges.sorted_sample import SortedSample
from oocgbm.binning.edges.variant_counts import VariantCounts
from oocgbm.binning.passes.feature_values import FeatureValues
from oocgbm.binning.passes.reading import PassResult
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.loci import Loci
from oocgbm.model.variant_record import VariantRecord
from oocgbm.params import Params
from oocgbm.readers.sparse_rows import cut_by_entries, starts_of
from oocgbm.readers.table_memory import SEARCH_BYTES_PER_SAMPLE_ROW, most_edges
from oocgbm.readers.values.category_names import is_caseless
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.binning import ZERO_THRESHOLD, ColumnSummary
from oocgbm_kernels.cpu.threads import count_parts, run_parts
from oocgbm_storage import MISSING_NAN, MISSING_NONE, FeatureTable, Names

_MOST_CODE = 9_999_999
_VALUES_AT_ONCE = 1 << 22
# Beside its values, a feature takes about as much memory and time as this many of them.
_VALUES_PER_FEATURE = 4

Found = TypeVar("Found")


def find_max_bins(params: Params, roles: ColumnRoles, origin: str) -> np.ndarray:
    """Returns the most bins that each feature in `roles.names` may have, from `max_bin_by_feature` or `max_bin`."""
    given, features = params.max_bin_by_feature, len(roles.names)
    if given and len(given) != features:
        unread = features - len(roles.features)
        places = f", counting {unread:,} for weights, groups, initial scores and ignored columns" * bool(unread)
        raise ParameterError(
            f"max_bin_by_feature has {len(given):,} number(s), but {origin} has {features:,} feature(s){places}"
        )
    return np.array(given, np.int64) if given else np.full(features, params.max_bin, np.int64)


def make_features(
    values: FeatureValues,
    seen: PassResult,
    roles: ColumnRoles,
    max_bins: np.ndarray,
    forced: ForcedBounds,
    params: Params,
    budget: Budget,
) -> tuple[FeatureTable, CommonestBins]:
    """Returns the feature table, made from the first pass. `max_bins[i]` limits the bins of `roles.features[i]`."""
    values.finish(seen.rows)
    counts, categories = values.counts, {}
    for feature in np.flatnonzero(roles.categorical).tolist():
        categories[feature] = admit(counts.of(feature), seen.rows, counts.nans[feature], max_bins[feature], params)
        check_code_size(roles.name_of(feature), categories[feature].values)

    summary, rows, lengths = seen.summary, values.sample.rows, values.sample.lengths
    read, has_nan_bin = len(roles.features), summary.has_nan & has_nan_bins(params)
    edge_counts, most_frequent_bin, split_support = np.empty(read, np.int64), np.empty(read, np.int32), np.empty(read)
    commonest = CommonestBins.of_constants(read)
    fixed = ForcedEdges.of(forced, roles.features) if forced else None

    def search(some: slice, ordered: SortedSample) -> np.ndarray:
        own = None if fixed is None else fixed.of_range(some)
        extra = 0 if own is None else own.starts[-1] - own.starts[0]
        edges = np.empty(most_edges(max_bins[some], params, lengths[some]) + extra)
        facts = (summary.minimum[some], summary.maximum[some], has_nan_bin[some], max_bins[some])
        results = tuple(each[some] for each in (edge_counts, most_frequent_bin, split_support, *commonest))
        edges = edges[: find_edges(ordered, facts, own, rows == seen.rows, params.min_data_in_bin, edges, results)]
        return edges[np.repeat(~roles.categorical[some], edge_counts[some])] if categories else edges

    # Pages that are never written cost no memory, so this is smaller than joining the searches' edges at the end.
    edges, used = np.empty(min(most_edges(max_bins, params, lengths) + count_bounds(forced), budget.most_edges)), 0
    for found in search_sample(values.sample, budget, search):
        if used + len(found) <= len(edges):
            edges[used : used + len(found)] = found
        used += len(found)
    budget.check_edges(used)

    def for_all(of_read: np.ndarray, unread: float) -> np.ndarray:
        if read == len(roles.names):
            return of_read
        everywhere = np.full(len(roles.names), unread, of_read.dtype)
        everywhere[roles.features] = of_read
        return everywhere

    minimum, maximum = value_range(summary, has_nan_bin)
    for feature, bins in categories.items():
        edge_counts[feature], has_nan_bin[feature] = 0, bins.has_others
        minimum[feature], maximum[feature] = bins.minimum, bins.maximum
        most_frequent_bin[feature], split_support[feature] = bins.most_frequent_bin, bins.split_support
        commonest.bins[feature], commonest.density[feature] = bins.fullest_bin, bins.density
    offsets = np.concatenate([[0], np.cumsum(for_all(edge_counts, 1))])
    edges = edges[:used]
    if len(unread := np.delete(np.arange(len(roles.names)), roles.features)):
        # A feature that is not read has a single bin, whose edge is +inf.
        edges = np.insert(edges, offsets[unread] - np.arange(len(unread)), np.inf)
    table = FeatureTable.create(
        roles.names,
        edges,
        offsets,
        np.where(for_all(has_nan_bin, False), MISSING_NAN, MISSING_NONE),
        for_all(minimum, 0),
        for_all(maximum, 0),
        for_all(most_frequent_bin, 0),
        for_all(split_support, 0),
        categories={int(roles.features[feature]): bins.values for feature, bins in categories.items()},
    )
    warn_of_unmet_bounds(forced, table, roles.features)
    return table, CommonestBins(for_all(commonest.bins, 0), for_all(commonest.density, 0))


def measure_known_bins(
    values: FeatureValues, seen: PassResult, roles: ColumnRoles, table: FeatureTable, budget: Budget
) -> CommonestBins:
    """Returns the commonest bins of the rows that the first pass saw, among the bins of a reference's `table`."""
    values.finish(seen.rows)
    known = KnownBins(table, roles.features, roles.is_text)
    for _ in search_sample(values.sample, budget, known.measure, step="Finding sparse features"):
        pass
    return known.found


def measure_variants(
    values: FeatureValues, alleles: Names, loci: Loci, roles: ColumnRoles, budget: Budget
) -> VariantRecord | None:
    """Returns the record of the features that are variants: the source's first columns, with these other `alleles`."""
    counts = VariantCounts(alleles, loci, roles)
    for _ in search_sample(values.sample, budget, counts.measure, step="Counting alleles"):
        pass
    return counts.record(values.sample.rows)


def value_range(summary: ColumnSummary, has_nan_bin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each feature's minimum and maximum. Tiny values and -0 count as 0, as does NaN if it has no bin."""
    has_zero = (summary.minimum > summary.maximum) | (summary.has_nan & ~has_nan_bin)
    minimum = np.where(has_zero, np.minimum(summary.minimum, 0), summary.minimum)
    maximum = np.where(has_zero, np.maximum(summary.maximum, 0), summary.maximum)
    for extreme in (minimum, maximum):
        extreme[np.abs(extreme) <= ZERO_THRESHOLD] = 0
    return minimum, maximum


def check_code_size(name: str, categories: Sequence[int] | Sequence[str]) -> None:
    """Refuses huge category codes, since a split in a model file has a bit for every code up to its largest."""
    if categories and isinstance(largest := max(categories), int) and largest > _MOST_CODE:
        raise InputError(
            f"the categorical column {quote(name)} has the code {largest:,}, which would add up to "
            f"{largest // 16_000:,} kB to the model for each split; number the categories from 0 to {_MOST_CODE:,}, "
            "write them as text, or leave the column out of categorical_feature"
        )


def find_caseless(values: FeatureValues, roles: ColumnRoles) -> list[int]:
    """Returns the text features in which no two values, with a bin or without, differ only in letter case."""
    indices = np.flatnonzero(roles.categorical & roles.is_text).tolist()
    texts = {int(roles.features[index]): values.counts.of(index)[0] for index in indices}
    return [feature for feature, some in texts.items() if 0 < len(some) <= MOST_CATEGORIES and is_caseless(some)]


def check_late_text(values: FeatureValues, roles: ColumnRoles, late: np.ndarray, origin: str) -> None:
    """Refuses a feature that was empty at first and then had text (`late` marks those), if it is mostly numbers."""
    for feature in np.flatnonzero(late).tolist():
        texts, counts = values.counts.of(feature)
        is_word = numbers_of(texts)[1]
        if is_word.any() and 2 * counts[is_word].sum() < counts.sum():
            name, word = roles.name_of(feature), min(texts.filter(is_word).to_pylist())
            raise InputError(
                f"{origin}: column {quote(name)} holds mostly numbers, but also text such as {quote(word)}; "
                "mend it, or name the column in categorical_feature or ignore_column"
            )


def search_sample(
    sample: Sample, budget: Budget, search: Callable[[slice, SortedSample], Found], *, step: str | None = None
) -> Iterator[Found]:
    """Calls `search` on the sample, a range of features at a time, and yields the results in order.

    `search` is given a slice of the features that are read, and their sample. It runs on the budget's threads.
    `step` names a search that places no edges, for which the sample is not sorted.
    """
    costs = starts_of(sample.lengths + _VALUES_PER_FEATURE)
    features, total = len(sample.lengths), int(costs[-1])
    room = budget.searching // SEARCH_BYTES_PER_SAMPLE_ROW
    threads = max(1, min(count_parts(budget.threads, total), room // max(int(sample.lengths.max(initial=0)), 1)))
    ranges = cut_by_entries(
        costs, 0, features, features, min(room // threads, _VALUES_AT_ONCE, -(-total // threads) + sample.rows)
    )

    def search_some(slices: list[slice], part: int) -> Found:
        return search(slices[part], sample.read(slices[part], sort=step is None))

    with task(step or "Placing edges", features, "features") as bar:
        while slices := [slice(*bounds) for bounds in itertools.islice(ranges, threads)]:
            yield from run_parts(threads, len(slices), functools.partial(search_some, slices))
            bar.advance(slices[-1].stop - slices[0].start)
