"""Deals rows into balanced folds by rule, so that a row's fold can be worked out again instead of being kept.

A row's rank within its class is sent through a seeded permutation, and each fold takes one run of the results. With
no permutation these are the folds of scikit-learn's `KFold` and `StratifiedKFold`.
"""

import itertools
from collections.abc import Callable

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.selection import RANGE_ROWS, RowSelection
from oocgbm.training_data.queries import KeptPages, Queries
from oocgbm_kernels.cpu.threads import compiled

OUTSIDE = -2
"""The fold of a row that is not selected."""

_MOST_KEPT_BYTES = 64 << 20
_MIXING_ROUNDS = 4
# On fewer numbers than this, multiplying and shifting give too few of the possible permutations.
_LEAST_PERMUTED = 1 << 10


class Dealer:
    """`classes(start, stop)` gives the class, from 0 to below `class_count`, of each of those rows of the store.

    A `seed` of None leaves the rows in order.
    """

    def __init__(
        self,
        rows: RowSelection,
        classes: Callable[[int, int], np.ndarray],
        class_count: int,
        nfold: int,
        seed: int | None,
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
        self._domains = np.array(
            [max(size - 1, _LEAST_PERMUTED - 1).bit_length() for size in self.class_sizes.tolist()]
        )
        shape = (class_count, 0 if seed is None else _MIXING_ROUNDS, 2)
        self._keys = np.random.RandomState(seed or 0).randint(0, 2**64, shape, np.uint64)
        # Rows are asked for in cycles, so keeping the first pieces hits where keeping the latest would not.
        self._kept: dict[int, np.ndarray] = {}
        self._latest = (-1, np.empty(0, self._dtype))

    def folds_of(self, start: int, stop: int) -> np.ndarray:
        """The fold of each of the rows [start, stop), which must lie within the selection's bounds."""
        start, stop = start - self._rows.start, stop - self._rows.start
        parts = [
            self._piece(piece)[max(start - piece * RANGE_ROWS, 0) : stop - piece * RANGE_ROWS]
            for piece in range(start // RANGE_ROWS, (stop - 1) // RANGE_ROWS + 1)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _piece(self, piece: int) -> np.ndarray:
        latest, folds = self._latest
        if piece in self._kept or piece == latest:
            return self._kept.get(piece, folds)
        start = self._rows.start + piece * RANGE_ROWS
        stop = min(start + RANGE_ROWS, self._rows.stop)
        folds = np.full(stop - start, OUTSIDE, self._dtype)
        mask, ranks = self._rows.mask(start, stop), self._ranks_before[piece].copy()
        if mask.any():
            _deal(mask, self._classes(start, stop), ranks, self._run_ends, self._domains, self._keys, folds)
        if (piece + 1) * RANGE_ROWS * folds.itemsize <= _MOST_KEPT_BYTES:
            self._kept[piece] = folds
        self._latest = piece, folds
        return folds


def deal_groups(sizes: np.ndarray, nfold: int, seed: int | None) -> np.ndarray:
    """The fold of each group. Large groups go first, each to the fold with the fewest rows so far."""
    priorities = sizes if seed is None else sizes * np.random.RandomState(seed).uniform(1, 2, len(sizes))
    folds = np.empty(len(sizes), np.int16)
    _fill_lightest(sizes, np.argsort(-priorities, kind="stable"), np.zeros(nfold, np.int64), folds)
    return folds


def _run_ends(sizes: np.ndarray, order: list[int], nfold: int) -> np.ndarray:
    """int64 [classes, folds]. A class's spare rows go to the folds after those that took the previous class's."""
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
