"""The memory plan, which says what a run keeps where. The planner makes a `Plan` from a `Job` and `Budgets`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm_kernels.records import CELL_BYTES

COPIED_BINS = "copied bins"
"""The name of the `RowArray` with the bins of a working set, or of the features that look-ahead guesses with."""

STRIP_ALIGNMENT = 4096
"""In memory a strip starts on a multiple of this many bytes, so that direct I/O can read straight into it."""


def strip_bytes(rows: int, widths: np.ndarray) -> np.ndarray:
    """Returns the bytes that a strip of `rows` rows takes in memory, padded, for each of `widths` (bytes per row)."""
    return -(-rows * widths.astype(np.int64) // STRIP_ALIGNMENT) * STRIP_ALIGNMENT


class Tier(IntEnum):
    """The kinds of memory in which bins and row state can live, from the fastest to the slowest."""

    DEVICE = 0
    """Where the kernels run: GPU memory, or RAM when training on the CPU."""
    HOST = 1
    """Pinned RAM beside a GPU."""
    DISK = 2


@dataclass(frozen=True, eq=False)
class TableShape:
    """The sizes that the planner needs of one table. Its bins are in a store, in a copy made from one, or in both."""

    block_starts: np.ndarray
    live_blocks: np.ndarray
    """Whether each block holds a row that the run uses. The other blocks are never read."""
    group_widths: np.ndarray
    """The bytes per row of each group in the store. It is empty for a table that has only copied bins."""
    tile_groups: int
    state_bytes: dict[str, int]
    """The bytes per row of each array of row state, by name."""
    grows_trees: bool
    copied_widths: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    first_group: int = 0
    """The store's number for this worker's first group. The plan and the pages count groups from that one."""
    is_cached: bool = True
    """Whether the plan may keep the bins in memory. It is False for bins that are read only once."""
    stored_bytes: int = 0
    """The bytes that the table's bins take in the store's files, and so the cost of reading them all."""

    @property
    def groups(self) -> range:
        """The groups that this worker reads, numbered as in the store. `group_widths` has an entry for each."""
        return range(self.first_group, self.first_group + len(self.group_widths))

    @cached_property
    def rows(self) -> int:
        return int(np.diff(self.block_starts)[self.live_blocks].sum())

    @cached_property
    def block_rows(self) -> int:
        return int(np.diff(self.block_starts).max())

    @cached_property
    def row_bytes(self) -> int:
        return int(self.group_widths.sum())

    @property
    def page_bytes(self) -> int:
        """The bytes that all the table's stored bins take once they are in memory, without padding."""
        return self.rows * self.row_bytes

    @cached_property
    def arrays(self) -> dict[str, int]:
        """The bytes per row of each `RowArray`, by name: the row state, and the copied bins if there are any."""
        copied = len(self.copied_widths) * int(self.copied_widths.max(initial=0))
        return self.state_bytes | ({COPIED_BINS: copied} if copied else {})

    @cached_property
    def block_strip_bytes(self) -> int:
        """The bytes of the largest strip of a single block, padding included. A page must hold at least this much."""
        return int(strip_bytes(self.block_rows, np.concatenate([self.group_widths, self.copied_widths])).max())


@dataclass(frozen=True, eq=False)
class Job:
    """The sizes of a run's tables, histograms and trees, from which the planner works out the memory needed."""

    tables: tuple[TableShape, ...]
    """The training data, then the validation sets, then the working set of rows if there is one."""
    cell_starts: np.ndarray
    """The index of each group's first cell in a histogram. A last entry is the total of cells."""
    copied_cell_starts: np.ndarray | None
    """Each group's first cell, and then the total, in a histogram of the copied bins. None if nothing is copied."""
    bands: int
    layout_bytes: int
    feature_bytes: int
    """The RAM that the features' names, statistics and edges take."""
    has_16_bit_bins: bool
    trees: int
    """How many trees a round grows, over all its models."""
    leaves: int
    survey_slots: int
    """The histograms needed to search a grown tree's nodes in one scan (`scan.finder.survey`), or 0 if never done."""
    scans_rarely: bool
    """Whether trees grow on a working set, so that the store is scanned only to refresh that."""


