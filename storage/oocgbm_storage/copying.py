"""Copies bins from a store to a writer, a few features of one block at a time. Sparse features stay lists of entries.

Rewrites, saved Datasets, appended columns and renumbered bins all go through `copy_bins`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from oocgbm_storage.features import FeatureTable
from oocgbm_storage.sparse_layout import ENTRY_BYTES
from oocgbm_storage.store import Store

# The memory that one bin of a column, one entry and one feature take while they are read, converted and written.
_BYTES_PER_CELL, _BYTES_PER_ENTRY, _BYTES_PER_FEATURE = 10, 80, 100
# Larger batches are no faster, since they leave the processor's caches.
_MOST_BATCH_BYTES = 96 << 20
_LEAST_THREADED_BATCH_BYTES = 16 << 20
_MOST_THREADS = 8


class Effort(NamedTuple):
    """The bytes of memory and the threads that a copy may use, and a function that is told of its progress in rows."""

    memory: int = 256 << 20
    threads: int = 4
    on_rows: Callable[[int], object] = int

    @property
    def for_writer(self) -> dict[str, Any]:
        """The keyword arguments that give a writer its share: half of the memory. Reading takes the other half."""
        return {"memory": self.memory // 2, "threads": self.threads}

    @property
    def unreported(self) -> "Effort":
        """The same effort for a side job, which shows that it is alive but adds nothing to the progress."""
        return self._replace(on_rows=lambda rows: self.on_rows(0))


class BinSink(Protocol):
    """What takes copied bins: a `StoreWriter` or a `SegmentWriter`."""

    def write_bins(self, first_row: int, features: np.ndarray, bins: np.ndarray) -> None: ...

    def write_entries(
        self,
        rows: range,
        entry_features: np.ndarray,
        entry_rows: np.ndarray,
        entry_bins: np.ndarray,
        *,
        features: np.ndarray,
    ) -> None: ...


class DenseBatch(NamedTuple):
    """Every bin of some `features` in some `rows`, which both have their numbers in the copy."""

    rows: range
    features: np.ndarray
    bins: np.ndarray  # [features, rows]

    def count_in(self, bins: np.ndarray) -> np.ndarray:
        """Return how many rows of each feature are in its item of `bins`."""
        return np.count_nonzero(self.bins == bins.astype(self.bins.dtype)[:, None], axis=1)

    def split(self, sizes: list[int]) -> Iterator["Batch"]:
        """Yield a batch for each run of `sizes` consecutive rows."""
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            yield self._replace(rows=self.rows[start:stop], bins=self.bins[:, start:stop])

    def write_to(self, sink: BinSink, first_row: int = 0) -> None:
        """Give the bins to `sink`, whose own rows start at the copy's `first_row`."""
        sink.write_bins(self.rows.start - first_row, self.features, self.bins)


class SparseBatch(NamedTuple):
    """The entries of some sparse `features` in some `rows`, which both have their numbers in the copy."""

    rows: range
    features: np.ndarray
    owners: np.ndarray  # each entry's position in `features`
    places: np.ndarray  # each entry's position in `rows`
    bins: np.ndarray

    def split(self, sizes: list[int]) -> Iterator["Batch"]:
        """Yield a batch for each run of `sizes` consecutive rows."""
        if len(sizes) == 1:
            yield self
            return
        order, starts = np.argsort(self.places, kind="stable"), [0, *itertools.accumulate(sizes)]
        groups = np.split(order, self.places[order].searchsorted(starts[1:-1]))
        for (start, stop), some in zip(itertools.pairwise(starts), groups, strict=True):
            rows, places = self.rows[start:stop], self.places[some] - start
            yield self._replace(rows=rows, owners=self.owners[some], places=places, bins=self.bins[some])

    def write_to(self, sink: BinSink, first_row: int = 0) -> None:
        """Give the entries to `sink`, whose own rows start at the copy's `first_row`."""
        rows = range(self.rows.start - first_row, self.rows.stop - first_row)
        sink.write_entries(rows, self.features[self.owners], self.places, self.bins, features=self.features)


Batch = DenseBatch | SparseBatch


