"""Turns a `Job` (the sizes of a run's tables and trees) and the budgets into a memory plan. It does no I/O.

Each working buffer gets the least that it can do with, plus a share of what the budget has to spare. Whatever is left
holds bins and row state, first those that save the most traffic.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.planning.tiers import fill_tiers
from oocgbm.runtime.resources import UNCOUNTED_FEATURE_BYTES, format_bytes
from oocgbm.selection import runs_of_true
from oocgbm.streaming.places import WORD_BYTES
from oocgbm.streaming.plan import (
    COPIED_BINS,
    LOAD_TABLE_BYTES,
    REMEMBERED_BYTES,
    STRIP_ALIGNMENT,
    Budgets,
    Job,
    Plan,
    Ring,
    TablePlan,
    TableShape,
    Tier,
    chunks_in_load,
    strip_bytes,
)
from oocgbm_kernels.records import CELL_BYTES, MAX_BUCKETS

MIB = 1 << 20
DRAW_MARGIN = 1.1
"""Features differ in size, so those that `feature_fraction` draws may take this many times their share."""

# A launch over this much stays well under 100 ms on a small card. Each size is for features of up to so many bins.
_LAUNCH_BYTES = {1 << 8: 4096 * MIB, 1 << 10: 2048 * MIB, 1 << 16: 512 * MIB}
_MOST_LISTED_ROWS = 1 << 26
# The packing kernel takes a span's blocks along an axis of its grid, which has a limit.
_MOST_SPAN_BLOCKS = 1 << 15

# Pages this large hide the cost of launching; histograms this large, the cost of changing panels.
_GPU_PAGE_BYTES, _CPU_PAGE_BYTES = 256 * MIB, 32 * MIB
_GPU_PANEL_BYTES, _CPU_PANEL_BYTES = 512 * MIB, 32 * MIB
_RESIDENT_SHELF_BYTES = 256 * MIB
# A page that cannot hold whole rows has about this many groups, so that each block's part of it is one long read.
_PAGE_GROUPS = 8
# With this many bytes a row, one page takes the sparse features of a level's splits, or any one group.
_SPARSE_PACKED_BYTES = 32

_READ_AHEAD_BYTES_PER_READER = 64 * MIB
_MOST_READERS, _MOST_READ_SLOTS = 32, 64
_METRIC_BYTES, _MOST_SORT_BYTES = 4096 * MIB, 2048 * MIB
_TRANSFER_BYTES = 64 * MIB
_LEAST_HOST_BUFFER = MIB // 2

_MOST_SLACK = 64 * MIB
# The GPU holds 8 bytes of page table for each 4 kB of pinned RAM.
_PINNED_PER_GPU_BYTE = 512
_TABLE_BYTES_PER_LEAF = 1024
# What a GPU's pool of small buffers holds beyond those in use.
_POOL_BYTES = MIB // 4


def make_plan(job: Job, budgets: Budgets) -> Plan:
    """Divide the budgets for a job. If one is too small, raise `ParameterError` with the least that would do."""
    return _Planner(job, budgets).plan()


@dataclass(frozen=True)
class _Buffers:
    """The sizes of the device's working buffers. Chunks pass through `ring`, in every scan if it `streams`."""

    trees_at_once: int
    histogram_bytes: int
    span_blocks: tuple[int, ...]
    ring: Ring
    streams: bool = True
    holds_stores: bool = False
    """Whether the bins of the stores are all on the device. If they are not, and nothing streams, trees scan a copy."""


