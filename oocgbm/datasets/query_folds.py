"""Deals whole queries into the folds of a cross-validation, a page of queries at a time."""

import itertools

import numpy as np

from oocgbm.datasets.dealing import OUTSIDE, deal_groups
from oocgbm.errors import ParameterError
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import KeptPages, Queries


class QueryDealer:
    """Without a `seed`, the folds of one page are those of scikit-learn's `GroupKFold`, and so LightGBM's."""

    def __init__(self, queries: Queries, rows: RowSelection, nfold: int, seed: int | None) -> None:
        self._queries, self._rows, self._nfold, self._seed = queries, rows, nfold, seed
        counts = (int(np.count_nonzero(queries.count_members(page, rows))) for page in queries.pages)
        self._queries_before = list(itertools.accumulate(counts, initial=0))
        if self._queries_before[-1] < nfold:
            raise ParameterError(f"nfold={nfold} is more than the {self._queries_before[-1]:,} queries")
        self._folds = KeptPages(self._deal)

    def folds_of(self, start: int, stop: int) -> np.ndarray:
        """The fold of each of the rows [start, stop)."""
        parts = []
        for page in self._queries.pages_of(range(start, stop)):
            bounds = self._queries.page_bounds[page]
            first, last = max(bounds.searchsorted(start, "right") - 1, 0), bounds.searchsorted(stop)
            parts.append(self._folds[page][first:last].repeat(np.diff(bounds[first : last + 1].clip(start, stop))))
        return np.where(self._rows.mask(start, stop), np.concatenate(parts), OUTSIDE)

    def _deal(self, page: int) -> np.ndarray:
        sizes = self._queries.count_members(page, self._rows)
        # Of equal queries GroupKFold deals the last first. Each page starts at the fold after the last page's.
        dealt, folds = np.flatnonzero(sizes)[::-1], np.full(len(sizes), OUTSIDE, np.int16)
        drawn = deal_groups(sizes[dealt], self._nfold, self._seed).astype(np.int64)
        folds[dealt] = (drawn + self._queries_before[page]) % self._nfold
        return folds


def count_shared_queries(queries: Queries, one: RowSelection, other: RowSelection) -> int:
    return sum(
        int(np.count_nonzero(np.minimum(queries.count_members(page, one), queries.count_members(page, other))))
        for page in queries.pages
    )
