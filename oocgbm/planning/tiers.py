"""Fills the memory that the working buffers leave with bins and row state, first those that save the most traffic."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from oocgbm.streaming.plan import COPIED_BINS, GPU_GRANULE, TablePlan, Tier, allocated_bytes, strip_bytes

# Every scan reads these arrays. The others are needed once a tree.
_HOT_ARRAYS = ("nodes", "gradients", COPIED_BINS)
# A chunk in memory is listed in the cache's index, and a sparse one in the kernels' tables too.
_BYTES_PER_CHUNK = 80
_SMALL_MIRROR_BYTES = 256 << 20
_GOLDEN_RATIO = (5**0.5 + 1) / 2

_Claim = Callable[[Tier, int], int]
"""A function that moves data from the disk to a tier, within the given bytes of room, and returns those it took."""


def fill_tiers(
    tables: Sequence[TablePlan],
    device_room: int,
    host_room: int,
    on_gpu: bool,
    scans_rarely: bool,
    may_page_state: bool,
    largest_buffer: int,
) -> tuple[tuple[TablePlan, ...], int, int]:
    """Put bins and row state on the device, then in RAM. Return the new plans, and the bytes put in each tier.

    With `may_page_state`, bins get the device before the row state that is needed only once a tree. On the device,
    each array of row state is one buffer, as are the copied entries, so none gets more than `largest_buffer` there.
    """

    def in_one_buffer(claim: _Claim) -> _Claim:
        return lambda tier, room: claim(tier, min(room, largest_buffer) if tier == Tier.DEVICE else room)

    placements = [_Placement(table, on_gpu) for table in tables]
    hot: list[_Claim] = []
    cold: list[_Claim] = []
    bins: list[_Claim] = []
    cold_bytes = 0
    # With a working set, the training table is needed least: its sample and the validation sets come first.
    for placement in reversed(placements) if scans_rarely else placements:
        table = placement.table
        for name, tiers in table.array_tiers.items():
            sizes, is_hot = np.array(table.span_rows) * table.shape.arrays[name], name in _HOT_ARRAYS or scans_rarely
            (hot if is_hot else cold).append(in_one_buffer(partial(_spread, tiers, sizes)))
            cold_bytes += 0 if is_hot else sizes.sum()
        hot.append(in_one_buffer(placement.claim_copied_entries))
        bins += [placement.claim_pages, placement.claim_chunks] if table.shape.is_cached else []

    # Row state on disk would be written as well as read, so it gets RAM before the bins do.
    state_first, on_device, on_host = hot + cold + bins, 0, 0
    for claim in state_first if cold_bytes <= device_room // 16 or not may_page_state else hot + bins + cold:
        on_device += claim(Tier.DEVICE, max(device_room - on_device, 0))
    for claim in state_first:
        on_host += claim(Tier.HOST, max(host_room - on_host, 0))
    for placement in placements:
        on_host += placement.claim_mirror(host_room - on_host)
    unused = max(device_room - on_device, 0) // len(tables)
    return tuple(placement.plan(unused) for placement in placements), on_device, on_host


class _Placement:
    """The tiers of one table's bins, while they are being chosen."""

    def __init__(self, table: TablePlan, on_gpu: bool) -> None:
        self.table, self._shape, self._on_gpu = table, table.shape, on_gpu
        self._chunk_bytes = {Tier.DEVICE: 0, Tier.HOST: 0, Tier.DISK: table.shape.stored_bytes}
        self._chunk_room = {Tier.DEVICE: 0, Tier.HOST: 0}
        self._entry_room, self._mirrors = 0, False

    def plan(self, unused_bytes: int) -> TablePlan:
        # The cache loads before the row state is allocated, and may borrow its room.
        spare_bytes = unused_bytes + self.table.array_bytes(Tier.DEVICE, self._shape.arrays)
        table = replace(
            self.table, chunk_bytes=self._chunk_bytes, chunk_room=self._chunk_room, mirrors_pages=self._mirrors
        )
        return replace(table, copied_entry_room=self._entry_room, spare_bytes=spare_bytes)

    def claim_copied_entries(self, tier: Tier, room: int) -> int:
        if tier != Tier.DEVICE:
            return 0
        self._entry_room = min(self._shape.copied_entry_bytes, room)
        return self._entry_room

    def claim_pages(self, tier: Tier, room: int) -> int:
        table, shape = self.table, self._shape
        if tier != Tier.DEVICE or not (shape.keeps_pages and shape.row_bytes):
            return 0
        firsts = np.arange(0, len(shape.group_widths), table.shelf_groups)
        by_rows = {
            rows: np.add.reduceat(strip_bytes(rows, shape.group_widths), firsts) for rows in set(table.span_rows)
        }
        sizes = np.concatenate([by_rows[rows] for rows in table.span_rows])
        tiers = np.full(len(sizes), Tier.DISK, np.uint8)
        taken = _spread(tiers, allocated_bytes(sizes) if self._on_gpu else sizes, tier, room)
        table.has_pages.reshape(-1)[:] = tiers == tier
        self._chunk_bytes[Tier.DISK] -= shape.dense_bytes * table.packed_bytes // (shape.rows * shape.row_bytes)
        return taken

    def claim_chunks(self, tier: Tier, room: int) -> int:
        shape, wanted = self._shape, self._chunk_bytes[Tier.DISK]
        if tier == Tier.DEVICE and shape.keeps_pages:
            wanted = shape.entry_bytes
        if not wanted:
            return 0
        rounding = wanted // 16 + min(2 * GPU_GRANULE, wanted // 4) if self._on_gpu and tier == Tier.DEVICE else 0
        needed = wanted + rounding + _BYTES_PER_CHUNK * shape.chunks * wanted // shape.stored_bytes
        taken = min(needed, room)
        self._chunk_bytes[tier], self._chunk_room[tier] = (
            wanted * taken // needed,
            (wanted + rounding) * taken // needed,
        )
        self._chunk_bytes[Tier.DISK] -= self._chunk_bytes[tier]
        return taken

    def claim_mirror(self, room: int) -> int:
        """Keep the chunks of the pages in RAM too, if the rest of the store is there and they add little to it."""
        shape, in_ram = self._shape, self._chunk_bytes[Tier.HOST]
        packed = shape.stored_bytes - in_ram
        needed = packed + _BYTES_PER_CHUNK * shape.chunks * packed // max(shape.stored_bytes, 1)
        is_rest_in_ram = in_ram and not (self._chunk_bytes[Tier.DEVICE] or self._chunk_bytes[Tier.DISK])
        if not is_rest_in_ram or needed > min(room, max(in_ram // 2, _SMALL_MIRROR_BYTES)):
            return 0
        self._mirrors, self._chunk_room[Tier.HOST] = True, shape.stored_bytes
        return needed


def _spread(tiers: np.ndarray, sizes: np.ndarray, tier: Tier, room: int) -> int:
    """Change entries of `tiers` from disk to `tier` while their `sizes` fit in `room`, and return the bytes moved.

    Entries are taken in an order that spreads any number of them evenly, so that during a scan every tier has work all
    the time. A run with a little less room takes a subset, and so finds its bins in the cache.
    """
    waiting, taken = np.flatnonzero(tiers == Tier.DISK), 0
    order = waiting[np.argsort(waiting * _GOLDEN_RATIO % 1)]
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if taken + size <= room:
            tiers[index] = tier
            taken += size
    return taken
