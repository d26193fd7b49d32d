"""The memory plan, which says what a run keeps where. The planner makes a `Plan` from a `Job` and `Budgets`."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm.streaming.places import WORD_BYTES, Places
from oocgbm_kernels.records import CELL_BYTES

COPIED_BINS = "copied bins"
"""The name of the `RowArray` with the bins of a working set, or of the features that look-ahead guesses with."""

STRIP_ALIGNMENT = 4096
"""In memory a strip starts on a multiple of this many bytes."""

_OPENING_BYTES_PER_FEATURE, _MOST_OPENING_BYTES = 40, 16 << 20

LOAD_TABLE_BYTES = 40
"""The bytes on the device of the tables that describe a load, for each of its chunks."""

REMEMBERED_BYTES = 112
"""The bytes of RAM for each chunk of a load that is kept from one scan to the next."""

GPU_GRANULE = 2 << 20
"""The driver hands out GPU memory in units of this size. Smaller allocations share one."""


def strip_bytes(rows: int, widths: np.ndarray) -> np.ndarray:
    """Returns the bytes that a strip of `rows` rows takes in memory, padded, for each of `widths` (bytes per row)."""
    return -(-rows * widths.astype(np.int64) // STRIP_ALIGNMENT) * STRIP_ALIGNMENT


def allocated_bytes(sizes: np.ndarray | int) -> np.ndarray:
    """Returns the GPU memory that buffers of these `sizes` really take."""
    sharing = np.maximum(GPU_GRANULE // sizes, 1)
    return np.where(sizes < GPU_GRANULE, GPU_GRANULE // sharing, -(-sizes // GPU_GRANULE) * GPU_GRANULE)


def chunks_in_load(load_bytes: int) -> int:
    """Returns the most chunks in a load of `load_bytes`. Their tables then fit a GPU's pool of small buffers."""
    return min(max(load_bytes // 256, 256), 10_000)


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
    places: Places
    """The features of the store that the run scans, and may keep in memory. A table of only copied bins has none."""
    state_bytes: dict[str, int]
    """The bytes per row of each array of row state, by name."""
    grows_trees: bool
    dense_bytes: int = 0
    """The bytes of the chunks that hold the dense features of `places`, in the live blocks."""
    entry_bytes: int = 0
    """The same for the sparse features."""
    chunks: int = 0
    """The number of all those chunks."""
    largest_chunk: int = 0
    """The bytes of the largest chunk in the live blocks, of any feature."""
    copied_widths: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    copied_entry_bytes: int = 0
    """The bytes that the copy's entries of sparse features are expected to take."""
    is_cached: bool = True
    """Whether the plan may keep the bins in memory. It is False for bins that are read only once."""
    keeps_pages: bool = True
    """Whether the dense bins on the device are kept packed. Otherwise they are chunks, and packed for each tree."""

    @property
    def group_widths(self) -> np.ndarray:
        return self.places.group_widths

    @property
    def has_copies(self) -> bool:
        return len(self.copied_widths) + self.copied_entry_bytes > 0

    @property
    def stored_bytes(self) -> int:
        """The bytes that the table's bins take in the store's files, and so the cost of reading them all."""
        return self.dense_bytes + self.entry_bytes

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
        """The bytes that all the table's bins take in pages, without padding."""
        return self.rows * self.row_bytes + self.entry_bytes

    @cached_property
    def arrays(self) -> dict[str, int]:
        """The bytes per row of each `RowArray`, by name: the row state, and the copied bins if there are any."""
        copied = len(self.copied_widths) * int(self.copied_widths.max(initial=0))
        return self.state_bytes | ({COPIED_BINS: copied} if copied else {})

    @cached_property
    def block_strip_bytes(self) -> int:
        """The bytes of the largest strip of a single block, padding included. A page must hold at least this much."""
        return int(strip_bytes(self.block_rows, np.array(self.widest_group)))

    @cached_property
    def widest_group(self) -> int:
        """The most bytes of a row in any strip. Sparse features are packed into strips of one word, to split rows."""
        return int(np.concatenate([self.group_widths, self.copied_widths]).max(initial=WORD_BYTES))


@dataclass(frozen=True, eq=False)
class Job:
    """The sizes of a run's tables, histograms and trees, from which the planner works out the memory needed."""

    tables: tuple[TableShape, ...]
    """The training data, then the validation sets, then the working set of rows if there is one."""
    cell_starts: np.ndarray
    """The index of each group's first cell in a histogram. A last entry is the total of cells."""
    copied_cell_starts: np.ndarray | None
    """The same for the features of a working set or of look-ahead, or None if the run has neither."""
    group_cells: int
    """The most cells that one group can have in a histogram, of any choice of features."""
    bands: int
    layout_bytes: int
    feature_bytes: int
    """The RAM that the features' names, statistics and edges take."""
    most_bins: int
    """The most bins of any feature."""
    trees: int
    """How many trees a round grows, over all its models."""
    leaves: int
    survey_slots: int
    """The histograms needed to search a grown tree's nodes in one scan (`scan.survey`), or 0 if never done."""
    scans_rarely: bool
    """Whether trees grow on a working set, so that the store is scanned only to refresh that."""
    tree_share: float = 1
    """If below 1, each batch of trees scans only this share of the features: those that `feature_fraction` draws."""
    most_trees: int | None = None
    """The most trees that should share a scan."""
    sort_bytes: int = 0
    """The room that a GPU should keep for sorting scores, or 0 if no metric sorts them."""

    @property
    def narrows(self) -> bool:
        return self.tree_share < 1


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
    is_warm: bool = False
    """Whether an earlier run has left bins in memory."""
    has_pages: bool = False
    """Whether it has left pages of the training data on the device."""
    largest_buffer: int = sys.maxsize
    """The most bytes that the device allows in one buffer."""

    @property
    def device_bytes(self) -> int:
        return self.host_bytes if self.gpu_bytes is None else self.gpu_bytes


@dataclass(frozen=True, eq=False)
class TablePlan:
    """How one table is cut up, and in which tier each part lives.

    A *span* is the consecutive blocks that are worked on together, and a *page* holds up to `page_groups` groups of one
    span. A *shelf* of pages is `shelf_groups` groups of one span. The bins that are in no such shelf stay chunks.
    """

    shape: TableShape
    span_blocks: list[range]
    page_groups: int
    copied_page_groups: int
    shelf_groups: int
    has_pages: np.ndarray
    """Whether each shelf is kept on the device, as an array [spans, shelves of a span]."""
    array_tiers: dict[str, np.ndarray]
    """For each `RowArray` in `shape.arrays`, by name: the `Tier` of each of its spans."""
    chunk_bytes: dict[Tier, int] = field(default_factory=lambda: dict.fromkeys(Tier, 0))
    """The bytes of chunks in each tier."""
    chunk_room: dict[Tier, int] = field(default_factory=lambda: dict.fromkeys((Tier.DEVICE, Tier.HOST), 0))
    """The memory that those chunks may take, with the rounding of their buffers."""
    mirrors_pages: bool = False
    """Whether RAM also keeps the chunks of the pages, so that a later run can have other pages without a read."""
    copied_entry_room: int = 0
    """The bytes on the device for the copy's entries. The rest go to the scratch file."""
    spare_bytes: int = 0
    """The bytes on the device that the cache may borrow while it loads."""

    @cached_property
    def spans(self) -> list[range]:
        """The range of row numbers of each span."""
        starts = self.shape.block_starts.tolist()
        return [range(starts[blocks.start], starts[blocks.stop]) for blocks in self.span_blocks]

    @cached_property
    def span_rows(self) -> list[int]:
        return [len(rows) for rows in self.spans]

    @property
    def packed_bytes(self) -> int:
        """The bytes of the shelves of pages, without padding."""
        widths = self.shape.group_widths.astype(np.int64)
        shelf_widths = np.add.reduceat(widths, np.arange(0, len(widths), self.shelf_groups))
        return int(np.outer(self.span_rows, shelf_widths)[self.has_pages].sum())

    def bin_bytes(self, tier: Tier) -> int:
        return self.chunk_bytes[tier] + (self.packed_bytes if tier == Tier.DEVICE else 0)

    def copied_bytes(self, tier: Tier) -> int:
        entries = {
            Tier.DEVICE: self.copied_entry_room,
            Tier.DISK: self.shape.copied_entry_bytes - self.copied_entry_room,
        }
        return self.array_bytes(tier, [COPIED_BINS]) + entries.get(tier, 0)

    @property
    def is_resident(self) -> bool:
        """Whether all the table's bins stay on the device."""
        return not (self.chunk_bytes[Tier.HOST] or self.chunk_bytes[Tier.DISK])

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
    """The buffers on the GPU that chunks are copied into."""
    pack_bytes: int
    """The size of the buffer on the device that pages are packed into."""
    remembered_bytes: int
    """The RAM for keeping the loads of a scan, so that they need not be planned again."""
    remembered_table_bytes: int
    """The room on the GPU for the tables of those loads."""
    readers: int
    metric_bytes: int
    """The RAM in which metrics are computed."""
    sort_bytes: int
    """The most that a GPU may allocate to sort scores. It also sorts in the histograms' buffer."""
    transfer_bytes: int
    """The size of the buffers through which row state passes from the device to RAM or disk, and back."""
    device_bytes: int
    """The most bytes that the run holds in `Tier.DEVICE`."""
    host_bytes: int
    """The most bytes that the run holds in RAM."""

    @property
    def most_opened_features(self) -> int:
        """The most features whose places a scanner may keep on the device, to steer a tree's first levels there.

        The tables come out of the planner's slack. Each model may have a scanner, and the store has two.
        """
        room = min(self.device_bytes // 64, _MOST_OPENING_BYTES)
        return room // (_OPENING_BYTES_PER_FEATURE * (self.job.trees + 2))

    def panels(self, cell_starts: np.ndarray, slots_per_tree: int, page_groups: int) -> Panels:
        """Cuts the groups, whose histograms start at `cell_starts`, into the widest panels that fit `histogram_bytes`.

        It makes room for `slots_per_tree` histograms for each tree of a batch, or fewer if one group's would not fit.
        A panel of over `page_groups` groups is cut down to whole pages, unless it is the last.
        """
        room = self.histogram_bytes // CELL_BYTES
        slots = min(self.trees_at_once * slots_per_tree, room // int(np.diff(cell_starts).max(initial=1)))
        runs, first, groups = [], 0, len(cell_starts) - 1
        while first < groups:
            stop = int(np.searchsorted(cell_starts, cell_starts[first] + room // slots, side="right")) - 1
            if stop < groups and stop - first > page_groups:
                stop -= (stop - first) % page_groups
            runs.append(range(first, stop))
            first = stop
        return Panels(
            runs, max(int(cell_starts[run.stop] - cell_starts[run.start]) for run in runs) if runs else 0, slots
        )
