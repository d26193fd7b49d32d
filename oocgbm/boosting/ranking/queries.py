"""Where the queries of a Dataset begin, in the row numbers of its store."""

from collections.abc import Callable
from functools import partial

import numpy as np
import xxhash

from oocgbm import progress
from oocgbm.dataset import Dataset
from oocgbm.datasets.subset import Subset
from oocgbm.errors import InputError
from oocgbm.selection import RowSelection

_PAGE_QUERIES = 1 << 18
_MOST_KEPT_PAGES = 8


class Queries:
    """Consecutive runs that cover a store's `rows`. A query's members are those of its rows that a run selects.

    `read_sizes(start, stop)` gives the number of rows in each of those queries, of `count`.
    """

    def __init__(self, read_sizes: Callable[[int, int], np.ndarray], count: int, rows: int) -> None:
        self._read_sizes, self.count = read_sizes, count
        # Rows are asked for in cycles, so keeping the first pages hits where keeping the latest would not.
        self._kept: dict[int, np.ndarray] = {}
        self._latest = (-1, np.empty(0, np.int64))
        digest, totals = xxhash.xxh3_64(), [0]
        for page in range(-(-count // _PAGE_QUERIES)):
            progress.beat()
            sizes = self._sizes(page)
            digest.update(np.ascontiguousarray(sizes, "<i8").data)
            totals.append(totals[-1] + int(sizes.sum()))
        if totals[-1] != rows:
            raise InputError(f"the sizes of the queries add up to {totals[-1]:,}, but the data has {rows:,} rows")
        self._page_starts, self._digest = np.array(totals), digest.hexdigest()

    @classmethod
    def of_sizes(cls, sizes: np.ndarray, rows: int) -> "Queries":
        return cls(lambda start, stop: sizes[start:stop], len(sizes), rows)

    def digest(self) -> str:
        return self._digest

    def bounds(self, rows: range) -> np.ndarray:
        """int64: the first row of each query that meets `rows`, which is not empty, and then the end of the last."""
        first, last = (np.searchsorted(self._page_starts, [rows.start, rows.stop - 1], "right") - 1).tolist()
        pages = [self._page(page) for page in range(first, last + 1)]
        bounds = pages[0] if first == last else np.concatenate([pages[0], *(page[1:] for page in pages[1:])])
        return bounds[bounds.searchsorted(rows.start, "right") - 1 : bounds.searchsorted(rows.stop) + 1]

    def _sizes(self, page: int) -> np.ndarray:
        return self._read_sizes(page * _PAGE_QUERIES, min((page + 1) * _PAGE_QUERIES, self.count))

    def _page(self, page: int) -> np.ndarray:
        latest, bounds = self._latest
        if page in self._kept or page == latest:
            return self._kept.get(page, bounds)
        bounds = np.cumsum(np.r_[self._page_starts[page], self._sizes(page)])
        if len(self._kept) < _MOST_KEPT_PAGES:
            self._kept[page] = bounds
        self._latest = page, bounds
        return bounds


def queries_of(data: Dataset) -> Queries | None:
    """None if the data has no queries."""
    if not data._has_column("query_sizes"):
        return None
    store, selection = data._constructed(), data._selection()
    if (sizes := data._overrides.get("query_sizes")) is not None:
        return Queries.of_sizes(sizes if selection is None else _with_gaps(sizes, selection, store.rows), store.rows)
    if isinstance(data, Subset):
        return queries_of(data._parent)
    return Queries(partial(store.read_column, "query_sizes"), store.queries, store.rows)


def _with_gaps(sizes: np.ndarray, selection: RowSelection, rows: int) -> np.ndarray:
    """From sizes that count selected rows to sizes that count the store's."""
    positions, starts, seen = np.cumsum(sizes[:-1]), [], 0
    for start, stop in selection.pieces():
        selected = np.flatnonzero(selection.mask(start, stop))
        low, high = positions.searchsorted([seen, seen + len(selected)])
        starts.append(start + selected[positions[low:high] - seen])
        seen += len(selected)
    return np.diff(np.concatenate(starts), prepend=0, append=rows)
