"""The small tables that steer one scan's kernels. They lie side by side on the device, so that one copy fills them."""

import copy
import math
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.scan.order import ScanOrder
from oocgbm.trees.nodes import Found
from oocgbm_kernels import Device
from oocgbm_kernels.records import (
    BUCKET,
    NO_SPLIT,
    NODE_SEARCH,
    ROUTE,
    SPARE_CANDIDATES,
    SPLIT,
    WRONG_SUMS,
    BestSplits,
    Buffer,
    Routes,
)

_INT32, _INT64, _NO_SPLIT = np.dtype(np.int32), np.dtype(np.int64), NO_SPLIT.tobytes()


class TableSizes(NamedTuple):
    """The lengths of a scan's tables. Scans with equal sizes can use the same `ScanTables`."""

    nodes: tuple[int, int]
    """The trees, and the node numbers in each."""
    buckets: int
    counts: int
    """The entries of `bucket_rows`."""
    searches: int
    most_left: int
    """The most categories that a split can send left."""
    first_masks: tuple[int, ...] = ()
    set_words: int = 0
    """The room for `Routes.sets`, or 0 if the tables hold no routes."""

    @classmethod
    def of(cls, order: ScanOrder, most_left: int) -> "TableSizes":
        spread = 2 ** len(order.first_masks)
        buckets, searches = len(order.buckets) * spread, len(order.searches) * (2 * spread - 1)
        counts = buckets + (0 if order.sums is None else len(order.sums))
        return cls(order.node_buckets.shape, buckets, counts, searches, most_left, order.first_masks)


class TableBuffer:
    """The device memory of the tables. One scan runs at a time, so all the scanners of a run share it."""

    def __init__(self, device: Device) -> None:
        self._device, self.current = device, device.empty(0, np.uint8)

    def of(self, size: int) -> Buffer:
        if size > len(self.current):
            self.current = self._device.empty(size + size // 4, np.uint8)
        return self.current


class ScanTables:
    """Views of a `TableBuffer`, for scans of the given sizes."""

    def __init__(self, device: Device, buffer: TableBuffer, sizes: TableSizes, candidates: Buffer = None) -> None:
        """With `candidates`, it uses that scratch room of other tables, which have no fewer searches."""
        # The widest types come first, which aligns each table.
        layout = [
            ((sizes.searches + SPARE_CANDIDATES + sizes.searches % 2 if candidates is None else 0,), SPLIT),
            (sizes.nodes if sizes.set_words else (0, 0), ROUTE),
            ((sizes.searches,), NODE_SEARCH),
            ((sizes.searches,), SPLIT),
            ((sizes.counts,), _INT64),
            ((sizes.buckets,), BUCKET),
            (sizes.nodes, _INT32),
            ((sizes.set_words,), _INT32),
            ((sizes.searches, sizes.most_left), _INT32),
        ]
        starts = [0]
        for shape, dtype in layout:
            starts.append(starts[-1] + math.prod(shape) * dtype.itemsize)
        whole, self._device, self._sizes = buffer.of(starts[-1] + _INT64.itemsize), device, sizes
        scratch, routes, self.searches, splits, self.bucket_rows, self.buckets, self.node_buckets, sets, left = (
            device.view(whole[start:], *table) for start, table in zip(starts, layout, strict=False)
        )
        self.routes, self._sent = Routes(routes, sets), whole[starts[1] :]
        self.best = BestSplits(splits, scratch if candidates is None else candidates, left if sizes.most_left else None)

    def of_level(self, depth: int) -> "ScanTables":
        """Return the part of the tables that one level of an `Opening` has."""
        level, trees = copy.copy(self), self._sizes.nodes[0]
        nodes = slice((trees << depth) - trees, (trees << depth + 1) - trees)
        buckets = slice(trees << depth - 1 if depth else 0, trees << depth)
        level.searches, level.best = self.searches[nodes], self.best._replace(splits=self.best.splits[nodes])
        level.buckets, level.bucket_rows = self.buckets[buckets], self.bucket_rows[buckets]
        return level

    def send(self, order: ScanOrder, searches: np.ndarray, routes: Routes | None = None) -> None:
        """Fill the tables for a new scan. `routes` are on the host, and are given if the tables have room for them."""
        sizes = self._sizes
        tables = [
            searches.tobytes().ljust(NODE_SEARCH.itemsize * sizes.searches, b"\0"),
            _NO_SPLIT * sizes.searches,
            bytes(_INT64.itemsize * sizes.counts),
            order.buckets.tobytes().ljust(BUCKET.itemsize * sizes.buckets, b"\0"),
            order.node_buckets.tobytes(),
        ]
        joined = b"".join(tables if routes is None else [routes.table.tobytes(), *tables, routes.sets.tobytes()])
        self._device.upload(self._sent, np.frombuffer(joined, np.uint8))

    def fetch(self, searches: np.ndarray | None = None) -> Found:
        """Wait for the scan's searches, and return their best splits. Any `searches` receive their records."""
        device, sizes, categories = self._device, self._sizes, None
        if searches is not None:
            device.download(searches, self.searches)
        device.download(splits := np.empty(sizes.searches, SPLIT), self.best.splits)
        if sizes.most_left:
            device.download(categories := np.empty((sizes.searches, sizes.most_left), np.int32), self.best.categories)
        device.synchronize()
        if (kinds := splits["kind"])[worst := kinds.argmax()] == WRONG_SUMS:
            raise Mismatch("a histogram does not add up to the totals of its node", int(splits["feature"][worst]))
        return Found(splits, categories)
