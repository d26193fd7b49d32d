"""Turns a `Job` (the sizes of a run's tables and trees) and the budgets into a memory plan. It does no I/O.

Each working buffer gets the least that it can do with, plus a share of what the budget has to spare. Whatever is left
holds bins and row state, first those that save the most traffic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.runtime.resources import format_bytes
from oocgbm.selection import runs_of_true
from oocgbm.streaming.plan import (
    COPIED_BINS,
    STRIP_ALIGNMENT,
    Budgets,
    Job,
    Plan,
    Ring,
    TablePlan,
    TableShape,
    Tier,
    strip_bytes,
)
from oocgbm_kernels.records import CELL_BYTES, MAX_BUCKETS

MIB = 1 << 20

# A launch over this much stays well under 100 ms on a small card. 16-bit bins take a far slower path.
_LAUNCH_BYTES = 4096 * MIB
_LAUNCH_BYTES_16_BIT = 256 * MIB
_MOST_LISTED_ROWS = 1 << 26

# Pages this large hide the cost of launching; histograms this large, the cost of changing panels.
_GPU_PAGE_BYTES, _CPU_PAGE_BYTES = 256 * MIB, 32 * MIB
_GPU_PANEL_BYTES, _CPU_PANEL_BYTES = 512 * MIB, 32 * MIB
_RESIDENT_SHELF_BYTES = 256 * MIB
_LEAST_PAGE_GROUPS = 8

_READ_AHEAD_BYTES_PER_READER = 64 * MIB
_MOST_READERS, _MOST_READ_SLOTS = 32, 64
_METRIC_BYTES = 4096 * MIB
_TRANSFER_BYTES = 64 * MIB
_LEAST_HOST_BUFFER = MIB // 2

_MOST_SLACK = 64 * MIB
# The GPU holds 8 bytes of page table for each 4 kB of pinned RAM.
_PINNED_PER_GPU_BYTE = 512
_TABLE_BYTES_PER_LEAF = 1024
# What a GPU's pool of small buffers holds beyond those in use.
_POOL_BYTES = MIB // 4
# The driver hands out GPU memory in units of this size. Smaller allocations share one.
_GPU_GRANULE = 2 * MIB
# Every scan reads these arrays. The others are needed once a tree.
_HOT_ARRAYS = ("nodes", "gradients", COPIED_BINS)

_Items = tuple[np.ndarray, np.ndarray]  # the tier and the size of each of some shelves, or of an array's spans


def make_plan(job: Job, budgets: Budgets) -> Plan:
    """Divide the budgets for a job. If one is too small, raise `ParameterError` with the least that would do."""
    return _Planner(job, budgets).plan()


@dataclass(frozen=True)
class _Buffers:
    """The sizes of the device's working buffers. `ring`, through which pages stream, is empty if all data fits."""

    trees_at_once: int
    histogram_bytes: int
    span_blocks: tuple[int, ...]
    ring: Ring


