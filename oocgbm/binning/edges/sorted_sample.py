"""The sample of some features, each sorted, in the form that the rules for edges read."""

from typing import NamedTuple

import numpy as np

from oocgbm.readers.sparse_rows import starts_of
from oocgbm_kernels.cpu.threads import inlined


class SortedSample(NamedTuple):
    """Feature i has `values[starts[i] : stops[i]]`, with NaN last, and `nans[i]` more NaNs. Its other rows are 0."""

    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    nans: np.ndarray
    rows: int
    repeats: np.ndarray  # int32: how many rows each of `values` stands for; empty if each stands for one


@inlined
def rows_of_value(sample: SortedSample, place: int) -> int:
    return sample.repeats[place] if len(sample.repeats) else 1


@inlined
def unlisted_zeros(sample: SortedSample, feature: int) -> int:
    start, stop = sample.starts[feature], sample.stops[feature]
    listed = sample.repeats[start:stop].sum() if len(sample.repeats) else stop - start
    return sample.rows - listed - sample.nans[feature]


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
        values = np.full(places[-1], np.nan, dtype)
        self.sample = SortedSample(values, starts, starts.copy(), np.zeros_like(starts), rows, np.empty(0, np.int32))

    def sort(self) -> None:
        for length, start, stop in zip(self._lengths.tolist(), self._bounds[:-1], self._bounds[1:], strict=True):
            if length > 1:
                self.sample.values[start:stop].reshape(-1, length).sort(axis=1)
