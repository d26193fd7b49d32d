"""LightGBM's rule for which values of a categorical feature get a bin, and the look-up of those bins."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.binning.edges.bin_rule import SHARE_OF_A_FREQUENT_BIN, has_nan_bins
from oocgbm.binning.edges.category_counts import ValueCounts
from oocgbm.params import Params

MOST_CATEGORIES = 65_535
_COVERED_SHARE = np.float32(0.99)
_MOST_CODE_IN_A_TABLE = 1 << 12


@dataclasses.dataclass(frozen=True)
class CategoryBins:
    """The categories of one feature that get a bin, in bin order, and its statistics for the feature table."""

    values: list[str] | list[int]
    has_others: bool  # whether any row is in bin 0
    minimum: int
    maximum: int
    most_frequent_bin: int
    split_support: float


def admit(tally: ValueCounts, rows: int, missing_rows: int, max_bin: int, params: Params) -> CategoryBins:
    """Chooses the categories that get a bin, from their counts over all `rows`.

    `missing_rows` is the number of NaNs. LightGBM counts them toward the code 0 unless NaN has a bin of its own.
    """
    values, counts = tally
    is_text, ranks = values.type != pa.int64(), counts
    if not is_text and not has_nan_bins(params) and missing_rows:
        if (zero := values.index(0).as_py()) < 0:
            zero, values, counts = len(values), pa.concat_arrays([values, pa.array([0])]), np.append(counts, 0)
        ranks = counts.copy()
        ranks[zero] += missing_rows
    order = _commonest(values, ranks)
    known_rows, ordered = int(ranks.sum()), ranks[order]

    # Admission ends once the rows are covered and the bins are used up, or at a rare value.
    numbers = np.arange(len(order))
    is_covered = np.cumsum(ordered) - ordered >= int(np.float32(known_rows) * _COVERED_SHARE + 0.5)
    most_bins = min(max_bin, len(values) + (known_rows < rows))
    ends = (is_covered & (numbers + 1 >= most_bins)) | ((ordered < params.min_data_in_bin) & (numbers > 1))
    order = order[: ends.argmax() if ends.any() else len(order)]

    admitted = values.take(order).to_pylist()
    codes = range(len(admitted)) if is_text else admitted
    in_bins = np.append(rows - ranks[order].sum(), ranks[order])
    fullest, bin_of_zero = int(in_bins.argmax()), codes.index(0) + 1 if 0 in codes else 0
    return CategoryBins(
        admitted,
        bool(counts[order].sum() < rows),
        min(codes, default=0),
        max(codes, default=0),
        fullest if in_bins[fullest] / rows >= SHARE_OF_A_FREQUENT_BIN else bin_of_zero,
        # LightGBM's pre-filter never drops a feature of several categories.
        0.5 if len(admitted) > 1 else min(in_bins[0], rows - in_bins[0]) / rows,
    )


def admit_more(
    known: list[Any], has_others: bool, tally: ValueCounts, rows: tuple[int, int], max_bin: int, params: Params
) -> list[Any]:
    """Returns the `known` categories, and then those of appended rows that get a bin. `rows` counts old and new rows.

    The limits are those of `admit`. But a value with 1% of the new rows cannot be one of the old rows' rare ones, and
    is admitted however few the new rows are. `has_others` says whether any old row is in bin 0.
    """
    values, counts = tally
    if not len(values):
        return known
    has_missing = counts.sum() < rows[1]
    is_new = ~np.asarray(pc.is_in(values, pa.array(known, values.type)))
    values, counts = values.filter(is_new), counts[is_new]
    if has_others and not has_missing:
        # Without missing values, `admit` gives bin 0 to the rarest value. A bin of its own would miss its old rows.
        max_bin = min(max_bin, len(known) + len(values))
    order = _commonest(values, counts)
    numbers, ordered, uncovered_share = len(known) + np.arange(len(order)), counts[order], 1 - _COVERED_SHARE
    is_covered = counts.sum() - np.cumsum(ordered) + ordered <= uncovered_share * sum(rows)
    is_needless = is_covered & (numbers + 1 >= max_bin) & (ordered <= uncovered_share * rows[1])
    ends = is_needless | ((ordered < params.min_data_in_bin) & (numbers > 1))
    return known + values.take(order[: ends.argmax() if ends.any() else len(order)]).to_pylist()


def _commonest(values: pa.Array, counts: np.ndarray) -> np.ndarray:
    """Returns the indices of the values that can get a bin, by descending count and then by value."""
    least = np.partition(counts, -MOST_CATEGORIES)[-MOST_CATEGORIES] if len(counts) > MOST_CATEGORIES else 0
    candidates = np.flatnonzero(counts >= least)
    by_value = candidates[np.asarray(pc.sort_indices(values.take(candidates)))]
    return by_value[np.argsort(-counts[by_value], kind="stable")][:MOST_CATEGORIES]


class CategoryLookup:
    """Finds the bins of one feature's categories. `values` are those that have a bin, starting from bin 1."""

    def __init__(self, values: list[str] | list[int]) -> None:
        self._values = pa.array(values)
        self._table: np.ndarray | None = None
        if self._values.type == pa.int64() and (largest := pc.max(self._values).as_py()) < _MOST_CODE_IN_A_TABLE:
            # One entry more, a 0 for every larger code and for -1.
            self._table = np.zeros(largest + 2, np.uint16)
            self._table[values] = np.arange(1, len(values) + 1)

    def bins(self, codes: np.ndarray, dictionary: pa.Array | None) -> np.ndarray:
        """Returns the bins as uint16. `codes` are -1 where missing, and index `dictionary` if there is one."""
        if dictionary is not None:
            return np.append(self._find(dictionary), np.uint16(0))[codes]
        if self._table is not None:
            return self._table[np.minimum(codes, len(self._table) - 1)]
        return self._find(pa.array(codes))

    def _find(self, values: pa.Array) -> np.ndarray:
        if len(self._values) == 0:
            return np.zeros(len(values), np.uint16)
        places = pc.index_in(values, self._values.cast(values.type)).fill_null(-1)
        return (np.asarray(places) + 1).astype(np.uint16)
