"""The sparse part of `CopiedBins`: the entries of some features in some rows, copied out of a store as entries.

How many there are is known only once they are counted. So they fill the room that the plan gives them on the device,
and the rest go to the scratch file.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.faults import DamagedCache
from oocgbm.streaming.bins import NO_GROUPS, BinPage, Entries, PackTarget, PageRequest, Pages
from oocgbm.streaming.chunks import cut_by_size
from oocgbm.streaming.places import PageContents, Places
from oocgbm.streaming.plan import TablePlan, chunks_in_load
from oocgbm.streaming.row_state import Memory
from oocgbm_kernels.protocol import checksums_of
from oocgbm_kernels.records import ENTRY_BYTES, ENTRY_ROW_BITS, Buffer, EntryFilter
from oocgbm_storage import FeatureTable

_CHECKED_BYTES = 1 << 20
_DAMAGE = "the entries copied for a tree or a working set have changed in memory"


class CopiedRows(NamedTuple):
    """Some rows of a source span, which are copied to consecutive rows of a target span."""

    source_span: int
    rows: np.ndarray | None
    """The rows' ascending numbers within the source span, or None for all."""
    target_span: int
    first_target_row: int = 0


class _Spilled(NamedTuple):
    """Entries in the scratch file. Their table has the locations that they have in the working buffer."""

    table: np.ndarray
    offset: int
    size: int
    checksums: np.ndarray


