"""What a run keeps where: the planner's question and its answer."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

STRIP_ALIGNMENT = 4096
"""Strips start on this boundary in memory, so that a direct read can go straight into them."""


def strip_bytes(rows: int, widths: np.ndarray) -> np.ndarray:
    """The room that strips of these group widths take in memory."""
    return -(-rows * widths.astype(np.int64) // STRIP_ALIGNMENT) * STRIP_ALIGNMENT


class Tier(IntEnum):
    DEVICE = 0
    """Where the kernels run: GPU memory, or RAM when training on the CPU."""
    HOST = 1
    """Pinned RAM beside a GPU."""
    DISK = 2


@dataclass(frozen=True, eq=False)
class TableShape:
    block_starts: np.ndarray
    group_widths: np.ndarray
    state_bytes: dict[str, int]
    """Bytes per row of each array of row state."""

    @property
    def rows(self) -> int:
        return int(self.block_starts[-1])

    @cached_property
    def block_rows(self) -> int:
        return int(np.diff(self.block_starts).max())

    @cached_property
    def row_bytes(self) -> int:
        return int(self.group_widths.sum())

    @cached_property
    def block_strip_bytes(self) -> int:
        """The least that can be read and checked."""
        return int(strip_bytes(self.block_rows, self.group_widths).max())


@dataclass(frozen=True, eq=False)
class Job:
    tables: tuple[TableShape, ...]
    """The training data, then the validation sets."""
    cell_starts: np.ndarray
    """Where each group's cells start in a histogram, and then its length."""
    bands: int
    layout_bytes: int
    has_16_bit_bins: bool
    trees: int
    """Per round."""
    leaves: int


@dataclass(frozen=True)
class Budgets:
    gpu_bytes: int | None
    """None when training on the CPU."""
    host_bytes: int
    threads: int
    row_list_bytes: int


@dataclass(frozen=True, eq=False)
class TablePlan:
    """Rows are worked on a *span* of row blocks at a time, and bins a *page* of one span's groups at a time.

    A *shelf* is one span by one run of `shelf_groups` groups, and lives in one tier.
    """

    shape: TableShape
    span_blocks: np.ndarray
    """The first row block of each span, and then the number of blocks."""
    page_groups: int
    shelf_groups: int
    shelf_tiers: np.ndarray
    """Tier [spans, shelves of a span]."""
    state_tiers: dict[str, np.ndarray]
    """Tier [spans] for each array of row state."""

    @cached_property
    def span_starts(self) -> np.ndarray:
        return self.shape.block_starts[self.span_blocks]

    @cached_property
    def span_rows(self) -> list[int]:
        return np.diff(self.span_starts).tolist()

    def bin_bytes(self, tier: Tier) -> int:
        widths = self.shape.group_widths.astype(np.int64)
        shelf_widths = np.add.reduceat(widths, np.arange(0, len(widths), self.shelf_groups))
        return int(np.outer(self.span_rows, shelf_widths)[self.shelf_tiers == tier].sum())

    def state_bytes(self, tier: Tier, name: str | None = None) -> int:
        rows = np.array(self.span_rows)
        names = self.state_tiers if name is None else [name]
        return sum(int(rows[self.state_tiers[name] == tier].sum()) * self.shape.state_bytes[name] for name in names)


@dataclass(frozen=True, eq=False)
class Plan:
    tables: tuple[TablePlan, ...]
    trees_at_once: int
    """How many trees of a round share each scan."""
    panels: tuple[range, ...]
    """Runs of groups whose histograms are held together."""
    panel_cells: int
    histogram_slots: int
    """How many nodes have a histogram at a time."""
    ring_slots: int
    """How many pages can be on their way to the kernels; 0 if every bin is resident."""
    page_bytes: int
    readers: int
    read_bytes: int
    """The most that a reader takes at once."""
    metric_bytes: int
    device_bytes: int
    """All that the run holds in `Tier.DEVICE`."""
    host_bytes: int
    """All that it holds in RAM."""

    def keeps_parents(self, trees: int, leaves: int) -> bool:
        """Whether there is room for every open node's whole histogram, so that siblings can be subtracted."""
        return len(self.panels) == 1 and self.histogram_slots >= trees * leaves
