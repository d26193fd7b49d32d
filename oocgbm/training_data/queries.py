"""Where a set's ranking queries begin, in the row numbers of its store."""

from collections.abc import Callable

import numpy as np
import xxhash

from oocgbm.errors import InputError
from oocgbm.runtime import progress
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import cut_rows

_PAGE_QUERIES = 1 << 18
_MOST_KEPT_PAGES = 8


class KeptPages:
    """Caches `compute(number)`. As numbers recur in cycles, it keeps only the first `most` results, and the latest."""

    def __init__(self, compute: Callable[[int], np.ndarray], most: int = _MOST_KEPT_PAGES) -> None:
        self._compute, self._most = compute, most
        self._kept: dict[int, np.ndarray] = {}
        self._latest = (-1, np.empty(0))

    def __getitem__(self, page: int) -> np.ndarray:
        latest, values = self._latest
        if page in self._kept or page == latest:
            return self._kept.get(page, values)
        values = self._compute(page)
        if len(self._kept) < self._most:
            self._kept[page] = values
        self._latest = page, values
        return values


class Queries:
    """The boundaries of a store's `count` ranking queries, which are runs of consecutive rows that cover all `rows`.

    `read_sizes(start, stop)` gives the row counts of queries `start` to `stop`, read a *page* of 2**18 at a time.
    """

    def __init__(self, read_sizes: Callable[[int, int], np.ndarray], count: int, rows: int) -> None:
        self._read_sizes, self._count = read_sizes, count
        self.pages = range(-(-count // _PAGE_QUERIES))
        self.page_bounds = KeptPages(lambda page: np.cumsum(np.r_[self._page_starts[page], self._sizes(page)]))
        """`page_bounds[n]` has the first row of each query in the nth run of 2**18 queries, and then the run's end."""
        digest, totals = xxhash.xxh3_64(), [0]
        for page in self.pages:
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
        """Return the first row of each query that overlaps the non-empty range `rows`, and then the last one's end."""
        first, *others = (self.page_bounds[page] for page in self.pages_of(rows))
        bounds = np.concatenate([first, *(page[1:] for page in others)]) if others else first
        return bounds[bounds.searchsorted(rows.start, "right") - 1 : bounds.searchsorted(rows.stop) + 1]

    def numbers_of(self, first_rows: np.ndarray) -> np.ndarray:
        """Return the numbers of the queries that begin at the ascending `first_rows`."""
        rows = range(first_rows[0], first_rows[-1] + 1)
        page = self.pages_of(rows).start
        first = page * _PAGE_QUERIES + self.page_bounds[page].searchsorted(rows.start)
        return first + self.bounds(rows).searchsorted(first_rows)

    def pages_of(self, rows: range) -> range:
        first, last = np.searchsorted(self._page_starts, [rows.start, rows.stop - 1], "right") - 1
        return range(first, last + 1)

    def count_members(self, page: int, selection: RowSelection) -> np.ndarray:
        """Return how many rows of `selection` each query has, in run number `page` of `_PAGE_QUERIES` queries."""
        bounds = self.page_bounds[page]
        counts = np.zeros(len(bounds) - 1, np.int64)
        for rows in cut_rows(range(max(bounds[0], selection.start), min(bounds[-1], selection.stop))):
            first, stop = bounds.searchsorted(rows.start, "right") - 1, bounds.searchsorted(rows.stop)
            selected = rows.start + np.flatnonzero(selection.mask(rows.start, rows.stop))
            counts[first:stop] += np.diff(selected.searchsorted(bounds[first : stop + 1]))
        return counts

    def _sizes(self, page: int) -> np.ndarray:
        return self._read_sizes(page * _PAGE_QUERIES, min((page + 1) * _PAGE_QUERIES, self._count))