class CopiedEntries:
    """Entries that were copied from a store, by the span of the copy that holds their rows."""

    def __init__(self, features: FeatureTable, plan: TablePlan, memory: Memory) -> None:
        self._features, self._rows, self._memory, self._device = features, plan.span_rows, memory, memory.device
        self._buffer = self._device.empty(plan.copied_entry_room, np.uint8)
        self._resident: dict[int, np.ndarray]
        self._spilled: dict[int, list[_Spilled]]
        self._offsets: list[int] = []
        """The parts of the scratch file that were set aside so far, each of `load_bytes`."""
        self._clear()

    def fill(self, source: Pages, places: Places, copies: Sequence[CopiedRows] | None = None) -> None:
        """Replaces all entries by those of `places.sparse` in the rows of `copies`, by default every row."""
        self._clear()
        if not len(places.sparse):
            return
        copies = [CopiedRows(span, None, span) for span in range(len(self._rows))] if copies is None else copies
        is_kept = np.zeros(len(self._features), np.uint8)
        is_kept[places.sparse] = 1
        kept_features, tables = self._device.put(is_kept), dict[int, list[np.ndarray]]()
        requests = [PageRequest(copy.source_span, NO_GROUPS, places, range(len(is_kept))) for copy in copies]
        with source.pages(requests) as pages:
            for copy, page in zip(copies, pages, strict=True):
                rows = np.arange(page.rows) if copy.rows is None else copy.rows
                new_rows = np.full(page.rows, -1, np.int32)
                new_rows[rows] = copy.first_target_row + np.arange(len(rows))
                kept = EntryFilter(kept_features, self._device.put(new_rows))
                for entries in page.entries:
                    first_rows = copy.first_target_row + rows.searchsorted(entries.table["first_row"])
                    tables.setdefault(copy.target_span, []).extend(
                        self._add(entries, kept, first_rows, copy.target_span)
                    )
        self._resident = {span: np.concatenate(own) for span, own in tables.items() if own}
        self._checksums = self._checksum(self._buffer, self._filled)

    def of(self, span: int, features: range) -> Iterator[Entries]:
        """Yields a span's chunks that may hold some of `features`."""
        for table in self._tables(span, features):
            yield Entries(table, self._device.put(table))

    def pack(self, span: int, contents: PageContents, page: BinPage) -> None:
        """Writes the sparse features of `contents` into `page`, and zeroes its other bits."""
        features, omitted = contents.features, self._features.omitted_bin[contents.features]
        columns = contents.blank_columns(1)
        columns["fill"] = omitted
        page.pack_columns(
            PackTarget(self._device, contents, np.array([[0, page.rows]]), False), self._device.put(columns)
        )
        for table in self._tables(span, range(features.min(), features.max() + 1)) if len(features) else ():
            starts = np.unique(table["first_row"]).astype(np.int64)
            stops = np.minimum(np.append(starts[1:], page.rows), starts + (1 << ENTRY_ROW_BITS))
            keys = table["first_row"].astype(np.int64) << 32 | table["first_feature"]
            step = max(chunks_in_load(self._memory.load_bytes) // len(features), 1)
            for first in range(0, len(starts), step):
                some = slice(first, first + step)
                chunks = table[keys.searchsorted(starts[some, None] << 32 | features, "right") - 1]
                numbers = features - chunks["first_feature"]
                is_there = (chunks["first_row"] == starts[some, None]) & (numbers >= 0)
                is_there &= numbers < 1 << (32 - ENTRY_ROW_BITS - chunks["bin_bits"])
                columns = contents.blank_columns(len(chunks))
                columns["location"], columns["entries"] = chunks["location"], chunks["entries"] * is_there
                columns["first"], columns["bits"], columns["omitted_bin"] = (
                    numbers * is_there,
                    chunks["bin_bits"],
                    omitted,
                )
                target = PackTarget(self._device, contents, np.column_stack([starts[some], stops[some]]), True)
                page.pack_columns(target, self._device.put(columns))

    def verify(self) -> None:
        if not np.array_equal(self._checksum(self._buffer, self._filled), self._checksums):
            raise DamagedCache(_DAMAGE)

    @cached_property
    def _working(self) -> Buffer:
        return self._device.empty(self._memory.load_bytes, np.uint8)

    def _clear(self) -> None:
        self._resident, self._spilled = {}, {}
        self._filled = self._used_offsets = 0
        self._checksums = np.empty(0, np.uint64)

    def _add(self, entries: Entries, kept: EntryFilter, first_rows: np.ndarray, span: int) -> Iterator[np.ndarray]:
        """Copies the `kept` ones of `entries` to `span`. Yields the tables of those that stay on the device."""
        device, spill, load_bytes = self._device, self._memory.spill, self._memory.load_bytes
        targets = entries.table.copy()
        targets["entries"] = device.get(device.kernels.select_entries(entries.on_device, kept, None))
        targets["first_row"] = first_rows
        sources, targets = entries.table[targets["entries"] > 0], targets[targets["entries"] > 0]
        all_sizes = ENTRY_BYTES * targets["entries"].astype(np.int64)
        for run in cut_by_size(all_sizes, load_bytes, chunks_in_load(load_bytes)):
            table, sizes, size = targets[run], all_sizes[run], int(all_sizes[run].sum())
            stays = self._filled + size <= len(self._buffer)
            target = self._buffer[self._filled :] if stays else self._working
            table["location"] = device.locate(target, np.cumsum(sizes) - sizes)
            device.kernels.select_entries(device.put(sources[run]), kept, device.put(table))
            if stays:
                self._filled += size
                yield table
                continue
            if self._used_offsets == len(self._offsets):
                self._offsets.append(spill.reserve(load_bytes))
            offset, self._used_offsets = self._offsets[self._used_offsets], self._used_offsets + 1
            self._spilled.setdefault(span, []).append(_Spilled(table, offset, size, self._checksum(target, size)))
            spill.write(offset, target[:size])

    def _tables(self, span: int, features: range) -> Iterator[np.ndarray]:
        """Yields tables of a span's chunks that may hold `features`. Each is on the device until the next is taken."""

        def overlapping(table: np.ndarray) -> np.ndarray:
            stops = table["first_feature"] + (1 << (32 - ENTRY_ROW_BITS - table["bin_bits"]))
            return table[(table["first_feature"] < features.stop) & (stops > features.start)]

        if span in self._resident:
            table, step = overlapping(self._resident[span]), chunks_in_load(self._memory.load_bytes)
            yield from (table[first : first + step] for first in range(0, len(table), step))
        for table, offset, size, checksums in self._spilled.get(span, ()):
            if len(table := overlapping(table)):
                self._memory.spill.read(offset, self._working[:size])
                self._memory.traffic.bytes_scanned += size
                if not np.array_equal(self._checksum(self._working, size), checksums):
                    raise DamagedCache(_DAMAGE)
                yield table

    def _checksum(self, buffer: Buffer, size: int) -> np.ndarray:
        if not size:
            return np.empty(0, np.uint64)
        starts = np.arange(0, size, _CHECKED_BYTES)
        return checksums_of(self._device, buffer, starts, np.diff(starts, append=size))
