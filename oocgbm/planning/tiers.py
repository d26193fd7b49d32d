"""Decides which bins and which row state stay in each tier of memory: first what saves the most traffic."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.streaming.plan import COPIED_BINS, TablePlan, Tier, strip_bytes

# The driver hands out GPU memory in pieces of this size. Smaller allocations share one.
_GPU_GRANULE = 2 << 20

# Every scan reads these arrays. The others are needed once a tree.
_HOT_ARRAYS = ("nodes", "gradients", COPIED_BINS)


class _Items(NamedTuple):
    tiers: np.ndarray
    sizes: np.ndarray


def fill_tiers(
    tables: Sequence[TablePlan], device_room: int, host_room: int, on_gpu: bool, scans_rarely: bool
) -> tuple[int, int]:
    """Moves the tables' shelves and arrays up from disk. Returns the bytes put on the device and on the host."""
    hot: list[_Items] = []
    cold: list[_Items] = []
    # With a working set, the training table is needed least: its sample and the validation sets come first.
    for table in reversed(tables) if scans_rarely else tables:
        for name, tiers in table.array_tiers.items():
            items = _Items(tiers, np.array(table.span_rows) * table.shape.arrays[name])
            (hot if name in _HOT_ARRAYS or scans_rarely else cold).append(items)
    stored = [
        table
        for table in (reversed(tables) if scans_rarely else tables)
        if table.shape.row_bytes and table.shape.is_cached
    ]
    bins = [_Items(table.shelf_tiers.reshape(-1), _shelf_sizes(table, on_gpu)) for table in stored]

    # On disk, row state would be written as well as read, so it goes first where that is the alternative.
    state_first = hot + cold + bins
    cold_is_small = sum(items.sizes.sum() for items in cold) <= device_room // 16
    on_device = on_host = 0
    for items in state_first if cold_is_small or not on_gpu else hot + bins + cold:
        on_device += _spread(items, Tier.DEVICE, device_room - on_device)
    for items in state_first:
        on_host += _spread(items, Tier.HOST, host_room - on_host)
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


def _spread(items: _Items, tier: Tier, room: int) -> int:
    """Moves items from disk to `tier` until `room` is used, and returns their size.

    They are spread evenly, so that during a scan every tier has work all the time.
    """
    waiting = np.flatnonzero(items.tiers == Tier.DISK)
    if room <= 0 or len(waiting) == 0:
        return 0
    total, seen, taken = int(items.sizes[waiting].sum()), 0, 0
    for index, size in zip(waiting.tolist(), items.sizes[waiting].tolist(), strict=True):
        seen += size
        if (taken + size) * total <= seen * room:
            items.tiers[index] = tier
            taken += size
    return taken