class _Planner:
    def __init__(self, job: Job, budgets: Budgets) -> None:
        self.job, self.budgets = job, budgets
        self.on_gpu = budgets.gpu_bytes is not None
        layouts = [job.cell_starts] + ([] if job.copied_cell_starts is None else [job.copied_cell_starts])
        self.group_histogram_bytes = max(int(np.diff(starts).max()) for starts in layouts) * CELL_BYTES
        self.survey_bytes = job.survey_slots * self.group_histogram_bytes
        self.block_strip_bytes = max(table.block_strip_bytes for table in job.tables)
        self.launch_bytes = _LAUNCH_BYTES_16_BIT if job.has_16_bit_bins else _LAUNCH_BYTES
        least_histograms = max(2 * self.group_histogram_bytes, self.survey_bytes)
        self.least = _Buffers(1, least_histograms, (1,) * len(job.tables), Ring(2, self.block_strip_bytes))

        # On the CPU the device's ring is the one that files are read into.
        least_beside = 2 * self.block_strip_bytes if self.on_gpu else self._working_bytes(self.least)
        self.least_host_bytes = job.feature_bytes + 2 * _LEAST_HOST_BUFFER + least_beside
        self.host_spare = budgets.host_bytes - self.least_host_bytes
        self.metric_bytes = _LEAST_HOST_BUFFER + min(self.host_spare // 16, _METRIC_BYTES)
        # Transfer buffers: one for the spill file, one for each table, and the rest for labels and weights.
        transfers = 4 + len(job.tables)
        self.transfer_bytes = _LEAST_HOST_BUFFER // transfers + min(self.host_spare // 32 // transfers, _TRANSFER_BYTES)
        self.host_room = budgets.host_bytes - job.feature_bytes - self.metric_bytes - transfers * self.transfer_bytes
        # The slack is left free for the driver's rounding of the working buffers.
        self.slack = min((budgets.gpu_bytes or 0) // 8, _MOST_SLACK)
        self.readers = min(max(budgets.threads, 4), _MOST_READERS)

    def plan(self) -> Plan:
        self._refuse_small_budgets()
        room = self.host_room if self.budgets.gpu_bytes is None else self.budgets.gpu_bytes - self.slack
        return self._resident_plan(room) or self._streaming_plan(room)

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

    def _resident_plan(self, room: int) -> Plan | None:
        """Return a plan that keeps all bins and row state in `room` bytes on the device, or None if they do not fit."""
        least = replace(self.least, ring=Ring(0, 0))
        data = self._data_bytes()
        spare = room - data - data // 64 - self._working_bytes(least)
        if spare < 0:
            return None
        whole = self._whole_histogram_bytes()
        buffers = self._with_trees(least, spare // 2 - whole, max(whole, self.survey_bytes))
        buffers = self._with_histograms(buffers, spare * 3 // 4, spare // 2, spare // 2)
        buffers = self._with_spans(buffers, (spare + self._working_bytes(least) - self._working_bytes(buffers)) // 2)
        plan = self._place(buffers, room, 0)
        on_disk = (
            table.bin_bytes(Tier.DISK) + table.array_bytes(Tier.DISK, table.shape.arrays) for table in plan.tables
        )
        return None if any(on_disk) else plan

    def _streaming_plan(self, room: int) -> Plan:
        """Plan for `room` bytes of device memory, and stream whatever does not fit through a ring of buffers."""
        pinned = 0
        if self.on_gpu:
            page_tables = min(self.host_room, self._data_bytes()) // _PINNED_PER_GPU_BYTE
            affordable = (room - self._working_bytes(self.least)) // 4
            room -= min(page_tables, affordable)
            # Up to half of the slack can go to page tables too.
            pinned = (affordable + self.slack // 2) * _PINNED_PER_GPU_BYTE
        spare = room - self._working_bytes(self.least)
        buffers = self._with_trees(self.least, spare // 4, self.survey_bytes)
        spare = room - self._working_bytes(buffers)
        # Subtracting a sibling's histogram halves the work. That matters on the CPU; a GPU waits for PCIe anyway.
        whole_share = spare // (8 if self.on_gpu and not self.job.scans_rarely else 2)
        buffers = self._with_histograms(buffers, whole_share, spare // 8, spare // 2)
        # If the device could keep only a small share of the bins anyway, larger pages cost little.
        bins = sum(table.page_bytes for table in self.job.tables)
        page_bytes = min(max(spare // 32, min(bins // 96, spare // 12)), _GPU_PAGE_BYTES)
        page_bytes = min(page_bytes, self.host_spare // 12) if self.on_gpu else min(spare // 24, _CPU_PAGE_BYTES)
        if page_bytes >= self.block_strip_bytes:
            buffers = replace(buffers, ring=Ring(3, page_bytes // STRIP_ALIGNMENT * STRIP_ALIGNMENT))
        return self._place(self._with_spans(buffers, spare // 8), room, pinned)

    def _data_bytes(self) -> int:
        return sum(table.rows * (table.row_bytes + sum(table.arrays.values())) for table in self.job.tables)

    def _whole_histogram_bytes(self) -> int:
        """Return the bytes of one tree's histograms: one for each leaf, over all features or the working set's."""
        job = self.job
        starts = job.copied_cell_starts if job.scans_rarely and job.copied_cell_starts is not None else job.cell_starts
        return int(starts[-1]) * CELL_BYTES * job.leaves

    def _tree_bytes(self) -> int:
        """Return the size of the feature masks and node tables for growing one tree."""
        masks = 2 * (self.job.leaves + 1 + self.job.survey_slots)
        return masks * self.job.bands * 4 + self.job.leaves * _TABLE_BYTES_PER_LEAF

    def _span_row_bytes(self, table: TableShape, buffers: _Buffers) -> int:
        """Return the device bytes that each row of a span needs: for the lists of rows by node, and paged row state."""
        lists = buffers.trees_at_once * self.budgets.row_list_bytes if table.grows_trees else 0
        return lists + (sum(table.state_bytes.values()) if buffers.ring.slots else 0)

    def _working_bytes(self, buffers: _Buffers) -> int:
        spans = sum(
            blocks * table.block_rows * self._span_row_bytes(table, buffers)
            for table, blocks in zip(self.job.tables, buffers.span_blocks, strict=True)
        )
        pages = buffers.ring.slots + sum(COPIED_BINS in table.arrays for table in self.job.tables)
        tables = self.job.layout_bytes + buffers.trees_at_once * self._tree_bytes() + _POOL_BYTES * self.on_gpu
        return tables + spans + buffers.histogram_bytes + pages * buffers.ring.slot_bytes

    def _with_trees(self, buffers: _Buffers, share: int, histograms_each: int) -> _Buffers:
        """Raise `trees_at_once` as far as `share` more bytes allow, at `histograms_each` histogram bytes a tree."""
        rows = [table.block_rows for table in self.job.tables if table.grows_trees]
        each = self._tree_bytes() + sum(rows) * self.budgets.row_list_bytes + histograms_each
        limits = [self.job.trees, _MOST_LISTED_ROWS // max(rows), 1 + max(share, 0) // each]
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
        widest = trees * max(job.leaves, job.survey_slots) * int(job.cell_starts[-1]) * CELL_BYTES
        panel = min(widest, panel_share, _GPU_PANEL_BYTES if self.on_gpu else _CPU_PANEL_BYTES)
        all_slots = min(trees * job.leaves * self.group_histogram_bytes, slot_share)
        whole = trees * self._whole_histogram_bytes()
        wanted = max(buffers.histogram_bytes, panel, all_slots, whole if whole <= whole_share else 0)
        return replace(buffers, histogram_bytes=wanted)

    def _page_bytes(self, buffers: _Buffers) -> int:
        return buffers.ring.slot_bytes or self.launch_bytes

    def _with_spans(self, buffers: _Buffers, share: int) -> _Buffers:
        """Lengthen the spans in `buffers` as far as `share` more bytes allow, keeping whole rows or tiles to a page."""
        span_blocks = []
        for table in self.job.tables:
            strips = strip_bytes(table.block_rows, table.group_widths if table.row_bytes else table.copied_widths)
            whole_rows = self._page_bytes(buffers) // int(strips.sum()) if buffers.ring.slots else 0
            limits = [
                1 + share // len(self.job.tables) // max(table.block_rows * self._span_row_bytes(table, buffers), 1),
                whole_rows
                or self._page_bytes(buffers) // int(strips[: max(table.tile_groups, _LEAST_PAGE_GROUPS)].sum()),
                self._page_bytes(buffers) // table.block_strip_bytes,
                _MOST_LISTED_ROWS // (table.block_rows * buffers.trees_at_once),
                int(table.live_blocks.sum()),
            ]
            span_blocks.append(max(1, min(limits)))
        return replace(buffers, span_blocks=tuple(span_blocks))

    def _cut_table(self, shape: TableShape, most_blocks: int, buffers: _Buffers) -> TablePlan:
        span_blocks = []
        for live in runs_of_true(shape.live_blocks):
            spans = -(-len(live) // most_blocks)
            cuts = [live.start + len(live) * span // spans for span in range(spans + 1)]
            span_blocks += list(map(range, cuts[:-1], cuts[1:]))
        rows = max(int(shape.block_starts[blocks.stop] - shape.block_starts[blocks.start]) for blocks in span_blocks)

        def groups_within(widths: np.ndarray, limit: int, step: int = 1) -> int:
            strips = strip_bytes(rows, widths)
            if strips.sum() <= limit:
                return max(len(widths), 1)
            groups = max(1, limit // int(strips.max()))
            return groups - groups % step if groups > step else groups

        page_groups = groups_within(shape.group_widths, self._page_bytes(buffers), shape.tile_groups)
        padded = np.full_like(shape.copied_widths, shape.copied_widths.max(initial=0))
        shelf_groups = page_groups
        if not buffers.ring.slots:
            shelf_groups = groups_within(shape.group_widths, _RESIDENT_SHELF_BYTES, shape.tile_groups)
        return TablePlan(
            *(shape, span_blocks, page_groups, groups_within(padded, self._page_bytes(buffers)), shelf_groups),
            shelf_tiers=np.full((len(span_blocks), -(-len(shape.group_widths) // shelf_groups)), Tier.DISK, np.uint8),
            array_tiers={name: np.full(len(span_blocks), Tier.DISK, np.uint8) for name in shape.arrays},
        )

    def _read_ring(self, buffers: _Buffers) -> Ring:
        """Return the ring of buffers that files are read into. With a GPU, it is sized to keep every reader busy."""
        if not self.on_gpu:
            return buffers.ring
        slot_bytes = buffers.ring.slot_bytes or max(self.block_strip_bytes, min(_CPU_PAGE_BYTES, self.host_spare // 8))
        room = min(self.host_spare // 2, max(self.readers * _READ_AHEAD_BYTES_PER_READER, 6 * buffers.ring.slot_bytes))
        return Ring(min(max(room // slot_bytes, 2), _MOST_READ_SLOTS), slot_bytes)

    def _place(self, buffers: _Buffers, room: int, most_pinned: int) -> Plan:
        pairs = zip(self.job.tables, buffers.span_blocks, strict=True)
        tables = tuple(self._cut_table(shape, blocks, buffers) for shape, blocks in pairs)
        working, read_ring = self._working_bytes(buffers), self._read_ring(buffers)
        staging = read_ring.slots * read_ring.slot_bytes
        host_room = min(self.host_room - staging, most_pinned)
        on_device, on_host = _fill_tiers(tables, room - working, host_room, self.on_gpu, self.job.scans_rarely)
        beside = staging + on_host if self.on_gpu else working + on_device
        return Plan(
            job=self.job,
            tables=tables,
            trees_at_once=buffers.trees_at_once,
            histogram_bytes=buffers.histogram_bytes,
            read_ring=read_ring,
            gpu_ring=buffers.ring if self.on_gpu else Ring(0, 0),
            readers=self.readers,
            metric_bytes=self.metric_bytes,
            transfer_bytes=self.transfer_bytes,
            device_bytes=working + on_device,
            host_bytes=self.budgets.host_bytes - self.host_room + beside,
        )


def _fill_tiers(
    tables: Sequence[TablePlan], device_room: int, host_room: int, on_gpu: bool, scans_rarely: bool
) -> tuple[int, int]:
    """Put shelves and row state on the device, then in RAM, up to the bytes of room. Return the bytes put in each."""
    hot: list[_Items] = []
    cold: list[_Items] = []
    bins: list[_Items] = []
    # With a working set, the training table is needed least: its sample and the validation sets come first.
    for table in reversed(tables) if scans_rarely else tables:
        for name, tiers in table.array_tiers.items():
            sizes = np.array(table.span_rows) * table.shape.arrays[name]
            (hot if name in _HOT_ARRAYS or scans_rarely else cold).append((tiers, sizes))
        if table.shape.row_bytes and table.shape.is_cached:
            bins.append((table.shelf_tiers.reshape(-1), _shelf_sizes(table, on_gpu)))

    # Row state on disk would be written as well as read, so it gets RAM before the bins do.
    state_first = hot + cold + bins
    cold_is_small = sum(sizes.sum() for _, sizes in cold) <= device_room // 16
    on_device = on_host = 0
    for items in state_first if cold_is_small or not on_gpu else hot + bins + cold:
        on_device += _spread(*items, Tier.DEVICE, device_room - on_device)
    for items in state_first:
        on_host += _spread(*items, Tier.HOST, host_room - on_host)
    return on_device, on_host


def _shelf_sizes(table: TablePlan, on_gpu: bool) -> np.ndarray:
    widths = table.shape.group_widths
    firsts = np.arange(0, len(widths), table.shelf_groups)
    by_rows = {rows: np.add.reduceat(strip_bytes(rows, widths), firsts) for rows in set(table.span_rows)}
    sizes = np.concatenate([by_rows[rows] for rows in table.span_rows])
    if not on_gpu:
        return sizes
    sharing = np.maximum(_GPU_GRANULE // sizes, 1)
    return np.where(sizes < _GPU_GRANULE, _GPU_GRANULE // sharing, -(-sizes // _GPU_GRANULE) * _GPU_GRANULE)


def _spread(tiers: np.ndarray, sizes: np.ndarray, tier: Tier, room: int) -> int:
    """Change entries of `tiers` from disk to `tier` while their `sizes` fit in `room`, and return the bytes moved.

    The chosen entries are spread evenly, so that during a scan every tier has work all the time.
    """
    waiting = np.flatnonzero(tiers == Tier.DISK)
    if room <= 0:
        return 0
    total, seen, taken = int(sizes[waiting].sum()), 0, 0
    for index, size in zip(waiting.tolist(), sizes[waiting].tolist(), strict=True):
        seen += size
        if (taken + size) * total <= seen * room:
            tiers[index] = tier
            taken += size
    return taken
