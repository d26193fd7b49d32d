"""Shelves, and how those of one plan are made from those of the plan before without reading the store again.

Other parameters mean other working buffers, and so other shelves in each tier, or shelves of another shape.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.runtime import progress
from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import Tier
from oocgbm.streaming.reader import Strips
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer
from oocgbm_storage import Store

# The driver rounds an allocation up by less than this.
_GPU_MARGIN = 4 << 20


class Shelf(NamedTuple):
    blocks: range
    groups: range
    tier: Tier

    def strips(self, store: Store) -> Strips:
        return Strips(store, self.blocks, np.arange(self.groups.start, self.groups.stop))

    def is_in_gpu(self, device: Device) -> bool:
        return self.tier == Tier.DEVICE and not device.is_host


def reshelve(
    store: Store, device: Device, old: dict[Shelf, Buffer], wanted: Sequence[Shelf], spare: Mapping[Tier, int]
) -> Iterator[tuple[Shelf, Buffer]]:
    """Those of `wanted` that can be copied from `old`, which is emptied on the way.

    No tier grows by more than its `spare` bytes at any moment. A shelf for which that leaves no room is passed over.
    """
    room, shelves = dict(spare), list(old)
    sources = _sources(shelves, wanted)
    last_use = {source: shelf for shelf, own in sources.items() for source in own}
    for source in old.keys() - last_use.keys():
        room[source.tier] += old.pop(source).nbytes
    for shelf, own in sources.items():
        progress.beat()
        size = int(shelf.strips(store).bounds[-1])
        if size <= room[shelf.tier] and not (shelf.is_in_gpu(device) and size + _GPU_MARGIN > device.free_bytes()):
            room[shelf.tier] -= size
            yield shelf, _assemble(store, device, shelf, {source: old[source] for source in own})
        for source in own:
            if last_use[source] == shelf:
                room[source.tier] += old.pop(source).nbytes


def _sources(old: Sequence[Shelf], wanted: Sequence[Shelf]) -> dict[Shelf, list[Shelf]]:
    """For each wanted shelf that the old ones cover whole, those that it overlaps."""
    if not old:
        return {}
    starts = np.array([(shelf.blocks.start, shelf.groups.start) for shelf in old])
    stops = np.array([(shelf.blocks.stop, shelf.groups.stop) for shelf in old])
    sources = {}
    for shelf in wanted:
        blocks, groups, _ = shelf
        sides = np.minimum(stops, (blocks.stop, groups.stop)) - np.maximum(starts, (blocks.start, groups.start))
        areas = np.maximum(sides, 0).prod(axis=1)
        if areas.sum() == len(blocks) * len(groups):
            sources[shelf] = [old[index] for index in np.flatnonzero(areas).tolist()]
    return sources


def _assemble(store: Store, device: Device, shelf: Shelf, sources: Mapping[Shelf, Buffer]) -> Buffer:
    size, to_gpu = int(shelf.strips(store).bounds[-1]), shelf.is_in_gpu(device)
    target = device.empty(size, np.uint8) if to_gpu else host_memory.allocate_pinned(device, size)
    try:
        for source, buffer in sources.items():
            for place, origin, count in _shared_bytes(store, shelf, source):
                into, part = target[place : place + count], buffer[origin : origin + count]
                if to_gpu == source.is_in_gpu(device):
                    into[...] = part
                else:
                    (device.upload if to_gpu else device.download)(into, part)
    finally:
        device.synchronize()  # before either side can be dropped
    return target


def _shared_bytes(store: Store, *pair: Shelf) -> list[list[int]]:
    """For each stretch that two shelves share: where it starts in the first and in the second, and its size."""
    blocks, groups = (
        range(max(side.start for side in sides), min(side.stop for side in sides))
        for sides in zip(*(shelf[:2] for shelf in pair), strict=True)
    )
    shared = Shelf(blocks, groups, Tier.HOST).strips(store)
    starts = []
    for shelf in pair:
        strips = shelf.strips(store)
        first_row = strips.row_starts[blocks.start - shelf.blocks.start]
        starts.append(strips.bounds[shared.groups - shelf.groups.start] + first_row * shared.widths)
    if pair[0].blocks == pair[1].blocks:
        return [[int(starts[0][0]), int(starts[1][0]), int(shared.bounds[-1])]]
    return np.column_stack([*starts, shared.row_starts[-1] * shared.widths]).tolist()
