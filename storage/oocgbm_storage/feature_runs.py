"""Sets of features, held as runs of consecutive numbers, and the lookup of the array that holds each feature."""

import dataclasses
import json
import weakref
from collections.abc import Sequence
from typing import Self

import numpy as np
import xxhash

# Most of a store's row segments list the same features, and one copy of each list and lookup is enough.
_sets: "weakref.WeakValueDictionary[bytes, FeatureRuns]" = weakref.WeakValueDictionary()
_lookups: "weakref.WeakValueDictionary[tuple[tuple[FeatureRuns, int], ...], Holders]" = weakref.WeakValueDictionary()


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the `lengths[i]` numbers from each `starts[i]` on, one range after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def run_heads(values: np.ndarray) -> np.ndarray:
    """Return the index at which each run of equal values starts."""
    is_head = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_head[1:])
    return np.flatnonzero(is_head)


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureRuns:
    """A set of features. A feature's *position* is the number of smaller features in the set."""

    starts: np.ndarray  # the first feature of each run
    positions: np.ndarray  # [runs + 1]: the position of that feature, and then the size of the set

    @staticmethod
    def encode(features: np.ndarray) -> list[int]:
        """Return ascending `features` as the lengths of runs that are in turn outside and inside the set."""
        heads = run_heads(features - np.arange(len(features)))
        starts = features[heads]
        bounds = np.column_stack([starts, starts + np.diff(heads, append=len(features))])
        return np.diff(bounds.reshape(-1), prepend=0).tolist()

    @classmethod
    def parse(cls, text: bytes) -> "FeatureRuns":
        """Return the set for the JSON `text` of a list from `encode`."""
        key = xxhash.xxh3_128_digest(text)
        return _sets.get(key) or _sets.setdefault(key, cls.decode(json.loads(text)))

    @classmethod
    def decode(cls, lengths: Sequence[int]) -> "FeatureRuns":
        pairs = np.array(lengths, np.int64).reshape(-1, 2)
        if len(pairs) == 0 or pairs[:, 0].min() < 0 or pairs[:, 1].min() < 1:
            raise ValueError("its features are not a list of runs")
        starts = np.cumsum(pairs)[::2].copy()
        return _sets.setdefault(pairs.tobytes(), cls(starts, np.r_[0, np.cumsum(pairs[:, 1])]))

    def __len__(self) -> int:
        return int(self.positions[-1])

    @property
    def stops(self) -> np.ndarray:
        return self.starts + np.diff(self.positions)

    def at(self, positions: np.ndarray) -> np.ndarray:
        runs = self.positions.searchsorted(positions, "right") - 1
        return self.starts[runs] + positions - self.positions[runs]

    def count_below(self, features: np.ndarray) -> np.ndarray:
        runs = np.maximum(self.starts.searchsorted(features, "right") - 1, 0)
        return np.minimum(self.positions[runs] + np.maximum(features - self.starts[runs], 0), self.positions[runs + 1])


@dataclasses.dataclass(frozen=True, eq=False)
class Holders:
    """For each feature, the last of several arrays that lists it, and the feature's position in that array."""

    bounds: np.ndarray  # [runs + 1]: the features of a run are neighbours in one array
    arrays: np.ndarray  # [runs]; -1 where no array lists the features
    shifts: np.ndarray  # [runs]: a feature's number, less its position

    @classmethod
    def of(cls, listed: Sequence[tuple[FeatureRuns, int]]) -> "Holders":
        """Return the lookup for arrays that are each given as their features, and a number to add to those."""
        key = tuple(listed)
        return _lookups.get(key) or _lookups.setdefault(key, cls._overlay(listed))

    @classmethod
    def _overlay(cls, listed: Sequence[tuple[FeatureRuns, int]]) -> Self:
        ends = [(runs.starts + offset, runs.stops + offset) for runs, offset in listed]
        bounds = np.sort(np.concatenate([[0], *(end for pair in ends for end in pair)]))
        bounds = bounds[run_heads(bounds)]
        arrays, shifts = np.full(len(bounds) - 1, -1, np.int32), np.zeros(len(bounds) - 1, np.int64)
        for index, ((runs, _), (starts, stops)) in enumerate(zip(listed, ends, strict=True)):
            first = bounds.searchsorted(starts)
            counts = bounds.searchsorted(stops) - first
            covered = expand_ranges(first, counts)
            arrays[covered], shifts[covered] = index, np.repeat(starts - runs.positions[:-1], counts)
        return cls(bounds, arrays, shifts)

    def find(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the array that holds each of `features`, and its position there."""
        runs = self.bounds.searchsorted(features, "right") - 1
        return self.arrays[runs], features - self.shifts[runs]
