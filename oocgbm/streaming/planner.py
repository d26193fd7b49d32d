"""Turns a job's shape and the memory budgets into a plan. It does no I/O, so it can be asked about any size.

Each working buffer gets the least that it can do with, plus a share of what the budget has to spare. Whatever is
left holds bins and row state.
"""

from dataclasses import dataclass, replace

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.resources import format_bytes
from oocgbm.streaming.plan import Budgets, Job, Plan, TablePlan, TableShape, Tier, strip_bytes
from oocgbm_kernels.records import CELL_BYTES

MIB = 1 << 20

# A launch over this much stays well under 100 ms on a small card. 16-bit bins take a far slower path.
_LAUNCH_BYTES = 4096 * MIB
_LAUNCH_BYTES_16_BIT = 256 * MIB
_MOST_LISTED_ROWS = 1 << 26

# Pages this large hide the cost of launching; histograms this large, the cost of changing panels.
_GPU_PAGE_BYTES, _CPU_PAGE_BYTES = 128 * MIB, 32 * MIB
_GPU_PANEL_BYTES, _CPU_PANEL_BYTES = 512 * MIB, 32 * MIB
_RESIDENT_SHELF_BYTES = 256 * MIB
_LEAST_PAGE_GROUPS = 8

_READ_BYTES = 4 * MIB
_MOST_READERS = 32
_METRIC_BYTES = 4096 * MIB
_LEAST_METRIC_BYTES = MIB

# The driver hands out GPU memory in pieces of this size.
_GPU_GRANULE = 2 * MIB
_MOST_SLACK = 64 * MIB
_TABLE_BYTES_PER_LEAF = 1024

# Every scan reads these arrays of row state. The others are needed once a tree.
_HOT_STATE = ("nodes", "gradients")


def make_plan(job: Job, budgets: Budgets) -> Plan:
    """Raises `ParameterError`, with the least that would do, if a budget is too small."""
    return _Planner(job, budgets).plan()


@dataclass(frozen=True)
class _Buffers:
    """The sizes of the working buffers on the device."""

    streams: bool
    trees_at_once: int
    histogram_bytes: int
    span_blocks: tuple[int, ...]
    ring_slots: int = 0
    page_bytes: int = 0


