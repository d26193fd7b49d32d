"""Bins categorical features: counts their values over all rows, and chooses by LightGBM's rule which get a bin."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.binning.edges.bin_rule import SHARE_OF_A_FREQUENT_BIN, has_nan_bins
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.source import TooLittleMemory
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.cpu.threads import compiled

MOST_CATEGORIES = 65_535
_COVERED_SHARE = np.float32(0.99)
_MOST_CODE_IN_A_TABLE = 1 << 12
MOST_DISTINCT_VALUES = 50_000_000
# Merging holds a value in both inputs, in a hash table and in the result.
_BYTES_PER_VALUE, _COPIES_OF_TEXT = 64, 3
_BYTES_PER_TALLY = 512
_LEAST_MERGED_VALUES = 4096

# Distinct values, as int64 or large strings, and how many rows have each.
ValueCounts = tuple[pa.Array, np.ndarray]


@dataclasses.dataclass(frozen=True)
class CategoryColumn:
    """The values of one categorical feature in one batch."""

    feature: int  # an index into the features that are read
    cells: np.ndarray  # the values as they were read
    codes: np.ndarray  # the cells truncated to int64; -1 for a missing or negative value
    dictionary: pa.Array | None  # for a text column, the texts that the codes stand for
    # In a sparse batch: the places of the cells among its entries, and how many other rows are 0, and are NaN.
    entries: np.ndarray | None = None
    unlisted_zeros: int = 0
    unlisted_nans: int = 0


class CategoryCounts:
    """Counts the rows with each value of each categorical feature. A `feature` is an index into `roles.features`."""

    def __init__(self, roles: ColumnRoles, memory: int) -> None:
        self._roles = roles
        self._memory = memory
        self._tallies: dict[int, list[ValueCounts]] = {}
        self._unmerged: dict[int, int] = {}  # the number of values in all tallies but the first
        self._held_bytes = 0
        # By feature: its distinct fractional or negative values, and the number of rows with a fraction.
        self._odd: dict[int, tuple[np.ndarray, int]] = {}
        self.nans = np.zeros(len(roles.features), np.int64)

    def count(self, column: CategoryColumn) -> None:
        cells, codes = column.cells, column.codes
        if codes.max(initial=0) < 4 * len(codes):
            counts = np.bincount(codes + 1)[1:]
            used = np.flatnonzero(counts)
            counts = counts[used]
        else:
            used, counts = np.unique(codes[codes >= 0], return_counts=True)
        if column.unlisted_zeros:
            # Merging tallies adds up a value that one has twice.
            used, counts = np.append(used, 0), np.append(counts, column.unlisted_zeros)
        values = pa.array(used) if column.dictionary is None else column.dictionary.take(used).cast(pa.large_string())
        self._add(column.feature, (values, counts))
        self.nans[column.feature] += np.isnan(cells).sum() + column.unlisted_nans
        if column.dictionary is None:
            odd = cells[(cells < 0) | (cells > codes)].astype(np.float64)
            self._add_odd(column.feature, odd, int((odd > -1).sum()))

    def _add_odd(self, feature: int, values: np.ndarray, fractions: int) -> None:
        """Notes negative and fractional codes (`fractions` rows have the latter). Fails if truncation merges two."""
        if not len(values):
            return
        known, before = self._odd.get(feature, (values[:0], 0))
        values = np.union1d(known, values)
        self._odd[feature] = values, before + fractions
        for first in np.flatnonzero(np.diff(np.trunc(np.fmax(values, -1))) == 0)[:1]:
            raise self._merging_error(feature, values[first], values[first + 1])

    def check_fractions(self) -> None:
        """Refuses a feature with codes such as 3 and 3.5, which truncation merges. All rows must be counted first."""
        for feature, (values, rows) in self._odd.items():
            fractions, (codes, counts) = values[values > -1], self.of(feature)
            if counts[np.isin(codes, np.trunc(fractions))].sum() > rows:
                raise self._merging_error(feature, *fractions[:1])

    def _merging_error(self, feature: int, *values: float) -> InputError:
        name, shown = self._roles.name_of(feature), " and ".join(f"{v:.9g}" for v in values)
        if values[0] <= -1:
            return InputError(
                f"the categorical column {quote(name)} has the negative codes {shown}, which would be one category; "
                "number the categories from 0, write them as text, or name these codes in missing_values"
            )
        return InputError(
            f"the categorical column {quote(name)} has {shown}, but a code loses its fraction, so that categories "
            "would merge; write them as whole numbers or as text, or leave the column out of categorical_feature"
        )

    def _add(self, feature: int, tally: ValueCounts) -> None:
        tallies = self._tallies.setdefault(feature, [])
        tallies.append(tally)
        self._held_bytes += _cost(tally)
        self._unmerged[feature] = self._unmerged.get(feature, 0) + len(tally[0]) + 64
        # Merging only when the new values outnumber the old keeps the total work linear.
        if self._unmerged[feature] > max(len(tallies[0][0]), _LEAST_MERGED_VALUES):
            self.of(feature)
        if self._held_bytes > self._memory:
            self._make_room()

    def of(self, feature: int) -> ValueCounts:
        """Returns the feature's distinct values and their counts. Missing values are counted only in `nans`."""
        tallies = self._tallies[feature]
        if len(tallies) > 1 or self._unmerged[feature]:
            encoded = pa.concat_arrays([values for values, _ in tallies]).dictionary_encode()
            counts = np.zeros(len(encoded.dictionary), np.int64)
            np.add.at(counts, np.asarray(encoded.indices), np.concatenate([counts for _, counts in tallies]))
            self._held_bytes += _cost((encoded.dictionary, counts)) - sum(map(_cost, tallies))
            tallies[:], self._unmerged[feature] = [(encoded.dictionary, counts)], 0
        if len(tallies[0][0]) > MOST_DISTINCT_VALUES:
            raise InputError(self._refusal(feature, f"the limit is {MOST_DISTINCT_VALUES:,}"))
        return tallies[0]

    def _make_room(self) -> None:
        """Frees memory by merging each feature's counts. Fails if over half stays in use, as it would soon refill."""
        costs = {feature: _cost(self.of(feature)) for feature in self._tallies}
        if self._held_bytes > self._memory // 2:
            largest = max(costs, key=costs.__getitem__)
            raise TooLittleMemory(self._refusal(largest, "counting more needs a larger host_memory"))

    def to_record(self) -> list[dict[str, Any]]:
        odd = {feature: {"odd": values, "fractions": rows} for feature, (values, rows) in self._odd.items()}
        return [
            {"feature": feature, "nans": int(self.nans[feature])} | _as_arrays(self.of(feature)) | odd.get(feature, {})
            for feature in self._tallies
        ]

    def add_record(self, record: list[dict[str, Any]]) -> None:
        for entry in record:
            self._add(entry["feature"], _from_arrays(entry))
            self.nans[entry["feature"]] += entry["nans"]
            self._add_odd(entry["feature"], entry.get("odd", ()), entry.get("fractions", 0))

    def _refusal(self, feature: int, reason: str) -> str:
        name, distinct = self._roles.name_of(feature), len(self._tallies[feature][0][0])
        return (
            f"the categorical column {quote(name)} has {distinct:,} or more "
            f"distinct values, and {reason}; if it is an id or free text, name it in id_column or ignore_column"
        )


