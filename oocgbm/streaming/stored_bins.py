"""Serves "these features of these rows" from a store: it finds their chunks, fetches them and packs them."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oocgbm.runtime import progress
from oocgbm.selection import runs_of_true
from oocgbm.streaming.bins import NO_GROUPS, BinPage, Entries, PackTarget, PageRequest, Pages
from oocgbm.streaming.chunks import Chunks, Located, cut_by_size, distinct_chunks, runs_of_kind
from oocgbm.streaming.loads import Arrival, Load
from oocgbm.streaming.pager import Pager
from oocgbm.streaming.places import GROUP_BITS, WORD_BYTES, PageContents, Places
from oocgbm.streaming.plan import REMEMBERED_BYTES
from oocgbm.streaming.repacking import PackBuffer, Repacked
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels.records import COLUMN, ENTRY_BYTES, SPARSE_CHUNK

# A scan asks for the same few pages of one span after another.
_RECENT_LOOKUPS = 32
# A remembered load takes this much RAM besides its chunks. A table on a GPU takes this much, and more for each group.
_LOAD_BYTES, _TABLE_BYTES, _GROUP_TABLE_BYTES = 4096, 1024, 36
# A resident store with chunks lists where each feature lies in each block, if that takes at most this much.
_MOST_DIRECTORY_BYTES = 16 << 20


class _PackStep(NamedTuple):
    """One launch of the packing kernel."""

    target: PackTarget
    source: Load | np.ndarray
    """A load whose table is the COLUMN records, or just those records if their features are on the device."""


@dataclass
class _Steps:
    """What it takes to serve one request."""

    packed_groups: np.ndarray
    packs: list[_PackStep]
    entry_loads: list[Load]
    resident_entries: list[Entries]
    page: BinPage | None = None
    """The page of `packed_groups` in the pack buffer, once it has been served."""

    def loads(self) -> list[Load]:
        return [step.source for step in self.packs if isinstance(step.source, Load)] + self.entry_loads


class StoredBins:
    """The `Bins` of a store. Any of its features can be asked for, but only those in `places` may be cached."""

    def __init__(self, cache: TileCache, pager: Pager, buffer: PackBuffer) -> None:
        self._cache, self._pager, self._buffer = cache, pager, buffer
        self._store, self._plan, self._device = cache.store, cache.plan, cache.device
        self.places, self.page_groups = cache.plan.shape.places, cache.plan.page_groups
        self._is_all_packed = bool(cache.plan.has_pages.all())
        self._most_rows = max(cache.plan.span_rows)
        self._locate = functools.lru_cache(_RECENT_LOOKUPS)(functools.partial(_locate, cache))
        # Listing the entries of millions of features anew for each scan would take longer than adding them up.
        self._bundles: weakref.WeakKeyDictionary[Places, dict[tuple[range, int], tuple[np.ndarray, np.ndarray]]]
        self._resident_entries: weakref.WeakKeyDictionary[Places, dict[tuple[range, int], Entries]]
        self._bundles, self._resident_entries = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
        directory_bytes = COLUMN.itemsize * len(self._store.features) * int(cache.plan.shape.live_blocks.sum())
        shape, self._has_pages = cache.plan.shape, bool(cache.plan.has_pages.any())
        worthwhile = shape.entry_bytes // 4 + (0 if self._has_pages else shape.dense_bytes // 64)
        is_small = directory_bytes <= min(_MOST_DIRECTORY_BYTES, worthwhile)
        self._has_directory = is_small and (self._is_all_packed or not self._has_pages) and cache.plan.is_resident
        self._remembered: dict[tuple[int, bytes, range], _Steps] = {}
        self._sparse_cell_bytes = cache.plan.shape.entry_bytes / cache.plan.shape.rows / len(self._store.features)
        self._directories: dict[int, np.ndarray] = {}

    def narrowed(self, features: np.ndarray) -> Pages:
        if self._is_all_packed and (self.places.first_bits_of(features) >= 0).all():
            return self
        # Narrow groups let a small buffer take many rows, and a kernel that wants one feature reads little else.
        return self.repacked(Places.in_groups(self._store.features, features, WORD_BYTES))

    def resident_page(self, request: PageRequest) -> BinPage | None:
        span, groups, rows = *request[:2], self._plan.span_rows[request.span]
        if not (self._is_all_packed and self._plan.is_resident):
            return None
        if not request.sparse:
            return BinPage(self._device, self._cache.pages.starts[span, groups], groups, rows)
        loads, entries = self._entry_steps(span, self.places, request.sparse)
        return None if loads else BinPage(self._device, np.empty(0, np.int64), groups, rows, entries)

    def repacked(self, places: Places) -> Repacked:
        return Repacked(self, places, self._buffer.page_groups(self._most_rows, places))

    @contextlib.contextmanager
    def pages(self, requests: Sequence[PageRequest]) -> Iterator[Iterator[BinPage]]:
        planned, ahead = itertools.tee(map(self._steps, requests))
        sizes = list(map(self._size_of, requests))

        def serve(arrivals: Iterator[Arrival]) -> Iterator[BinPage]:
            for request, steps, size in zip(requests, planned, sizes, strict=True):
                yield self._page(request, steps, arrivals)
                bar.advance(size)

        def serve_in_place() -> Iterator[BinPage]:
            for (span, groups, *_), size in zip(requests, sizes, strict=True):
                yield BinPage(self._device, self._cache.pages.starts[span, groups], groups, self._plan.span_rows[span])
                bar.advance(size)

        with progress.task("Scanning", sum(sizes), "bytes") as bar:
            # The GPU idles while this runs, so the commonest case does as little as it can.
            if self._is_all_packed and all(map(self._is_plain, requests)):
                yield serve_in_place()
            else:
                with self._pager.fetching(load for steps in ahead for load in steps.loads()) as arrivals:
                    yield serve(arrivals)

    def _places_of(self, request: PageRequest) -> Places:
        return self.places if request.places is None else request.places

    def _is_plain(self, request: PageRequest) -> bool:
        return self._places_of(request) is self.places and not (request.sparse or request.into)

    def _size_of(self, request: PageRequest) -> int:
        """Returns the bytes of a page, roughly, for the progress bar."""
        span, groups, _, sparse, *_ = request
        widths = len(groups) and len(groups) * int(self._places_of(request).group_widths[groups[0]])
        return int(self._plan.span_rows[span] * (widths + len(sparse) * self._sparse_cell_bytes))

    def _page(self, request: PageRequest, steps: _Steps, arrivals: Iterator[Arrival]) -> BinPage:
        span, groups, places, rows = *request[:2], self._places_of(request), self._plan.span_rows[request.span]
        if request.sparse:
            fetched = (Entries(*next(arrivals)[2:]) for _ in steps.entry_loads)
            entries = itertools.chain(steps.resident_entries, fetched)
            return BinPage(self._device, np.empty(0, np.int64), groups, rows, entries)
        if not steps.packs:
            return BinPage(self._device, self._cache.pages.starts[span, groups], groups, rows)
        page = steps.page = (
            request.into() if request.into else steps.page or self._buffer.page(rows, places, steps.packed_groups)
        )
        for target, source in steps.packs:
            columns = next(arrivals).on_device if isinstance(source, Load) else self._device.put(source)
            page.pack_columns(target, columns)
        if len(steps.packed_groups) == len(groups):
            return page
        locations = self._cache.pages.starts[span, groups]
        locations[locations < 0] = page.locations
        return BinPage(self._device, locations, groups, rows)

    def _steps(self, request: PageRequest) -> _Steps:
        span, groups, places = request.span, request.groups, self._places_of(request)
        is_plain, key = places is self.places and not request.into, (span, groups.tobytes(), request.sparse)
        is_repeated = is_plain and request.blocks is None
        if is_repeated and key in self._remembered:
            return self._remembered[key]
        if request.sparse:
            steps = _Steps(groups, [], *self._entry_steps(span, places, request.sparse, request.blocks))
        else:
            groups = groups[self._cache.pages.starts[span, groups] < 0] if is_plain else groups
            packs = self._pack_steps(span, places.contents(groups), request.blocks) if len(groups) else ()
            steps = _Steps(groups, list(packs), [], [])
        if is_repeated and (loads := steps.loads()):
            host_bytes = sum(_LOAD_BYTES + REMEMBERED_BYTES * load.table.size for load in loads)
            if self._pager.may_remember(
                host_bytes, (len(steps.packs) + 1) * (_TABLE_BYTES + _GROUP_TABLE_BYTES * len(groups))
            ):
                self._remembered[key] = steps
        return steps

    def _pack_steps(self, span: int, contents: PageContents, wanted: np.ndarray | None) -> Iterator[_PackStep]:
        """Yields the steps that write `contents`: from pages on the device, from dense chunks, and from sparse ones."""
        # While the cache is still loading, its pages have no locations.
        is_listed = self._has_directory and not (self._has_pages and self._cache.pages.starts[span].min() < 0)
        if is_listed and (columns := self._directory(span).take(contents.features, axis=1))["bits"].all():
            columns["target_bit"], blocks = contents.first_bits % GROUP_BITS, self._plan.span_blocks[span]
            step = max(self._pager.load_chunks // len(contents.features), 1)
            for some in (slice(first, first + step) for first in range(0, len(blocks), step)):
                yield _PackStep(self._target(span, blocks[some], contents, False), columns[some])
            return
        is_sparse, is_packed = self._store.features.is_sparse[contents.features], np.zeros(len(contents.features), bool)
        if self._cache.pages.buffers and not is_sparse.all():
            groups, bits = np.divmod(self.places.first_bits_of(contents.features), GROUP_BITS)
            starts = self._cache.pages.starts[span, groups]
            is_packed = (groups >= 0) & (starts >= 0)
        if adds := bool(is_packed.any()):
            own = contents.take(is_packed)
            widths, own_bits = self.places.group_widths[groups[is_packed]], self._store.features.bits[own.features]
            columns = own.in_strips(starts[is_packed], widths, bits[is_packed], own_bits)
            yield _PackStep(PackTarget(self._device, own, np.array([[0, self._plan.span_rows[span]]]), False), columns)
        # Sparse chunks come in loads of their own, which keeps their entries aligned.
        for chosen in (~(is_packed | is_sparse), is_sparse):
            if chosen.any():
                for blocks in self._runs_of_blocks(span, wanted):
                    yield from self._chunk_steps(span, blocks, contents.take(chosen), adds)
                adds = True

    def _runs_of_blocks(self, span: int, wanted: np.ndarray | None) -> list[range]:
        blocks = self._plan.span_blocks[span]
        runs = [range(len(blocks))] if wanted is None else runs_of_true(wanted[blocks.start : blocks.stop])
        return [blocks[run.start : run.stop] for run in runs]

    def _chunk_steps(self, span: int, blocks: range, contents: PageContents, adds: bool) -> Iterator[_PackStep]:
        """Yields the steps that write `contents` in `blocks` from their chunks, each of which fits one load."""
        count = len(contents.features)
        parts = len(blocks) * count / self._pager.load_chunks
        if parts <= 1:
            load = self._load(blocks, contents)
            parts = load.absent_bytes / self._pager.load_bytes
            if parts <= 1 or len(blocks) * count == 1:
                yield _PackStep(self._target(span, blocks, contents, adds), load)
                return
        if len(blocks) > 1:
            length = max(int(len(blocks) / parts), 1)
            for first in range(0, len(blocks), length):
                yield from self._chunk_steps(span, blocks[first : first + length], contents, adds)
        else:
            length = max(int(count / parts), 1)
            for first in range(0, count, length):
                yield from self._chunk_steps(
                    span, blocks, contents.take(slice(first, first + length)), adds or first > 0
                )

    def _load(self, blocks: range, contents: PageContents) -> Load:
        """Returns one load for all of `contents` in `blocks`, however large. They are all dense or all sparse."""
        store, features = self._store, contents.features
        columns = contents.blank_columns(len(blocks))
        indices, parts, listed = np.empty(columns.shape, np.int64), [], 0
        for alike in runs_of_kind(store, blocks):
            numbers, chunk_of, places = self._locate(
                int(store.block_kinds[alike.start]), features.astype(np.int64).tobytes()
            )
            lines = slice(alike.start - blocks.start, alike.stop - blocks.start)
            own = columns[lines]
            own["first"], own["stride"], own["bits"] = places.first, places.stride, places.bits
            indices[lines] = listed + len(numbers) * np.arange(len(alike))[:, None] + chunk_of
            parts.append((alike, numbers))
            listed += len(alike) * len(numbers)
        chunks = Chunks.of(store, parts)
        if store.features.is_sparse[features[0]]:
            columns["entries"] = chunks.sizes[indices] // ENTRY_BYTES
            columns["fill"] = columns["omitted_bin"] = store.features.omitted_bin[features]
        return Load(chunks, self._cache.chunks, columns, indices)

    def _target(self, span: int, blocks: range, contents: PageContents, adds: bool) -> PackTarget:
        return PackTarget(self._device, contents, self._row_ranges(span, blocks), adds)

    def _row_ranges(self, span: int, blocks: range) -> np.ndarray:
        starts = self._store.block_starts[blocks.start : blocks.stop + 1] - self._plan.spans[span].start
        return np.array([starts[:-1], starts[1:]]).T

    def _directory(self, span: int) -> np.ndarray:
        """Returns COLUMN [blocks of `span`, all features], with zeros for a feature that is not on the device.

        Looking up the chunks of each level's sparse splits, or of each tree's features, would outlast a GPU's kernels.
        """
        if span in self._directories:
            return self._directories[span]
        blocks, dense, sparse = self._plan.span_blocks[span], self.places.features, self.places.sparse
        directory = self._directories[span] = np.zeros((len(blocks), len(self._store.features)), COLUMN)
        if self._has_pages:
            groups, bits = np.divmod(self.places.first_bits, GROUP_BITS)
            widths, starts = self.places.group_widths[groups], self._cache.pages.starts[span, groups]
            own_bits = self._store.features.bits[dense]
            directory[:, dense] = PageContents(dense, bits, widths).in_strips(starts, widths, bits, own_bits)
            directory["location"][:, dense] += self._row_ranges(span, blocks)[:, :1] * widths
        for features in filter(len, [sparse] if self._has_pages else [dense, sparse]):
            if not (load := self._load(blocks, PageContents(features, features, NO_GROUPS))).absent_bytes:
                directory[:, features] = load.table
        return directory

    def _entry_steps(
        self, span: int, places: Places, features: range, wanted: np.ndarray | None = None
    ) -> tuple[list[Load], list[Entries]]:
        """Returns the loads for the sparse `features` of `places`, or their entries if all are resident."""
        store, resident = self._store, self._resident_entries.setdefault(places, {})
        if (features, span) in resident:
            return [], [resident[features, span]]
        parts, tables = [], []
        for alike in runs_of_kind(store, self._plan.span_blocks[span]):
            numbers, table = self._bundles_of(places, features, alike.start)
            parts.append((alike, numbers))
            tables.append(np.tile(table, len(alike)))
        chunks, table = Chunks.of(store, parts), np.concatenate(tables)
        table["entries"] = chunks.sizes // ENTRY_BYTES
        table["first_row"] = store.block_starts[chunks.blocks] - self._plan.spans[span].start
        chunks, table = chunks.take(chunks.sizes > 0), table[chunks.sizes > 0]
        if len(table) and not Load(chunks, self._cache.chunks, table).absent_bytes:
            resident[features, span] = Entries(table, self._device.put(table))
            return [], [resident[features, span]]
        if wanted is not None:
            chunks, table = chunks.take(wanted[chunks.blocks]), table[wanted[chunks.blocks]]
        runs = cut_by_size(chunks.sizes, self._pager.load_bytes, self._pager.load_chunks)
        return [Load(chunks.take(run), self._cache.chunks, table[run]) for run in runs], []

    def _bundles_of(self, places: Places, features: range, block: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of the chunks of `block` with these sparse features, and the start of their table."""
        known, key = self._bundles.setdefault(places, {}), (features, int(self._store.block_kinds[block]))
        if key not in known:
            numbers, *facts = distinct_chunks(self._store, block, places.sparse_within(features))
            table = np.zeros(len(numbers), SPARSE_CHUNK)
            table["first_feature"], table["bin_bits"] = facts
            known[key] = numbers, table
        return known[key]


def _locate(cache: TileCache, kind: int, features: bytes) -> Located:
    block = int(np.argmax(cache.store.block_kinds == kind))
    return Located.of(cache.store, block, np.frombuffer(features, np.int64))