class _Planner:
    def __init__(self, job: Job, budgets: Budgets) -> None:
        self.job, self.budgets = job, budgets
        self.on_gpu = budgets.gpu_bytes is not None
        self.group_histogram_bytes = int(np.diff(job.cell_starts).max()) * CELL_BYTES
        self.tree_histogram_bytes = int(job.cell_starts[-1]) * CELL_BYTES * job.leaves
        self.block_strip_bytes = max(table.block_strip_bytes for table in job.tables)
        self.launch_bytes = _LAUNCH_BYTES_16_BIT if job.has_16_bit_bins else _LAUNCH_BYTES
        self.least = _Buffers(
            True, 1, 2 * self.group_histogram_bytes, (1,) * len(job.tables), 2, self.block_strip_bytes
        )

    def plan(self) -> Plan:
        self._refuse_small_budgets()
        host_spare = self.budgets.host_bytes - self._least_host_bytes()
        metric_bytes = _LEAST_METRIC_BYTES + min(host_spare // 16, _METRIC_BYTES)
        read_bytes = max(self.block_strip_bytes, min(_READ_BYTES, host_spare // 256))
        readers = min(max(self.budgets.threads, 4), _MOST_READERS)
        host_room = self.budgets.host_bytes - metric_bytes
        if self.budgets.gpu_bytes is None:
            device_room, host_room = host_room, 0
        else:
            readers = max(1, min(readers, host_spare // 8 // read_bytes))
            host_room -= 2 * readers * read_bytes
            device_room = self._without_slack(self.budgets.gpu_bytes)

        plan = self._resident_plan(device_room) or self._streaming_plan(device_room, host_room)
        beside = 2 * readers * read_bytes + plan.host_bytes if self.on_gpu else plan.device_bytes
        return replace(
            plan, readers=readers, read_bytes=read_bytes, metric_bytes=metric_bytes, host_bytes=metric_bytes + beside
        )

    @staticmethod
    def _without_slack(gpu_bytes: int) -> int:
        """Leaves room for the driver's rounding of the working buffers."""
        return gpu_bytes - min(gpu_bytes // 8, _MOST_SLACK)

    def _least_host_bytes(self) -> int:
        if not self.on_gpu:
            return _LEAST_METRIC_BYTES + self._working_bytes(self.least)
        return _LEAST_METRIC_BYTES + 2 * self.block_strip_bytes + self._state_staging_bytes(self.least.span_blocks)

    def _refuse_small_budgets(self) -> None:
        working = self._working_bytes(self.least)
        needs = {
            "gpu_memory": (self.budgets.gpu_bytes, working + min(working // 7 + 1, _MOST_SLACK)),
            "host_memory": (self.budgets.host_bytes, self._least_host_bytes()),
        }
        for name, (budget, least) in needs.items():
            if budget is not None and budget < least:
                raise ParameterError(
                    f"{name} of {format_bytes(budget)} is too small for this data and these parameters; "
                    f"the least that would do is {name}={-(-least // 10**6)}MB"
                )

    def _tree_bytes(self) -> int:
        """Feature masks and node tables for growing one tree."""
        return 2 * (self.job.leaves + 1) * self.job.bands * 4 + self.job.leaves * _TABLE_BYTES_PER_LEAF

    def _span_row_bytes(self, index: int, streams: bool, trees_at_once: int) -> int:
        """Working bytes for each row of a span: row lists or validation nodes, and a copy of paged row state."""
        own = trees_at_once * self.budgets.row_list_bytes if index == 0 else 4 * self.job.trees
        return own + (sum(self.job.tables[index].state_bytes.values()) if streams else 0)

    def _working_bytes(self, buffers: _Buffers) -> int:
        spans = sum(
            blocks * table.block_rows * self._span_row_bytes(index, buffers.streams, buffers.trees_at_once)
            for index, (table, blocks) in enumerate(zip(self.job.tables, buffers.span_blocks, strict=True))
        )
        tables = self.job.layout_bytes + buffers.trees_at_once * self._tree_bytes()
        return tables + spans + buffers.histogram_bytes + buffers.ring_slots * buffers.page_bytes

    def _state_staging_bytes(self, span_blocks: tuple[int, ...]) -> int:
        """Row state on disk passes through one pinned buffer per table on its way to a GPU."""
        tables = zip(self.job.tables, span_blocks, strict=True)
        return sum(blocks * table.block_rows * max(table.state_bytes.values()) for table, blocks in tables)

    def _with_trees(self, buffers: _Buffers, share: int, histograms_each: int) -> _Buffers:
        """Grows as many of a round's trees together as `share` more bytes allow."""
        block_rows = self.job.tables[0].block_rows
        each = self._tree_bytes() + block_rows * self.budgets.row_list_bytes + histograms_each
        most = max(1, min(self.job.trees, _MOST_LISTED_ROWS // block_rows))
        return replace(buffers, trees_at_once=min(most, 1 + max(share, 0) // each))

    def _with_histograms(self, buffers: _Buffers, whole_share: int, panel_share: int, slot_share: int) -> _Buffers:
        """Whole histograms if they fit their share. Else panels, of which a slot for each node saves scans."""
        whole = buffers.trees_at_once * self.tree_histogram_bytes
        all_slots = buffers.trees_at_once * self.job.leaves * self.group_histogram_bytes
        panel = min(panel_share, _GPU_PANEL_BYTES if self.on_gpu else _CPU_PANEL_BYTES)
        wanted = whole if whole <= whole_share else min(whole, max(panel, min(all_slots, slot_share)))
        return replace(buffers, histogram_bytes=max(wanted, buffers.histogram_bytes))

    def _with_spans(self, buffers: _Buffers, share: int, host_share: int | None = None) -> _Buffers:
        """Lengthens the spans with `share` more bytes. A span's whole rows fit one page, if a block's do."""
        page_bytes = buffers.page_bytes if buffers.streams else self.launch_bytes
        span_blocks = []
        for index, table in enumerate(self.job.tables):
            row_bytes = self._span_row_bytes(index, buffers.streams, buffers.trees_at_once)
            block_strips = strip_bytes(table.block_rows, table.group_widths)
            whole_rows = page_bytes // int(block_strips.sum()) if buffers.streams else 0
            least_groups = block_strips[:_LEAST_PAGE_GROUPS].sum()
            limits = [
                1 + share // len(self.job.tables) // (table.block_rows * row_bytes),
                whole_rows or page_bytes // int(least_groups),
                _MOST_LISTED_ROWS // (table.block_rows * buffers.trees_at_once),
                len(table.block_starts) - 1,
            ]
            if host_share is not None:
                staged = len(self.job.tables) * table.block_rows * max(table.state_bytes.values())
                limits.append(1 + host_share // staged)
            span_blocks.append(max(1, min(limits)))
        return replace(buffers, span_blocks=tuple(span_blocks))

    def _resident_plan(self, room: int) -> Plan | None:
        least = replace(self.least, streams=False, ring_slots=0, page_bytes=0)
        data = sum(table.rows * (table.row_bytes + sum(table.state_bytes.values())) for table in self.job.tables)
        spare = room - data - data // 64 - self._working_bytes(least)
        if spare < 0:
            return None
        buffers = self._with_trees(least, spare // 2 - self.tree_histogram_bytes, self.tree_histogram_bytes)
        buffers = self._with_histograms(buffers, spare * 3 // 4, spare // 2, spare // 2)
        buffers = self._with_spans(buffers, (spare + self._working_bytes(least) - self._working_bytes(buffers)) // 2)
        plan = self._fill_tiers(buffers, room, 0)
        on_disk = sum(table.bin_bytes(Tier.DISK) + table.state_bytes(Tier.DISK) for table in plan.tables)
        return None if on_disk else plan

    def _streaming_plan(self, device_room: int, host_room: int) -> Plan:
        spare = device_room - self._working_bytes(self.least)
        buffers = self._with_trees(self.least, spare // 8, 0)
        # Subtraction halves the arithmetic. That matters on the CPU; a GPU waits for the link anyway.
        buffers = self._with_histograms(buffers, spare // (8 if self.on_gpu else 2), spare // 8, spare // 2)
        page_bytes = min(spare // 24, _GPU_PAGE_BYTES if self.on_gpu else _CPU_PAGE_BYTES)
        if page_bytes >= self.block_strip_bytes:
            buffers = replace(buffers, ring_slots=3, page_bytes=page_bytes // 4096 * 4096)
        host_spare = host_room - self._state_staging_bytes(self.least.span_blocks)
        buffers = self._with_spans(buffers, spare // 8, host_spare // 8 if self.on_gpu else None)
        return self._fill_tiers(buffers, device_room, host_room)

    def _fill_tiers(self, buffers: _Buffers, device_room: int, host_room: int) -> Plan:
        panels, panel_cells, slots = self._cut_panels(buffers)
        tables = tuple(
            self._cut_table(*pair, buffers) for pair in zip(self.job.tables, buffers.span_blocks, strict=True)
        )
        hot: list[tuple[np.ndarray, np.ndarray]] = []
        cold, bins = hot.copy(), hot.copy()
        for table in tables:
            for name, tiers in table.state_tiers.items():
                sizes = np.array(table.span_rows) * table.shape.state_bytes[name]
                (hot if name in _HOT_STATE else cold).append((tiers, sizes))
            bins.append((table.shelf_tiers.reshape(-1), self._shelf_sizes(table)))
        # Bins are read in every scan, so they go before row state that is needed once a tree, unless it is small.
        cold_is_small = sum(sizes.sum() for _, sizes in cold) <= device_room // 16 or not self.on_gpu
        device_bytes = self._working_bytes(buffers)
        for tiers, sizes in hot + cold + bins if cold_is_small else hot + bins + cold:
            device_bytes += _spread(tiers, sizes, Tier.DEVICE, device_room - device_bytes)
        host_bytes = self._state_staging_bytes(buffers.span_blocks) if self.on_gpu and buffers.streams else 0
        # Row state goes first here, because on disk it would be written as well as read.
        for tiers, sizes in hot + cold + bins:
            host_bytes += _spread(tiers, sizes, Tier.HOST, host_room - host_bytes)
        return Plan(
            *(tables, buffers.trees_at_once, panels, panel_cells, slots, buffers.ring_slots, buffers.page_bytes),
            readers=0,
            read_bytes=0,
            metric_bytes=0,
            device_bytes=device_bytes,
            host_bytes=host_bytes,
        )

    def _cut_panels(self, buffers: _Buffers) -> tuple[tuple[range, ...], int, int]:
        starts = self.job.cell_starts
        slots = min(buffers.trees_at_once * self.job.leaves, buffers.histogram_bytes // self.group_histogram_bytes)
        room = buffers.histogram_bytes // slots // CELL_BYTES
        panels, first = [], 0
        while first < len(starts) - 1:
            stop = int(np.searchsorted(starts, starts[first] + room, side="right")) - 1
            panels.append(range(first, stop))
            first = stop
        return tuple(panels), max(int(starts[panel.stop] - starts[panel.start]) for panel in panels), slots

    def _cut_table(self, shape: TableShape, most_blocks: int, buffers: _Buffers) -> TablePlan:
        blocks, groups = len(shape.block_starts) - 1, len(shape.group_widths)
        spans = -(-blocks // most_blocks)
        span_blocks = np.arange(spans + 1) * blocks // spans
        strips = strip_bytes(int(np.diff(shape.block_starts[span_blocks]).max()), shape.group_widths)

        def groups_within(limit: int) -> int:
            return groups if strips.sum() <= limit else max(1, limit // int(strips.max()))

        page_groups = groups_within(buffers.page_bytes if buffers.streams else self.launch_bytes)
        shelf_groups = page_groups if buffers.streams else groups_within(_RESIDENT_SHELF_BYTES)
        shelf_tiers = np.full((spans, -(-groups // shelf_groups)), Tier.DISK, np.uint8)
        state_tiers = {name: np.full(spans, Tier.DISK, np.uint8) for name in shape.state_bytes}
        return TablePlan(shape, span_blocks, page_groups, shelf_groups, shelf_tiers, state_tiers)

    def _shelf_sizes(self, table: TablePlan) -> np.ndarray:
        widths = table.shape.group_widths
        firsts = np.arange(0, len(widths), table.shelf_groups)
        by_rows = {rows: np.add.reduceat(strip_bytes(rows, widths), firsts) for rows in set(table.span_rows)}
        sizes = np.concatenate([by_rows[rows] for rows in table.span_rows])
        if not self.on_gpu:
            return sizes
        # Small allocations share a granule, and waste at most as much as they take.
        return np.where(sizes > _GPU_GRANULE // 2, -(-sizes // _GPU_GRANULE) * _GPU_GRANULE, sizes)


def _spread(tiers: np.ndarray, sizes: np.ndarray, tier: Tier, room: int) -> int:
    """Moves items from disk to `tier` until `room` is used, and returns their size.

    They are spread evenly, so that during a scan every tier has work all the time.
    """
    waiting = np.flatnonzero(tiers == Tier.DISK)
    if room <= 0 or len(waiting) == 0:
        return 0
    total, seen, taken = int(sizes[waiting].sum()), 0, 0
    for index, size in zip(waiting.tolist(), sizes[waiting].tolist(), strict=True):
        seen += size
        if (taken + size) * total <= seen * room:
            tiers[index] = tier
            taken += size
    return taken
