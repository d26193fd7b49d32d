"""`FeatureTable`: each feature's bins, and whether it is stored dense or sparse."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm_storage.feature_runs import expand_ranges
from oocgbm_storage.names import Names

MISSING_NONE, MISSING_ZERO, MISSING_NAN = 0, 1, 2

_BIT_WIDTHS = np.array([1, 2, 4, 8, 16])
MOST_BINS = 1 << 16
_TAKEN_FEATURES = 1 << 12

Categories = Mapping[int, list[str] | list[int]]

# The fields of a FeatureTable that hold one number for each feature, and their types.
NUMBER_FIELDS = {
    "num_bins": np.int32,
    "missing": np.uint8,
    "minimum": np.float64,
    "maximum": np.float64,
    "most_frequent_bin": np.int32,
    "split_support": np.float64,
    "omitted_bin": np.int32,
    "density": np.float32,
    "bits": np.uint8,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FeatureTable:
    """The bins of a store's F features, in the user's column order. Treat the arrays as read-only."""

    names: Names
    edges: np.ndarray  # float64, flat: inclusive upper bounds of the non-NaN bins; a feature's last is +inf
    edge_offsets: np.ndarray  # int64 [F + 1]
    categories: Categories  # by categorical feature: the values of bins 1, 2, ...; bin 0 takes all others
    segment_starts: np.ndarray  # int64 [feature segments + 1]; each append of features adds a segment
    num_bins: np.ndarray  # int32; counts the NaN bin, which is last
    missing: np.ndarray  # uint8: MISSING_NONE, MISSING_ZERO or MISSING_NAN
    minimum: np.ndarray  # float64
    maximum: np.ndarray  # float64
    most_frequent_bin: np.ndarray  # int32: the fullest bin if it holds 70% of the sample, else the bin of zero
    split_support: np.ndarray  # float64: the largest share of the sample on the smaller side of any cut
    omitted_bin: np.ndarray  # int32: the bin for which a sparse feature has no entries; -1 for a dense feature
    density: np.ndarray  # float32: the share of the sample outside the omitted bin, so 1 for a dense feature
    bits: np.ndarray  # uint8: 1, 2, 4, 8 or 16

    @classmethod
    def create(
        cls,
        names: Sequence[str],
        edges: ArrayLike,
        edge_offsets: ArrayLike,
        missing: ArrayLike,
        minimum: ArrayLike,
        maximum: ArrayLike,
        most_frequent_bin: ArrayLike,
        split_support: ArrayLike,
        *,
        categories: Categories | None = None,
    ) -> Self:
        """Build a table from each feature's bin edges and statistics, working out its bin count and width. The
        arguments become the attributes of the same names. Categorical features have `categories` and no edges."""
        if len(names) == 0:
            raise ValueError("a feature table needs at least one feature")
        given = {
            "missing": missing,
            "minimum": minimum,
            "maximum": maximum,
            "most_frequent_bin": most_frequent_bin,
            "split_support": split_support,
        }
        numbers = {name: _as_vector(name, values, NUMBER_FIELDS[name], len(names)) for name, values in given.items()}
        offsets = _as_vector("edge_offsets", edge_offsets, np.int64, len(names) + 1)
        if offsets[0] != 0:
            raise ValueError(f"edge_offsets must start at 0, not at {offsets[0]}")
        categories = dict(categories or {})
        num_bins = _count_bins(names, np.diff(offsets), numbers["missing"], categories)
        bits = _BIT_WIDTHS[np.searchsorted(1 << _BIT_WIDTHS, num_bins)].astype(np.uint8)
        numbers |= {"num_bins": num_bins, "bits": bits, **all_dense(len(names))}
        edges = _as_vector("edges", edges, np.float64, int(offsets[-1]))
        return cls(Names.of(names), edges, offsets, categories, np.array([0, len(names)], np.int64), **numbers)

    @classmethod
    def join(cls, tables: Sequence[Self]) -> Self:
        """Return one table with the features of all `tables`. Each table keeps its segments."""
        if len(tables) == 1:
            return tables[0]

        def chain(field: str) -> np.ndarray:
            return np.concatenate([getattr(table, field) for table in tables])

        def chain_offsets(field: str) -> np.ndarray:
            return np.cumsum(np.concatenate([[0], *(np.diff(getattr(table, field)) for table in tables)]))

        sizes = [len(table) for table in tables]
        first_features = itertools.accumulate(sizes[:-1], initial=0)
        numbers = {field: chain(field) for field in NUMBER_FIELDS}
        return cls(
            names=Names.join([table.names for table in tables]),
            edges=chain("edges"),
            edge_offsets=chain_offsets("edge_offsets"),
            categories={
                first + feature: values
                for first, table in zip(first_features, tables, strict=True)
                for feature, values in table.categories.items()
            },
            segment_starts=chain_offsets("segment_starts"),
            **numbers,
        )

    def segments(self) -> list[Self]:
        """Return a table for each *segment*: the features binned first, then each append's. `join` undoes this."""
        return [self._segment(start, stop) for start, stop in itertools.pairwise(self.segment_starts.tolist())]

    def _segment(self, start: int, stop: int) -> Self:
        numbers = {field: getattr(self, field)[start:stop] for field in NUMBER_FIELDS}
        offsets = self.edge_offsets[start : stop + 1]
        categories = {feature - start: values for feature, values in self.categories.items() if start <= feature < stop}
        edges, starts = self.edges[offsets[0] : offsets[-1]], np.array([0, stop - start], np.int64)
        return type(self)(self.names[start:stop], edges, offsets - offsets[0], categories, starts, **numbers)

    def take(self, features: ArrayLike) -> Self:
        """Return a table of one segment with these features, in this order."""
        chosen = np.asarray(features, np.int64)
        numbers = {field: getattr(self, field)[chosen] for field in NUMBER_FIELDS}
        starts, counts = self.edge_offsets[chosen], self.edge_offsets[chosen + 1] - self.edge_offsets[chosen]
        offsets = np.r_[0, np.cumsum(counts)]
        edges = np.empty(offsets[-1])
        for some in range(0, len(chosen), _TAKEN_FEATURES):
            stop = min(some + _TAKEN_FEATURES, len(chosen))
            edges[offsets[some] : offsets[stop]] = self.edges[expand_ranges(starts[some:stop], counts[some:stop])]
        categorical = np.flatnonzero(self.categorical[chosen]).tolist()
        categories = {position: self.categories[int(chosen[position])] for position in categorical}
        return type(self)(self.names.take(chosen), edges, offsets, categories, np.array([0, len(chosen)]), **numbers)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"FeatureTable({len(self)} features, {len(self.sparse_features)} sparse)"

    @property
    def nbytes(self) -> int:
        """The bytes of the names and arrays. The categories and the cached properties are not counted."""
        arrays = (getattr(self, field) for field in ("names", "edges", "edge_offsets", *NUMBER_FIELDS))
        return sum(array.nbytes for array in arrays)

    def edges_of(self, feature: int) -> np.ndarray:
        return self.edges[self.edge_offsets[feature] : self.edge_offsets[feature + 1]]

    @functools.cached_property
    def categorical(self) -> np.ndarray:
        """Whether each feature is categorical (bool)."""
        return np.isin(np.arange(len(self)), list(self.categories))

    @functools.cached_property
    def is_sparse(self) -> np.ndarray:
        """Whether each feature is stored as entries (bool)."""
        return self.omitted_bin >= 0

    @functools.cached_property
    def sparse_features(self) -> np.ndarray:
        """The numbers of the sparse features, ascending (int64)."""
        return np.flatnonzero(self.is_sparse)

    @functools.cached_property
    def zero_bins(self) -> np.ndarray:
        """The bin that holds the value 0, for each numerical feature (int32)."""
        negative_edges = np.zeros(len(self), np.int32)
        starts, lasts = self.edge_offsets[:-1], self.edge_offsets[1:] - 1
        step = 1 << int(self.num_bins.max()).bit_length() if len(self.edges) else 0
        while step := step // 2:
            negative_edges += step * (self.edges[np.minimum(starts + negative_edges + step - 1, lasts)] < 0)
        return negative_edges

    @functools.cached_property
    def nan_bins(self) -> np.ndarray:
        """The bin that NaN goes to in each feature (int32): 0 if categorical, else its NaN bin, else zero's bin."""
        bins = np.where(self.missing == MISSING_NAN, self.num_bins - 1, self.zero_bins)
        return np.where(self.categorical, np.int32(0), bins)

    def bounds_of_zero(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper edges of the bin that holds 0, for these numerical features."""
        zero_bins = self.zero_bins[features]
        places = self.edge_offsets[features] + zero_bins
        return np.where(zero_bins > 0, self.edges[places - 1], -np.inf), self.edges[places]

    def same_bins(self, other: "FeatureTable") -> bool:
        """Return whether both tables turn any row into the same bins. Names, statistics and layout do not count."""
        fields = ("num_bins", "missing", "edge_offsets", "edges")
        return self is other or (
            self.categories == other.categories
            and all(np.array_equal(getattr(self, field), getattr(other, field)) for field in fields)
        )


def all_dense(count: int) -> dict[str, np.ndarray]:
    """Return the fields of a `FeatureTable` that make all of its `count` features dense."""
    return {"omitted_bin": np.full(count, -1, np.int32), "density": np.ones(count, np.float32)}


def _as_vector(name: str, values: ArrayLike, dtype: Any, length: int) -> np.ndarray:
    vector = np.ascontiguousarray(values, dtype)
    if vector.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), not {vector.shape}")
    return vector


def _count_bins(
    names: Sequence[str], edge_counts: np.ndarray, missing: np.ndarray, categories: Categories
) -> np.ndarray:
    num_bins = edge_counts + (missing == MISSING_NAN)
    for feature, values in categories.items():
        num_bins[feature] = len(values) + 1
    for feature in np.flatnonzero((num_bins < 1) | (num_bins > MOST_BINS))[:1]:
        raise ValueError(f"feature {names[feature]!r} has {num_bins[feature]} bins; a store holds 1 to {MOST_BINS}")
    return num_bins.astype(np.int32)
