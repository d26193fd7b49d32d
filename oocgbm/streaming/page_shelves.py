"""The bins of a store that stay on the device already packed, so that kernels use them where they lie."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.runtime import progress
from oocgbm.streaming.bins import BinPage
from oocgbm.streaming.plan import TablePlan, strip_bytes
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import put_extents
from oocgbm_kernels.records import Buffer
from oocgbm_storage import Store

# The driver rounds an allocation up by less than this.
_GPU_MARGIN = 4 << 20


class PageShelf(NamedTuple):
    """A run of groups of consecutive blocks. In its buffer, each group's strip follows the one before."""

    blocks: range
    groups: range


class PageShelves:
    """A store's shelves of packed strips on one device. Only a checksum can reveal a damaged bin, so each has some."""

    def __init__(self, store: Store, device: Device) -> None:
        self.store, self._device = store, device
        self.buffers: dict[PageShelf, Buffer] = {}
        self._features = np.empty(0, np.int64)
        self._checksums: dict[int, np.ndarray] = {}
        """By block, the checksum that each group's part of its strip had when it was packed."""
        self._extents: dict[PageShelf, Buffer] = {}
        """Each shelf's table for the checksum kernel. It is kept, so that a GPU that is full can still be checked."""

    def adopt(self, plan: TablePlan, spare_bytes: int) -> None:
        """Switches to the shelves of `plan`, copying bins from the old shelves where it can.

        The shelves take at most `spare_bytes` more at any moment. A shelf for which that leaves no room stays missing.
        """
        places, step = plan.shape.places, plan.shelf_groups
        if not np.array_equal(places.features, self._features):
            self.buffers, self._checksums = {}, {}
        self._places, self._features, groups = places, places.features, range(len(places.group_widths))
        self._spans = {
            PageShelf(plan.span_blocks[span], groups[index * step : (index + 1) * step]): span
            for span, index in np.argwhere(plan.has_pages).tolist()
        }
        old, self._extents = self.buffers, {}
        self.buffers = {shelf: old.pop(shelf) for shelf in self._spans if shelf in old}
        self._reshelve(old, spare_bytes)
        self.starts = np.full((len(plan.spans), len(groups)), -1)
        """The location of each [span, group] strip, or -1 if no shelf has it."""

    def clear(self) -> None:
        self.buffers, self._extents = {}, {}

    def missing(self) -> list[tuple[int, PageShelf]]:
        """Returns (span, shelf) for each of the plan's shelves that is not in memory."""
        return [(span, shelf) for shelf, span in self._spans.items() if shelf not in self.buffers]

    def size_of(self, shelf: PageShelf) -> int:
        return int(self._bounds(shelf)[-1])

    def page(self, shelf: PageShelf, buffer: Buffer, groups: np.ndarray) -> BinPage:
        """Returns a page of some `groups` of `shelf`, whose bins are or will be in `buffer`."""
        locations = self._device.locate(buffer, self._bounds(shelf)[groups - shelf.groups.start])
        return BinPage(self._device, locations, groups, int(self._row_starts(shelf)[-1]))

    def add(self, shelf: PageShelf, buffer: Buffer) -> None:
        """Takes the newly packed `buffer` of one of the plan's shelves."""
        for block, found in zip(shelf.blocks, self._checksum(shelf, buffer), strict=True):
            known = self._checksums.setdefault(block, np.zeros(len(self._places.group_widths), np.uint64))
            known[shelf.groups.start : shelf.groups.stop] = found
        self.buffers[shelf] = buffer

    def locate_all(self) -> None:
        """Enters the shelves in `starts`, so that pages are served from them."""
        for shelf, buffer in self.buffers.items():
            locations = self._device.locate(buffer, self._bounds(shelf)[:-1])
            self.starts[self._spans[shelf], shelf.groups.start : shelf.groups.stop] = locations
            self._extents_of(shelf, buffer)

    def drop_if_damaged(self, shelf: PageShelf) -> str | None:
        """Checksums `shelf`. If it has changed, drops it and returns a message."""
        expected = [self._checksums[block][shelf.groups.start : shelf.groups.stop] for block in shelf.blocks]
        for index, position in np.argwhere(self._checksum(shelf, self.buffers[shelf]) != expected).tolist():
            del self.buffers[shelf], self._extents[shelf]
            block, feature = shelf.blocks[index], self._places.contents(np.array([shelf.groups[position]])).features[:1]
            chunk = self.store.describe_chunk(block, int(self.store.find_chunks(block, feature).chunks[0]))
            return (
                f"{chunk}, or a chunk packed with it, has changed in {'RAM' if self._device.is_host else 'GPU memory'}"
            )
        return None

    def _widths(self, shelf: PageShelf) -> np.ndarray:
        return self._places.group_widths[shelf.groups.start : shelf.groups.stop].astype(np.int64)

    def _row_starts(self, shelf: PageShelf) -> np.ndarray:
        starts = self.store.block_starts[shelf.blocks.start : shelf.blocks.stop + 1]
        return starts - starts[0]

    def _bounds(self, shelf: PageShelf) -> np.ndarray:
        """Returns the offset of each strip in the shelf's buffer, and then the buffer's size."""
        return np.concatenate([[0], np.cumsum(strip_bytes(int(self._row_starts(shelf)[-1]), self._widths(shelf)))])

    def _checksum(self, shelf: PageShelf, buffer: Buffer) -> np.ndarray:
        """Returns the checksum of each block's part of each strip, as [blocks, groups]."""
        found = self._device.kernels.checksum_ranges(self._extents_of(shelf, buffer))
        return self._device.get(found).reshape(len(shelf.blocks), -1)

    def _extents_of(self, shelf: PageShelf, buffer: Buffer) -> Buffer:
        if shelf not in self._extents:
            rows, widths = self._row_starts(shelf)[:, None], self._widths(shelf)
            starts, sizes = self._bounds(shelf)[:-1] + rows[:-1] * widths, np.diff(rows, axis=0) * widths
            self._extents[shelf] = put_extents(self._device, buffer, starts.ravel(), sizes.ravel())
        return self._extents[shelf]

    def _reshelve(self, old: dict[PageShelf, Buffer], room: int) -> None:
        """Builds each missing shelf that the buffers in `old` cover, while `room` bytes allow. It empties `old`."""
        device, sources = self._device, _sources(list(old), [shelf for _, shelf in self.missing()])
        last_use = {source: shelf for shelf, overlapping in sources.items() for source in overlapping}
        for source in old.keys() - last_use.keys():
            room += old.pop(source).nbytes
        for shelf, overlapping in sources.items():
            progress.beat()
            size = self.size_of(shelf)
            if size <= room and (device.is_host or size + _GPU_MARGIN <= device.free_bytes()):
                room, target = room - size, device.empty(size, np.uint8)
                try:
                    for source in overlapping:
                        for place, origin, count in self._shared_bytes(shelf, source):
                            target[place : place + count] = old[source][origin : origin + count]
                finally:
                    device.synchronize()  # The copies must end before either side can be dropped.
                self.buffers[shelf] = target
            for source in overlapping:
                if last_use[source] == shelf:
                    room += old.pop(source).nbytes

    def _shared_bytes(self, *pair: PageShelf) -> Iterator[list[int]]:
        """Yields [offset in the first, offset in the second, size] for each strip's bytes that both shelves hold."""
        shared = PageShelf(
            *(
                range(max(side.start for side in sides), min(side.stop for side in sides))
                for sides in zip(*pair, strict=True)
            )
        )
        widths, starts = self._widths(shared), []
        for shelf in pair:
            first_row = self._row_starts(shelf)[shared.blocks.start - shelf.blocks.start]
            starts.append(self._bounds(shelf)[np.array(shared.groups) - shelf.groups.start] + first_row * widths)
        yield from np.column_stack([*starts, self._row_starts(shared)[-1] * widths]).tolist()


def _sources(old: Sequence[PageShelf], wanted: Sequence[PageShelf]) -> dict[PageShelf, list[PageShelf]]:
    """Maps each `wanted` shelf to the `old` shelves that overlap it. One that they do not fully cover is left out."""
    if not old:
        return {}
    starts = np.array([(shelf.blocks.start, shelf.groups.start) for shelf in old])
    stops = np.array([(shelf.blocks.stop, shelf.groups.stop) for shelf in old])
    sources = {}
    for shelf in wanted:
        blocks, groups = shelf
        sides = np.minimum(stops, (blocks.stop, groups.stop)) - np.maximum(starts, (blocks.start, groups.start))
        areas = np.maximum(sides, 0).prod(axis=1)
        if areas.sum() == len(blocks) * len(groups):
            sources[shelf] = [old[index] for index in np.flatnonzero(areas).tolist()]
    return sources