@dataclass(frozen=True)
class Budgets:
    """The memory and threads that the planner may give a run."""

    gpu_bytes: int | None
    """The budget of GPU memory, or None when training on the CPU."""
    host_bytes: int
    threads: int
    row_list_bytes: int
    is_integrated: bool = False
    """Whether the GPU's memory is the machine's RAM, so that both budgets are parts of `host_memory`."""

    @property
    def device_bytes(self) -> int:
        return self.host_bytes if self.gpu_bytes is None else self.gpu_bytes


@dataclass(frozen=True, eq=False)
class TablePlan:
    """How one table is cut up, and in which tier each part lives.

    A *span* is the consecutive blocks that are worked on together, and a *page* holds up to `page_groups` groups of one
    span. A *shelf* is one run of `shelf_groups` groups of one span, and lives in one tier.
    """

    shape: TableShape
    span_blocks: list[range]
    page_groups: int
    copied_page_groups: int
    shelf_groups: int
    shelf_tiers: np.ndarray
    """The `Tier` of each shelf, as an array [spans, shelves of a span]."""
    array_tiers: dict[str, np.ndarray]
    """For each `RowArray` in `shape.arrays`, by name: the `Tier` of each of its spans."""

    @cached_property
    def spans(self) -> list[range]:
        """The range of row numbers of each span."""
        starts = self.shape.block_starts.tolist()
        return [range(starts[blocks.start], starts[blocks.stop]) for blocks in self.span_blocks]

    @cached_property
    def span_rows(self) -> list[int]:
        return [len(rows) for rows in self.spans]

    def bin_bytes(self, tier: Tier) -> int:
        widths = self.shape.group_widths.astype(np.int64)
        shelf_widths = np.add.reduceat(widths, np.arange(0, len(widths), self.shelf_groups))
        return int(np.outer(self.span_rows, shelf_widths)[self.shelf_tiers == tier].sum())

    def array_bytes(self, tier: Tier, names: Iterable[str]) -> int:
        rows, sizes = np.array(self.span_rows), self.shape.arrays
        return sum(int(rows[self.array_tiers[name] == tier].sum()) * sizes[name] for name in names if name in sizes)


class Panels(NamedTuple):
    """How the histogram buffer is used: `runs` are each panel's groups, and it holds `slots` histograms of `cells`."""

    runs: list[range]
    cells: int
    slots: int


class Ring(NamedTuple):
    """The number and the size of some buffers that are used in turn."""

    slots: int
    slot_bytes: int


@dataclass(frozen=True, eq=False)
class Plan:
    """The sizes of a run's buffers, and the place of each table's bins and row state."""

    job: Job
    tables: tuple[TablePlan, ...]
    trees_at_once: int
    """How many trees of a round share each scan."""
    histogram_bytes: int
    read_ring: Ring
    """The buffers in RAM that files are read into."""
    gpu_ring: Ring
    """The buffers on the GPU that pages are copied into. It has no slots if every bin is resident."""
    readers: int
    metric_bytes: int
    transfer_bytes: int
    """The size of the buffers through which row state passes from the device to RAM or disk, and back."""
    device_bytes: int
    """The most bytes that the run holds in `Tier.DEVICE`."""
    host_bytes: int
    """The most bytes that the run holds in RAM."""

    def panels(self, cell_starts: np.ndarray, slots_per_tree: int, page_groups: int) -> Panels:
        """Cuts the groups, whose histograms start at `cell_starts`, into the widest panels that fit `histogram_bytes`.

        It makes room for `slots_per_tree` histograms for each tree of a batch, or fewer if one group's would not fit.
        A panel of over `page_groups` groups is cut down to whole pages, unless it is the last.
        """
        room = self.histogram_bytes // CELL_BYTES
        slots = min(self.trees_at_once * slots_per_tree, room // int(np.diff(cell_starts).max()))
        runs, first, groups = [], 0, len(cell_starts) - 1
        while first < groups:
            stop = int(np.searchsorted(cell_starts, cell_starts[first] + room // slots, side="right")) - 1
            if stop < groups and stop - first > page_groups:
                stop -= (stop - first) % page_groups
            runs.append(range(first, stop))
            first = stop
        return Panels(runs, max(int(cell_starts[run.stop] - cell_starts[run.start]) for run in runs), slots)