@dataclasses.dataclass(frozen=True, eq=False)
class BinSource:
    """Some features of some rows of a store. In a copy, those rows are numbered from 0."""

    store: Store
    features: np.ndarray  # ascending
    targets: np.ndarray  # the number of each of `features` in the copy, ascending
    rows: range
    mask_of: Callable[[int, int], np.ndarray] | None = None  # flags the wanted `rows` from a start to a stop; None: all

    @property
    def omitted_bins(self) -> np.ndarray:
        return self.store.features.omitted_bin[self.features]

    def batches(self, as_entries: np.ndarray, effort: Effort, is_wanted: np.ndarray | None = None) -> Iterator[Batch]:
        """Yield the bins in order of blocks, while threads read ahead. Blocks without a wanted row are not read.

        Both masks have an item for each of `features`. Those in `as_entries`, which must be sparse, come as
        `SparseBatch`es. The caller may clear items of `is_wanted` as it goes, to leave features out of later blocks.
        """
        threads = max(1, min(effort.threads, _MOST_THREADS, effort.memory // 2 // _LEAST_THREADED_BATCH_BYTES - 2))
        batch_bytes = min(effort.memory // 2 // (threads + 2), _MOST_BATCH_BYTES)
        waiting: collections.deque[tuple[Future[Batch], int]] = collections.deque()

        def take() -> Batch:
            future, progress = waiting.popleft()
            effort.on_rows(progress)
            return future.result()

        with ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-copy") as pool:
            for block, chosen, rows in self._blocks():
                places = np.arange(len(self.features)) if is_wanted is None else np.flatnonzero(is_wanted)
                dense, sparse = places[~as_entries[places]], places[as_entries[places]]
                reads = [
                    *((self._read_dense, some) for some in self._cut_dense(block, dense, batch_bytes)),
                    *((self._read_sparse, some) for some in self._cut_sparse(block, sparse, batch_bytes)),
                ]
                if not reads:
                    effort.on_rows(len(rows))
                for index, (read, some) in enumerate(reads):
                    progress = len(rows) * (index + 1) // len(reads) - len(rows) * index // len(reads)
                    waiting.append((pool.submit(read, block, chosen, rows, some), progress))
                    if len(waiting) > threads:
                        yield take()
            while waiting:
                yield take()

    def _blocks(self) -> Iterator[tuple[int, np.ndarray, range]]:
        """Yield each block that has wanted rows, a mask of those among its rows, and their numbers in the copy."""
        starts, copied = self.store.block_starts, 0
        for block in range(int(starts.searchsorted(self.rows.start, "right")) - 1, starts.searchsorted(self.rows.stop)):
            start, stop = int(starts[block]), int(starts[block + 1])
            low, high = max(start, self.rows.start), min(stop, self.rows.stop)
            chosen = np.zeros(stop - start, bool)
            chosen[low - start : high - start] = True if self.mask_of is None else self.mask_of(low, high)
            if count := int(np.count_nonzero(chosen)):
                yield block, chosen, range(copied, copied + count)
                copied += count

    def _cut_dense(self, block: int, places: np.ndarray, batch_bytes: int) -> list[np.ndarray]:
        rows = int(self.store.block_starts[block + 1] - self.store.block_starts[block])
        step = max(1, batch_bytes // (rows * _BYTES_PER_CELL + _BYTES_PER_FEATURE))
        return [places[start : start + step] for start in range(0, len(places), step)]

    def _cut_sparse(self, block: int, places: np.ndarray, batch_bytes: int) -> Iterator[np.ndarray]:
        """Cut the `places` of sparse features into runs whose chunks in `block` fit `batch_bytes` once decoded."""
        step = max(1, batch_bytes // _BYTES_PER_FEATURE)
        for some in (places[start : start + step] for start in range(0, len(places), step)):
            chunks = self.store.find_chunks(block, self.features[some]).chunks
            sizes = np.where(np.diff(chunks, prepend=-1) != 0, self.store.chunk_sizes(block)[chunks], 0)
            batch_numbers = np.cumsum(sizes // ENTRY_BYTES * _BYTES_PER_ENTRY) // batch_bytes
            yield from np.split(some, np.flatnonzero(np.diff(batch_numbers)) + 1)

    def _read_dense(self, block: int, chosen: np.ndarray, rows: range, places: np.ndarray) -> Batch:
        bins = self.store.read_feature_bins(block, self.features[places])
        return DenseBatch(rows, self.targets[places], bins if len(rows) == len(chosen) else bins.compress(chosen, 1))

    def _read_sparse(self, block: int, chosen: np.ndarray, rows: range, places: np.ndarray) -> Batch:
        offsets, entry_rows, bins = self.store.read_entries(block, self.features[places])
        owners = np.repeat(np.arange(len(places), dtype=np.int32), np.diff(offsets))
        if len(rows) < len(chosen):
            stays = chosen[entry_rows]
            owners, entry_rows, bins = owners[stays], (np.cumsum(chosen) - 1)[entry_rows[stays]], bins[stays]
        return SparseBatch(rows, self.targets[places], owners, entry_rows.astype(np.int32), bins)


def batches_for(source: BinSource, table: FeatureTable, effort: Effort) -> Iterator[Batch]:
    """Yield the bins of `source` for a copy with the feature `table`: as entries, where both omit the same bin."""
    omitted = source.omitted_bins
    return source.batches((omitted >= 0) & (omitted == table.omitted_bin[source.targets]), effort)


def copy_bins(source: BinSource, table: FeatureTable, sink: BinSink, effort: Effort) -> None:
    """Write the bins of `source` to `sink`, a writer with the feature `table`."""
    for batch in batches_for(source, table, effort):
        batch.write_to(sink)
