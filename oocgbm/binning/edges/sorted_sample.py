"""The sample of some features, each sorted, in the form that the rules for edges read."""

from typing import NamedTuple

import numpy as np

from oocgbm.readers.sparse_rows import starts_of


class SortedSample(NamedTuple):
    """Feature i has `values[starts[i] : stops[i]]`, with NaN last, and `nans[i]` more NaNs. Its other rows are 0."""

    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    nans: np.ndarray
    rows: int


class SampleSorter:
    """Lays out a `SortedSample` to be filled and sorted. Feature i may get up to `most_values[i]` values.

    Features of about the same length lie side by side in a matrix, padded with NaN. So NumPy's vectorised sort takes
    any number of features in a few dozen calls.
    """

    def __init__(self, most_values: np.ndarray, rows: int, dtype: np.dtype) -> None:
        unit = 1 << np.maximum(np.frexp(most_values)[1] - 3, 0).astype(np.int64)
        lengths = np.minimum(-(-most_values // unit) * unit, rows)
        order = np.argsort(lengths, kind="stable")
        places, starts = starts_of(lengths[order]), np.empty(len(order), np.int64)
        starts[order] = places[:-1]
        self._lengths, firsts = np.unique(lengths[order], return_index=True)
        self._bounds = np.append(places[firsts], places[-1])
        self.sample = SortedSample(
            np.full(places[-1], np.nan, dtype), starts, starts.copy(), np.zeros_like(starts), rows
        )

    def sort(self) -> None:
        for length, start, stop in zip(self._lengths.tolist(), self._bounds[:-1], self._bounds[1:], strict=True):
            if length > 1:
                self.sample.values[start:stop].reshape(-1, length).sort(axis=1)
