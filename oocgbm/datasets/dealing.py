"""Assigns rows, or whole queries or `groups`, to balanced `cv` folds. A row's fold is computed on demand."""

import itertools

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.selection import RANGE_ROWS, RowSelection
from oocgbm.training_data.queries import KeptPages, Queries
from oocgbm.training_data.targets import ColumnReader
from oocgbm_kernels.cpu.threads import compiled

OUTSIDE = -2
"""The fold number that marks a row which is not selected."""

_MOST_KEPT_BYTES = 64 << 20
_MIXING_ROUNDS = 4
# On fewer numbers than this, multiplying and shifting give too few of the possible permutations.
_LEAST_PERMUTED = 1 << 10


class Dealer:
    """Assigns rows to folds, with each class spread evenly. `classes` reads each row's class, below `class_count`.

    A row's rank within its class is shuffled by a permutation drawn from `seed`, and each fold takes one range of the
    ranks. With a `seed` of None the rows stay in order, as in scikit-learn's `KFold` and `StratifiedKFold`.
    """

    def __init__(
        self, rows: RowSelection, classes: ColumnReader, class_count: int, nfold: int, seed: int | None
    ) -> None:
        self._rows, self._classes = rows, classes
        self._dtype = np.dtype(np.int8 if nfold <= 127 else np.int16)
        counts = [np.zeros(class_count, np.int64)]
        appearance: dict[int, None] = {}
        for start, stop in rows.row_ranges():
            selected = classes(start, stop)[rows.mask(start, stop)]
            counts.append(np.bincount(selected, minlength=class_count))
            if np.count_nonzero(np.delete(counts[-1], list(appearance))):
                appearance |= dict.fromkeys(selected[np.sort(np.unique(selected, return_index=True)[1])].tolist())
        self._ranks_before = np.cumsum(counts, axis=0)
        self.class_sizes: np.ndarray = self._ranks_before[-1]
        self._run_ends = _run_ends(self.class_sizes, list(appearance), nfold)
        self._domains = np.array([(max(size, _LEAST_PERMUTED) - 1).bit_length() for size in self.class_sizes.tolist()])
        shape = (class_count, 0 if seed is None else _MIXING_ROUNDS, 2)
        self._keys = np.random.RandomState(seed or 0).randint(0, 2**64, shape, np.uint64)
        self._folds = KeptPages(self._deal_range, _MOST_KEPT_BYTES // (RANGE_ROWS * self._dtype.itemsize))

    def folds_of(self, start: int, stop: int) -> np.ndarray:
        """Return the fold of each row of [start, stop), or `OUTSIDE`. The range must be within the bounds of `rows`."""
        start, stop = start - self._rows.start, stop - self._rows.start
        parts = [
            self._folds[index][max(start - index * RANGE_ROWS, 0) : stop - index * RANGE_ROWS]
            for index in range(start // RANGE_ROWS, (stop - 1) // RANGE_ROWS + 1)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _deal_range(self, index: int) -> np.ndarray:
        start = self._rows.start + index * RANGE_ROWS
        stop = min(start + RANGE_ROWS, self._rows.stop)
        folds = np.full(stop - start, OUTSIDE, self._dtype)
        mask, ranks = self._rows.mask(start, stop), self._ranks_before[index].copy()
        if mask.any():
            _deal(mask, self._classes(start, stop), ranks, self._run_ends, self._domains, self._keys, folds)
        return folds


def deal_groups(sizes: np.ndarray, nfold: int, seed: int | None) -> np.ndarray:
    """Return a fold for each set of rows, given their `sizes`. Larger sets go first, each to the emptiest fold.

    A `seed` varies that order at random.
    """
    priorities = sizes if seed is None else sizes * np.random.RandomState(seed).uniform(1, 2, len(sizes))
    folds = np.empty(len(sizes), np.int16)
    _fill_lightest(sizes, np.argsort(-priorities, kind="stable"), np.zeros(nfold, np.int64), folds)
    return folds


class QueryDealer:
    """Assigns whole queries to folds, and balances each list of consecutive queries in `Queries.pages` separately.

    Without a `seed`, one such list is divided as by scikit-learn's `GroupKFold`, which LightGBM uses.
    """

    def __init__(self, queries: Queries, rows: RowSelection, nfold: int, seed: int | None) -> None:
        self._queries, self._rows, self._nfold, self._seed = queries, rows, nfold, seed
        counts = (int(np.count_nonzero(queries.count_members(page, rows))) for page in queries.pages)
        self._queries_before = list(itertools.accumulate(counts, initial=0))
        if self._queries_before[-1] < nfold:
            raise ParameterError(f"nfold={nfold} is more than the {self._queries_before[-1]:,} queries")
        self._folds = KeptPages(self._deal)

    def folds_of(self, start: int, stop: int) -> np.ndarray:
        """Return the fold of each of the rows [start, stop), or `OUTSIDE` for a row that is not selected."""
        parts = []
        for page in self._queries.pages_of(range(start, stop)):
            bounds = self._queries.page_bounds[page]
            first, last = max(bounds.searchsorted(start, "right") - 1, 0), bounds.searchsorted(stop)
            parts.append(self._folds[page][first:last].repeat(np.diff(bounds[first : last + 1].clip(start, stop))))
        return np.where(self._rows.mask(start, stop), np.concatenate(parts), OUTSIDE)

    def _deal(self, page: int) -> np.ndarray:
        sizes = self._queries.count_members(page, self._rows)
        # GroupKFold takes queries of equal size in reverse. Folds are rotated by the queries of earlier pages.
        dealt, folds = np.flatnonzero(sizes)[::-1], np.full(len(sizes), OUTSIDE, np.int16)
        drawn = deal_groups(sizes[dealt], self._nfold, self._seed).astype(np.int64)
        folds[dealt] = (drawn + self._queries_before[page]) % self._nfold
        return folds


def count_shared_queries(queries: Queries, one: RowSelection, other: RowSelection) -> int:
    """Return how many queries have rows in both selections."""
    return sum(
        int(np.count_nonzero(np.minimum(queries.count_members(page, one), queries.count_members(page, other))))
        for page in queries.pages
    )


def _run_ends(sizes: np.ndarray, order: list[int], nfold: int) -> np.ndarray:
    """Divide classes with `sizes` rows among the folds. Entry [c, k] of the result counts class c in folds 0 to k.

    The rows left over from an even division go round the folds in turn, with the classes taken in `order`.
    """
    first = np.zeros_like(sizes)
    first[order] = np.cumsum(sizes[order]) - sizes[order]
    has_spare = (np.arange(nfold) - first[:, None]) % nfold < (sizes % nfold)[:, None]
    return np.cumsum((sizes // nfold)[:, None] + has_spare, axis=1)


@compiled
def _deal(
    mask: np.ndarray,
    classes: np.ndarray,
    ranks: np.ndarray,
    run_ends: np.ndarray,
    domain_bits: np.ndarray,
    keys: np.ndarray,
    folds: np.ndarray,
) -> None:
    one, last_fold = np.uint64(1), run_ends.shape[1] - 1
    for row in range(len(mask)):
        if not mask[row]:
            continue
        kind = classes[row]
        place, size = np.uint64(ranks[kind]), np.uint64(run_ends[kind, last_fold])
        ranks[kind] += 1
        low_bits, shift = (one << np.uint64(domain_bits[kind])) - one, np.uint64(domain_bits[kind] // 2)
        # Each step permutes the numbers below a power of two. Repeating until one is below `size` permutes those.
        while True:
            for step in range(keys.shape[1]):
                place = (place * (keys[kind, step, 0] | one) + keys[kind, step, 1]) & low_bits
                place ^= place >> shift
            if place < size:
                break
        fold = 0
        for earlier in range(last_fold):
            fold += np.int64(place) >= run_ends[kind, earlier]
        folds[row] = fold


@compiled
def _fill_lightest(sizes: np.ndarray, order: np.ndarray, loads: np.ndarray, folds: np.ndarray) -> None:
    for group in order:
        lightest = 0
        for fold in range(len(loads)):
            if loads[fold] < loads[lightest]:
                lightest = fold
        folds[group] = lightest
        loads[lightest] += sizes[group]