def _cost(tally: ValueCounts) -> int:
    values = tally[0]
    text_bytes = 0 if values.type == pa.int64() else values.nbytes
    return _BYTES_PER_TALLY + len(values) * _BYTES_PER_VALUE + text_bytes * _COPIES_OF_TEXT


def text_checksum(codes: np.ndarray, dictionary: pa.Array, first_row: int) -> np.uint64:
    """Returns a checksum of the texts `dictionary[codes]`, as rows from `first_row` on. Those of batches add up."""
    offsets, text = (np.array(buffer) for buffer in _text_buffers(dictionary))
    return np.uint64(_sum_hashes(codes, offsets, text, first_row))


@compiled
def _sum_hashes(codes: np.ndarray, offsets: np.ndarray, text: np.ndarray, first_row: int) -> np.uint64:
    hashes = np.zeros(len(offsets), np.uint64)  # the last is for missing values
    for entry in range(len(offsets) - 1):
        for index in range(offsets[entry], offsets[entry + 1]):
            hashes[entry] = (hashes[entry] + np.uint64(text[index] + 1)) * np.uint64(0x9E3779B97F4A7C15)
    total = np.uint64(0)
    for row in range(len(codes)):
        total += hashes[codes[row]] * np.uint64(2 * (first_row + row) + 1)
    return total