class _Planner:
    def __init__(self, job: Job, budgets: Budgets) -> None:
        self.job, self.budgets = job, budgets
        self.on_gpu = budgets.gpu_bytes is not None
        self.group_histogram_bytes = job.group_cells * CELL_BYTES
        self.survey_bytes = job.survey_slots * self.group_histogram_bytes
        largest = max(max(table.block_strip_bytes, table.largest_chunk) for table in job.tables)
        self.least_slot_bytes = largest + -largest % STRIP_ALIGNMENT
        launch_bytes = max(size for bins, size in _LAUNCH_BYTES.items() if job.most_bins <= bins)
        self.launch_bytes = min(launch_bytes, budgets.largest_buffer)
        least_histograms = max(2 * self.group_histogram_bytes, self.survey_bytes)
        self.least = _Buffers(1, least_histograms, (1,) * len(job.tables), Ring(1, self.least_slot_bytes))

        # On the CPU the device's ring is the one that files are read into.
        least_beside = 2 * self.least_slot_bytes if self.on_gpu else self._working_bytes(self.least)
        self.least_host_bytes = job.feature_bytes + 2 * _LEAST_HOST_BUFFER + least_beside
        self.host_spare = budgets.host_bytes - self.least_host_bytes
        self.metric_bytes = _LEAST_HOST_BUFFER + min(self.host_spare // 16, _METRIC_BYTES)
        # Transfer buffers: one for the spill file, one for each table, and the rest for labels and weights.
        transfers = 4 + len(job.tables)
        self.transfer_bytes = _LEAST_HOST_BUFFER // transfers + min(self.host_spare // 32 // transfers, _TRANSFER_BYTES)
        self.host_room = budgets.host_bytes - job.feature_bytes - self.metric_bytes - transfers * self.transfer_bytes
        # Very wide tables use all the RAM that features may take outside the budget, so spare room covers that too.
        if job.feature_bytes > UNCOUNTED_FEATURE_BYTES // 4:
            self.host_room -= min(UNCOUNTED_FEATURE_BYTES, max(self.host_spare, 0) // 8)
        # The slack is left free for the driver's rounding of the working buffers.
        self.slack = min((budgets.gpu_bytes or 0) // 8, _MOST_SLACK)
        self.readers = min(max(budgets.threads, 4), _MOST_READERS)

    def plan(self) -> Plan:
        self._refuse_small_budgets()
        room = self.host_room if self.budgets.gpu_bytes is None else self.budgets.gpu_bytes - self.slack
        job, plan = self.job, self._resident_plan(room, holds_stores=True)
        if not plan and job.narrows and job.tables[0].has_copies and not job.survey_slots:
            plan = self._resident_plan(room, holds_stores=False)
        return plan or self._streaming_plan(room)

    def _refuse_small_budgets(self) -> None:
        working = self._working_bytes(self.least)
        needs = {
            "gpu_memory": (self.budgets.gpu_bytes, working + min(working // 7 + 1, _MOST_SLACK)),
            "host_memory": (self.budgets.host_bytes, self.least_host_bytes),
        }
        megabytes = {name: -(-least // 10**6) for name, (_, least) in needs.items()}
        for name, (budget, least) in needs.items():
            if budget is not None and budget < least:
                subject, enough = f"{name} of {format_bytes(budget)}", f"{name}={megabytes[name]}MB"
                if self.budgets.is_integrated:
                    subject = "host_memory, which this GPU shares,"
                    enough = f"host_memory={sum(megabytes.values())}MB gpu_memory={megabytes['gpu_memory']}MB"
                raise ParameterError(
                    f"{subject} is too small for this data and these parameters; the least that would do is {enough}"
                )

    def _resident_plan(self, room: int, holds_stores: bool) -> Plan | None:
        """Return a plan that keeps the row state and any copied bins in `room` bytes on the device, or None if they do
        not fit. With `holds_stores` the stores' bins must fit too."""
        least, pinned = replace(self.least, streams=False, holds_stores=holds_stores), 0
        data = self._data_bytes(holds_stores)
        spare = room - data - data // 64 - self._working_bytes(least)
        if spare < 0 or (holds_stores and not self.job.tables[0].is_cached):
            return None
        if not holds_stores:
            page_tables, pinned = self._page_tables(spare)
            room, spare = room - page_tables, spare - page_tables
        buffers = self._with_ring(least, min(spare // (48 if holds_stores else 10), _CPU_PAGE_BYTES, data))
        spare -= self._working_bytes(buffers) - self._working_bytes(least)
        least = buffers
        whole = self._whole_histogram_bytes()
        buffers = self._with_trees(buffers, spare // 2 - whole, max(whole, self.survey_bytes))
        buffers = self._with_histograms(buffers, spare * 3 // 4, spare // 2, spare // 2)
        buffers = self._with_spans(buffers, (spare + self._working_bytes(least) - self._working_bytes(buffers)) // 2)
        plan = self._place(buffers, room, pinned)
        for table in plan.tables:
            is_paged = any(table.array_bytes(tier, table.shape.arrays) for tier in (Tier.HOST, Tier.DISK))
            if is_paged or (holds_stores and table.shape.is_cached and not table.is_resident):
                return None
        return plan

    def _page_tables(self, spare: int) -> tuple[int, int]:
        """Return the GPU's bytes, out of `spare`, for mapping pinned RAM, and how much RAM may then be pinned."""
        if not self.on_gpu:
            return 0, 0
        wanted, affordable = min(self.host_room, self._data_bytes(True)) // _PINNED_PER_GPU_BYTE, spare // 4
        # Up to half of the slack can go to page tables too.
        return min(wanted, affordable), (affordable + self.slack // 2) * _PINNED_PER_GPU_BYTE

    def _streaming_plan(self, room: int) -> Plan:
        """Plan for `room` bytes of device memory, and stream whatever does not fit through a ring of buffers."""
        page_tables, pinned = self._page_tables(room - self._working_bytes(self.least))
        room -= page_tables
        spare, training = room - self._working_bytes(self.least), self.job.tables[0]
        # If a page has all the rows, a level's nodes take turns on it, and few slots cost no scans. See `scan_all`.
        takes_turns = training.live_blocks.sum() == 1 and not training.entry_bytes
        # Each further batch of trees scans the bins again, which costs more than a cache of the same room saves.
        buffers = self._with_trees(
            self.least,
            spare // 4 if self.job.survey_slots else spare * (3 if takes_turns else 2) // 4,
            self.survey_bytes,
        )
        spare = room - self._working_bytes(buffers)
        # Subtracting a sibling's histogram halves the work. That matters on the CPU; a GPU waits for PCIe anyway.
        whole_share = spare // (8 if self.on_gpu and not self.job.scans_rarely else 2)
        buffers = self._with_histograms(buffers, whole_share, spare // 8, spare // (4 if takes_turns else 2))
        # If the device could keep only a small share of the bins anyway, larger pages cost little.
        bins = sum(table.page_bytes for table in self.job.tables)
        page_bytes = min(max(spare // 40, min(bins // 64, spare // 12)), _GPU_PAGE_BYTES)
        # A page of whole rows also serves the splits, which saves a second fetch at every level.
        if (whole_rows := int(strip_bytes(training.block_rows, training.group_widths).sum())) <= spare // 12:
            page_bytes = max(page_bytes, min(whole_rows + whole_rows // 8, _GPU_PAGE_BYTES))
        buffers = self._with_ring(buffers, page_bytes if self.on_gpu else min(spare // 24, _CPU_PAGE_BYTES))
        if buffers.ring.slots == 1 and 2 * self.least_slot_bytes <= spare // 2:
            buffers = replace(buffers, ring=Ring(2, self.least_slot_bytes))
        buffers = self._with_spans(buffers, spare // 8)
        left = room - self._working_bytes(buffers)
        if buffers.trees_at_once > 1 and not (self.job.scans_rarely or takes_turns) and bins > 4 * left:
            # A level with more nodes than slots is scanned twice, which so small a cache would not make up for.
            left -= sum(own.rows * sum(own.arrays.values()) for own in self.job.tables if own.rows > own.block_rows)
            buffers = self._with_histograms(buffers, 0, 0, buffers.histogram_bytes + left)
        return self._place(buffers, room, pinned)

    def _data_bytes(self, with_stores: bool) -> int:
        return sum(
            table.page_bytes * (with_stores and table.is_cached)
            + table.copied_entry_bytes
            + table.rows * sum(table.arrays.values())
            for table in self.job.tables
        )

    def _with_ring(self, buffers: _Buffers, slot_bytes: int) -> _Buffers:
        """Return `buffers` with a full ring of about `slot_bytes` each, unless those would be too small."""
        slot_bytes = min(slot_bytes, self.host_spare // 12, self.budgets.largest_buffer) if self.on_gpu else slot_bytes
        if slot_bytes < self.least_slot_bytes:
            return buffers
        # Coarse sizes let runs with slightly different buffers cut the store alike, and so share their cached pages.
        step = max(1 << (slot_bytes // 16).bit_length(), STRIP_ALIGNMENT)
        return replace(buffers, ring=Ring(3, max(slot_bytes - slot_bytes % step, self.least_slot_bytes)))

    def _whole_histogram_bytes(self) -> int:
        """Return the bytes of one tree's histograms: one for each leaf, over the features that it grows on."""
        job = self.job
        starts = job.copied_cell_starts if job.scans_rarely and job.copied_cell_starts is not None else job.cell_starts
        return self._scanned_cells(starts) * CELL_BYTES * job.leaves

    def _scanned_cells(self, cell_starts: np.ndarray) -> int:
        """Return the cells that a batch of trees should need in a histogram of this shape."""
        cells, job = int(cell_starts[-1]), self.job
        return min(cells, int(DRAW_MARGIN * job.tree_share * cells) + 2 * job.group_cells)

    def _tree_bytes(self) -> int:
        """Return the size of the feature masks and node tables for growing one tree."""
        masks = 2 * (self.job.leaves + 1 + self.job.survey_slots)
        return masks * self.job.bands * 4 + self.job.leaves * _TABLE_BYTES_PER_LEAF

    def _span_row_bytes(self, table: TableShape, buffers: _Buffers) -> int:
        """Return the device bytes that each row of a span needs: for row lists, and paged row state or packing."""
        lists = buffers.trees_at_once * self.budgets.row_list_bytes if table.grows_trees else 0
        return lists + (sum(table.state_bytes.values()) if buffers.streams else self._packed_row_bytes(table))

    def _packed_row_bytes(self, table: TableShape) -> int:
        """Return the bytes that a row of a resident table needs in the buffer that pages are packed into."""
        if len(table.places.sparse) or table.copied_entry_bytes:
            return _SPARSE_PACKED_BYTES
        is_repacked = self.job.narrows or self.job.scans_rarely or not table.is_cached
        return table.widest_group if is_repacked else WORD_BYTES

    def _pack_bytes(self, buffers: _Buffers) -> int:
        if buffers.streams:
            return buffers.ring.slot_bytes
        pairs = zip(self.job.tables, buffers.span_blocks, strict=True)
        sizes = (
            strip_bytes(blocks * table.block_rows, np.array(self._packed_row_bytes(table))) for table, blocks in pairs
        )
        return int(max(sizes))

    def _working_bytes(self, buffers: _Buffers) -> int:
        spans = sum(
            blocks * table.block_rows * self._span_row_bytes(table, buffers)
            for table, blocks in zip(self.job.tables, buffers.span_blocks, strict=True)
        )
        # Besides the ring there is a buffer to pack pages into, and copies that are not resident pass through others.
        pages = buffers.ring.slots + sum(table.copied_entry_bytes > 0 for table in self.job.tables)
        pages += buffers.streams * (1 + sum(COPIED_BINS in table.arrays for table in self.job.tables))
        tables = self.job.layout_bytes + buffers.trees_at_once * self._tree_bytes() + _POOL_BYTES * self.on_gpu
        tables += LOAD_TABLE_BYTES * chunks_in_load(buffers.ring.slot_bytes) * (buffers.ring.slots + 1)
        tables += self._remembered_table_bytes(buffers)
        return tables + spans + buffers.histogram_bytes + pages * buffers.ring.slot_bytes

    def _with_trees(self, buffers: _Buffers, share: int, histograms_each: int) -> _Buffers:
        """Raise `trees_at_once` as far as `share` more bytes allow, at `histograms_each` histogram bytes a tree."""
        rows = [table.block_rows for table in self.job.tables if table.grows_trees]
        each = self._tree_bytes() + sum(rows) * self.budgets.row_list_bytes + histograms_each
        limits = [self.job.most_trees or self.job.trees, _MOST_LISTED_ROWS // max(rows), 1 + max(share, 0) // each]
        limits.append(self.budgets.largest_buffer // max(each, 1))
        if self.job.survey_slots:
            limits.append(2 * MAX_BUCKETS // self.job.survey_slots)
        trees = max(1, min(limits))
        return replace(
            buffers, trees_at_once=trees, histogram_bytes=max(buffers.histogram_bytes, trees * self.survey_bytes)
        )

    def _with_histograms(self, buffers: _Buffers, whole_share: int, panel_share: int, slot_share: int) -> _Buffers:
        """Return `buffers` with `histogram_bytes` raised to the largest of three sizes, each within its limit in bytes.

        They are: histograms of all features, if those fit `whole_share`; a wide panel, up to `panel_share`; and one
        group's histogram for every leaf, which saves scans, up to `slot_share`.
        """
        trees, job = buffers.trees_at_once, self.job
        widest = trees * max(job.leaves, job.survey_slots) * self._scanned_cells(job.cell_starts) * CELL_BYTES
        # Each panel of sparse features looks up all the rows again, which outweighs fitting the processor's cache.
        is_large = self.on_gpu or job.tables[0].entry_bytes > job.tables[0].dense_bytes
        panel = min(widest, panel_share, _GPU_PANEL_BYTES if is_large else _CPU_PANEL_BYTES)
        all_slots = min(trees * job.leaves * self.group_histogram_bytes, slot_share)
        whole = trees * self._whole_histogram_bytes()
        largest = self.budgets.largest_buffer
        wanted = max(min(max(panel, all_slots), largest), whole if whole <= min(whole_share, largest) else 0)
        return replace(buffers, histogram_bytes=max(buffers.histogram_bytes, wanted))

    def _page_bytes(self, buffers: _Buffers) -> int:
        return buffers.ring.slot_bytes if buffers.streams else self.launch_bytes

    def _with_spans(self, buffers: _Buffers, share: int) -> _Buffers:
        """Lengthen the spans in `buffers` as far as `share` more bytes allow, keeping many groups to a page."""
        span_blocks = []
        for table in self.job.tables:
            strips = strip_bytes(table.block_rows, table.group_widths if table.row_bytes else table.copied_widths)
            strips = strips[: math.ceil(self.job.tree_share * len(strips)) + 1]
            whole_rows = self._page_bytes(buffers) // max(int(strips.sum()), 1) if buffers.streams else 0
            limits = [
                1 + share // len(self.job.tables) // max(table.block_rows * self._span_row_bytes(table, buffers), 1),
                whole_rows or self._page_bytes(buffers) // max(int(strips[:_PAGE_GROUPS].sum()), 1),
                self._page_bytes(buffers) // table.block_strip_bytes,
                _MOST_LISTED_ROWS // (table.block_rows * buffers.trees_at_once),
                int(table.live_blocks.sum()),
            ]
            span_blocks.append(max(1, min(limits)))
        return replace(buffers, span_blocks=tuple(span_blocks))

    def _cut_table(self, shape: TableShape, most_blocks: int, buffers: _Buffers) -> TablePlan:
        most_rows = most_blocks * shape.block_rows
        span_blocks = [span for live in runs_of_true(shape.live_blocks) for span in _cut_spans(shape, live, most_rows)]
        rows = max(int(shape.block_starts[blocks.stop] - shape.block_starts[blocks.start]) for blocks in span_blocks)

        def groups_within(widths: np.ndarray, limit: int) -> int:
            strips = strip_bytes(rows, widths)
            if strips.sum() <= limit:
                return max(len(widths), 1)
            return max(1, limit // int(strips.max()))

        is_packed = shape.keeps_pages and shape.is_cached and buffers.holds_stores
        page_groups = groups_within(shape.group_widths, self.launch_bytes if is_packed else self._pack_bytes(buffers))
        padded = np.full_like(shape.copied_widths, shape.copied_widths.max(initial=0))
        shelf_bytes = min(_RESIDENT_SHELF_BYTES, self.budgets.largest_buffer)
        shelf_groups = groups_within(shape.group_widths, shelf_bytes) if is_packed else page_groups
        # The room that a paged span would pass through holds the row state of a table with only one.
        settled = shape.state_bytes if buffers.streams and len(span_blocks) == 1 else ()
        tiers = {name: Tier.DEVICE if name in settled else Tier.DISK for name in shape.arrays}
        return TablePlan(
            *(shape, span_blocks, page_groups, groups_within(padded, self._page_bytes(buffers)), shelf_groups),
            has_pages=np.zeros((len(span_blocks), -(-len(shape.group_widths) // shelf_groups)), bool),
            array_tiers={name: np.full(len(span_blocks), tier, np.uint8) for name, tier in tiers.items()},
        )

    def _read_ring(self, buffers: _Buffers) -> Ring:
        """Return the ring of buffers that files are read into. With a GPU, it is sized to keep every reader busy."""
        if not self.on_gpu:
            return buffers.ring
        slot_bytes = buffers.ring.slot_bytes
        room = min(
            self.host_spare // 2, max(self.readers * _READ_AHEAD_BYTES_PER_READER, 6 * slot_bytes * buffers.streams)
        )
        return Ring(min(max(room // slot_bytes, 2), _MOST_READ_SLOTS), slot_bytes)

    def _remembered_bytes(self, buffers: _Buffers) -> int:
        """Return the RAM for keeping loads between scans. Only a GPU is fast enough to wait for their planning."""
        return (
            min(2 * REMEMBERED_BYTES * self.job.tables[0].chunks, self.host_spare // 32) * self.on_gpu * buffers.streams
        )

    def _remembered_table_bytes(self, buffers: _Buffers) -> int:
        return buffers.ring.slot_bytes // 16 if self.on_gpu and buffers.streams else 0

    def _place(self, buffers: _Buffers, room: int, most_pinned: int) -> Plan:
        pairs = zip(self.job.tables, buffers.span_blocks, strict=True)
        tables = tuple(self._cut_table(shape, blocks, buffers) for shape, blocks in pairs)
        working, read_ring = self._working_bytes(buffers), self._read_ring(buffers)
        remembered = self._remembered_bytes(buffers)
        staging = read_ring.slots * read_ring.slot_bytes + remembered
        host_room = min(self.host_room - staging, most_pinned)
        sorting = max(min(self.job.sort_bytes, (room - working) // 16, _MOST_SORT_BYTES), 0) * self.on_gpu
        device_room, may_page_state = room - working - sorting, self.on_gpu and buffers.streams
        rules = (self.on_gpu, self.job.scans_rarely, may_page_state, self.budgets.largest_buffer)
        tables, on_device, on_host = fill_tiers(tables, device_room, host_room, *rules)
        unused = min(room - working - on_device, _MOST_SORT_BYTES) * self.on_gpu
        beside = staging + on_host if self.on_gpu else working + on_device
        return Plan(
            job=self.job,
            tables=tables,
            trees_at_once=buffers.trees_at_once,
            histogram_bytes=buffers.histogram_bytes,
            read_ring=read_ring,
            gpu_ring=buffers.ring if self.on_gpu else Ring(0, 0),
            pack_bytes=self._pack_bytes(buffers),
            remembered_bytes=remembered,
            remembered_table_bytes=self._remembered_table_bytes(buffers),
            readers=self.readers,
            metric_bytes=self.metric_bytes,
            sort_bytes=max(unused, 0),
            transfer_bytes=self.transfer_bytes,
            device_bytes=working + on_device + max(min(self.job.sort_bytes, unused), 0),
            host_bytes=self.budgets.host_bytes - self.host_room + beside,
        )


def _cut_spans(shape: TableShape, blocks: range, most_rows: int) -> Iterator[range]:
    """Cut consecutive `blocks`, which may differ in length, into few and even spans of at most `most_rows` rows."""
    starts, first = shape.block_starts, blocks.start
    while first < blocks.stop:
        left = int(starts[blocks.stop] - starts[first])
        even = int(starts.searchsorted(starts[first] + math.ceil(left / math.ceil(left / most_rows))))
        longest = int(starts.searchsorted(starts[first] + most_rows, "right")) - 1
        stop = min(even, longest, first + _MOST_SPAN_BLOCKS)
        yield range(first, stop)
        first = stop
