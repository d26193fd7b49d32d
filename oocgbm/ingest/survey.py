"""The first pass of binning: count and check the rows, draw the sample, and place the bin edges."""

import functools
from collections.abc import Callable
from contextlib import closing

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.bin_rule import ZERO_THRESHOLD, find_edges
from oocgbm.ingest.budget import SEARCH_BYTES_PER_SAMPLE_ROW, Budget
from oocgbm.ingest.category_counts import CategoryCounts
from oocgbm.ingest.category_rule import CategoryBins, admit
from oocgbm.ingest.columns import ColumnRoles
from oocgbm.ingest.sample import RowPicker, Sample
from oocgbm.ingest.scan import Cells, Reading, Scanner
from oocgbm.ingest.source import is_on_gpu
from oocgbm.params import Params
from oocgbm.progress import task
from oocgbm.resources import scratch_folder
from oocgbm_kernels.cpu.threads import count_parts, run_parts
from oocgbm_storage import MISSING_NAN, MISSING_NONE, FeatureTable

_MOST_PANEL_CELLS = 1 << 22


def count_rows(scanner: Scanner) -> Reading:
    """The first pass where the edges are known already."""
    return _read(scanner, lambda cells, first_feature: None)


def survey(scanner: Scanner, params: Params, budget: Budget, sample_rows: int) -> tuple[Reading, FeatureTable]:
    picker = RowPicker(sample_rows, params.data_random_seed)
    picker.extend(scanner.source.rows or 0)
    counts = CategoryCounts(scanner.roles, budget.counting)
    with closing(Sample(picker, budget.sample, scratch_folder(params))) as sample:

        def add_to_sample(cells: Cells, first_feature: int) -> None:
            for column in cells.categories():
                counts.count(column)
            picker.extend(cells.first_row + len(cells.values))
            rows, keys = picker.pick(cells.first_row, len(cells.values))
            step = max(1, budget.staging(is_on_gpu(cells.values)) // (8 * len(cells.positions) + 8))
            for start in range(0, len(rows), step):
                values = cells.binner.gather(cells.values, cells.positions, rows[start : start + step])
                sample.add(first_feature, keys[start : start + step], values)

        reading = _read(scanner, add_to_sample)
        sample.finish()
        categories = {
            feature: admit(counts.of(feature), reading.rows, counts.nans[feature], params)
            for feature in np.flatnonzero(scanner.roles.categorical).tolist()
        }
        return reading, _place_edges(sample, categories, reading, scanner.roles, params, budget)


def most_edges(max_bin: int, sample_rows: int) -> int:
    """Of one feature: beside the sample's values there are zero and the two extremes."""
    return min(max_bin, sample_rows + 3)


def _read(scanner: Scanner, take: Callable[[Cells, int], None]) -> Reading:
    source, features = scanner.source, np.arange(len(scanner.roles.features))
    runs: list[np.ndarray] = []

    def cut_runs(most: int | None) -> list[np.ndarray]:
        runs[:] = [features] if most is None else np.split(features, range(most, len(features), most))
        return runs

    in_bytes = source.text_bytes is not None
    with task("Reading", source.text_bytes if in_bytes else source.rows, "bytes" if in_bytes else "rows") as bar:
        reading = scanner.scan(cut_runs, lambda cells: take(cells, cells.run * len(runs[0])), bar, summarize=True)
    if reading.rows == 0:
        raise InputError(f"{source.schema.origin} has no rows")
    return reading


def _place_edges(
    sample: Sample,
    categories: dict[int, CategoryBins],
    reading: Reading,
    roles: ColumnRoles,
    params: Params,
    budget: Budget,
) -> FeatureTable:
    summary, rows = reading.summary, min(sample.picker.size, reading.rows)
    read, edges_each = len(roles.features), most_edges(params.max_bin, rows)
    has_nan_bin = summary.has_nan & params.use_missing
    edge_counts, most_frequent_bin, split_support = np.empty(read, np.int64), np.empty(read, np.int32), np.empty(read)

    column_bytes = rows * SEARCH_BYTES_PER_SAMPLE_ROW
    threads = max(1, min(count_parts(budget.threads, read * rows), budget.searching // column_bytes))
    panel = max(1, min(budget.searching // threads // column_bytes, _MOST_PANEL_CELLS // rows, -(-read // threads)))

    def search_panel(firsts: range, part: int) -> np.ndarray:
        span = slice(firsts[part], min(firsts[part] + panel, read))
        ordered = np.empty((span.stop - span.start, rows), sample.dtype)
        sample.read_columns(span.start, ordered)
        ordered.sort(axis=1)
        edges = np.empty(len(ordered) * edges_each)
        facts = (summary.minimum[span], summary.maximum[span], has_nan_bin[span], rows == reading.rows)
        results = (edges, edge_counts[span], most_frequent_bin[span], split_support[span])
        edges = edges[: find_edges(ordered, *facts, params.max_bin, params.min_data_in_bin, *results)]
        return edges[np.repeat(~roles.categorical[span], edge_counts[span])] if categories else edges

    # Pages that are never written cost no memory, so this is smaller than joining the panels' edges at the end.
    edges, used = np.empty(read * edges_each), 0
    with task("Placing edges", read, "features") as bar:
        for first in range(0, read, panel * threads):
            firsts = range(first, min(first + panel * threads, read), panel)
            for found in run_parts(threads, len(firsts), functools.partial(search_panel, firsts)):
                edges[used : used + len(found)] = found
                used += len(found)
            bar.advance(firsts.stop - first)

    def spread(values: np.ndarray, unread: float) -> np.ndarray:
        everywhere = np.full(len(roles.names), unread, values.dtype)
        everywhere[roles.features] = values
        return everywhere

    minimum, maximum = _value_range(reading, params.use_missing)
    for feature, bins in categories.items():
        edge_counts[feature], has_nan_bin[feature] = 0, bins.has_others
        minimum[feature], maximum[feature] = bins.minimum, bins.maximum
        most_frequent_bin[feature], split_support[feature] = bins.most_frequent_bin, bins.split_support
    offsets = np.concatenate([[0], np.cumsum(spread(edge_counts, 1))])
    unread_features = np.delete(np.arange(len(roles.names)), roles.features)
    return FeatureTable.create(
        roles.names,
        _with_single_bins(edges[:used], offsets[unread_features]),
        offsets,
        np.where(spread(has_nan_bin, False), MISSING_NAN, MISSING_NONE),
        spread(minimum, 0),
        spread(maximum, 0),
        spread(most_frequent_bin, 0),
        spread(split_support, 0),
        categories={int(roles.features[feature]): bins.values for feature, bins in categories.items()},
    )


def _with_single_bins(edges: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`edges` with +inf at these places of the result."""
    return np.insert(edges, places - np.arange(len(places)), np.inf) if len(places) else edges


def _value_range(reading: Reading, use_missing: bool) -> tuple[np.ndarray, np.ndarray]:
    """The extremes as the bins see them: a tiny value or -0 is 0, and so is NaN without `use_missing`."""
    summary = reading.summary
    has_zero = (summary.minimum > summary.maximum) | (summary.has_nan & (not use_missing))
    minimum = np.where(has_zero, np.minimum(summary.minimum, 0), summary.minimum)
    maximum = np.where(has_zero, np.maximum(summary.maximum, 0), summary.maximum)
    for extreme in (minimum, maximum):
        extreme[np.abs(extreme) <= ZERO_THRESHOLD] = 0
    return minimum, maximum