def _text_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    strings = strings.cast(pa.large_string())
    _, offsets, text = strings.buffers()
    if len(strings) == 0:
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    return np.frombuffer(offsets, np.int64)[strings.offset :][: len(strings) + 1], np.frombuffer(text or b"", np.uint8)


def _as_arrays(tally: ValueCounts) -> dict[str, np.ndarray]:
    values, counts = tally
    if values.type == pa.int64():
        return {"codes": np.asarray(values), "counts": counts}
    offsets, text = _text_buffers(values)
    return {"offsets": offsets, "text": text, "counts": counts}


def _from_arrays(entry: dict[str, Any]) -> ValueCounts:
    if "codes" in entry:
        return pa.array(entry["codes"]), entry["counts"]
    buffers = [None, pa.py_buffer(entry["offsets"]), pa.py_buffer(entry["text"])]
    return pa.Array.from_buffers(pa.large_string(), len(entry["counts"]), buffers), entry["counts"]


@dataclasses.dataclass(frozen=True)
class CategoryBins:
    """The categories of one feature that get a bin, from bin 1 on, and its statistics for the feature table."""

    values: list[str] | list[int]
    has_others: bool  # whether any row is in bin 0
    minimum: int
    maximum: int
    most_frequent_bin: int
    split_support: float
    fullest_bin: int
    density: float  # the share of the rows outside `fullest_bin`


def admit(tally: ValueCounts, rows: int, missing_rows: int, max_bin: int, params: Params) -> CategoryBins:
    """Chooses the categories that get a bin, from `tally`: the distinct values and their counts among all `rows`.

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
    stored = np.append(rows - counts[order].sum(), counts[order])
    return CategoryBins(
        admitted,
        bool(stored[0]),
        min(codes, default=0),
        max(codes, default=0),
        fullest if in_bins[fullest] / rows >= SHARE_OF_A_FREQUENT_BIN else bin_of_zero,
        # LightGBM's pre-filter never drops a feature of several categories.
        0.5 if len(admitted) > 1 else min(in_bins[0], rows - in_bins[0]) / rows,
        int(stored.argmax()),
        1 - stored.max() / rows,
    )


def admit_more(
    known: list[Any], has_others: bool, tally: ValueCounts, rows: tuple[int, int], max_bin: int, params: Params
) -> list[Any]:
    """Returns the `known` categories, followed by the values in `tally`, from appended rows, that now get a bin.

    The limits are those of `admit`, except that a value in over 1% of the new rows is admitted even beyond `max_bin`.
    `rows` is (old rows, new rows). `has_others` says whether any old row is in bin 0, the bin of all other values.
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
    """Returns the indices of up to MOST_CATEGORIES `values`, ordered by descending count and then by value."""
    least = np.partition(counts, -MOST_CATEGORIES)[-MOST_CATEGORIES] if len(counts) > MOST_CATEGORIES else 0
    candidates = np.flatnonzero(counts >= least)
    by_value = candidates[np.asarray(pc.sort_indices(values.take(candidates)))]
    return by_value[np.argsort(-counts[by_value], kind="stable")][:MOST_CATEGORIES]


class CategoryLookup:
    """Maps one feature's categories to bins: `values[i]` has bin i + 1, and every other value has bin 0."""

    def __init__(self, values: list[str] | list[int]) -> None:
        self._values = pa.array(values)
        self._table: np.ndarray | None = None
        if self._values.type == pa.int64() and (largest := pc.max(self._values).as_py()) < _MOST_CODE_IN_A_TABLE:
            # One entry more, a 0 for every larger code and for -1.
            self._table = np.zeros(largest + 2, np.uint16)
            self._table[values] = np.arange(1, len(values) + 1)

    def bins(self, column: CategoryColumn) -> np.ndarray:
        if column.dictionary is not None:
            return np.append(self._find(column.dictionary), np.uint16(0))[column.codes]
        if self._table is not None:
            return self._table[np.minimum(column.codes, len(self._table) - 1)]
        return self._find(pa.array(column.codes))

    def _find(self, values: pa.Array) -> np.ndarray:
        if len(self._values) == 0:
            return np.zeros(len(values), np.uint16)
        places = pc.index_in(values, self._values.cast(values.type)).fill_null(-1)
        return (np.asarray(places) + 1).astype(np.uint16)
