"""The chunks of a store that stay in memory as they are in its files. They serve any choice of features."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from oocgbm.streaming.chunks import Chunks
from oocgbm.streaming.plan import Tier
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import checksums_of
from oocgbm_kernels.records import Buffer

# The table for checking this many chunks is small beside any budget.
_CHECKED_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class ChunkShelf:
    """Some chunks that lie back to back in one buffer. They are all dense or all sparse."""

    chunks: Chunks
    tier: Tier
    buffer: Buffer


class ChunkShelves:
    """A store's shelves of chunks, on one device and in the RAM beside it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.replace([])

    def __iter__(self) -> Iterator[ChunkShelf]:
        return iter(self._shelves)

    def replace(self, shelves: Iterable[ChunkShelf]) -> None:
        """Makes `shelves` the only ones, and indexes their chunks."""
        self._shelves = list(shelves)
        # A last chunk that is never asked for, and is on disk, saves `find` a special case.
        ids = np.concatenate([*(shelf.chunks.ids for shelf in self._shelves), [np.iinfo(np.int64).max]])
        counts, order = [*(len(shelf.chunks.ids) for shelf in self._shelves), 1], np.argsort(ids, kind="stable")
        self._ids, self._numbers = ids[order], np.repeat(np.arange(len(counts), dtype=np.int32), counts)[order]
        self._places = np.concatenate([*map(self._places_in, self._shelves), [0]])[order]
        self._tiers = np.array([*(shelf.tier for shelf in self._shelves), Tier.DISK], np.uint8)

    def find(self, chunks: Chunks) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each chunk's tier, its shelf's number, and its location on the device or its address in RAM.

        An empty chunk counts as on the device.
        """
        indices = self._ids.searchsorted(chunks.ids)
        indices[self._ids[indices] != chunks.ids] = -1
        numbers = self._numbers[indices]
        return np.where(chunks.sizes > 0, self._tiers[numbers], Tier.DEVICE.value), numbers, self._places[indices]

    def in_ram(self, number: int, address: int, size: int) -> np.ndarray:
        """Returns the `size` bytes at `address`, which is in the shelf of this `number`."""
        buffer = self._shelves[number].buffer
        return buffer[address - buffer.ctypes.data :][:size]

    def drop_damaged(self, shelves: Sequence[ChunkShelf]) -> list[str]:
        """Checksums `shelves`. Drops each damaged one, and returns a message for it."""
        damage = {shelf: message for shelf in shelves if (message := self._find_damage(shelf))}
        if damage:
            self.replace(shelf for shelf in self._shelves if shelf not in damage)
        return list(damage.values())

    def diagnose(self, numbers: Sequence[int]) -> str:
        """Says why chunks from the shelves of these `numbers` reached the GPU damaged. Drops the damaged shelves."""
        shelves = [self._shelves[number] for number in numbers]
        sound = f"{shelves[0].chunks.describe(0)}, or a chunk after it, is sound in RAM, but reached the GPU damaged"
        return [*self.drop_damaged(shelves), sound][0]

    def _places_in(self, shelf: ChunkShelf) -> np.ndarray:
        if shelf.tier == Tier.DEVICE:
            return self._device.locate(shelf.buffer, shelf.chunks.offsets)
        return shelf.buffer.ctypes.data + shelf.chunks.offsets

    def _find_damage(self, shelf: ChunkShelf) -> str | None:
        device, chunks, offsets, expected = self._device, shelf.chunks, shelf.chunks.offsets, shelf.chunks.checksums()
        for first in range(0, len(offsets), _CHECKED_AT_ONCE):
            some = slice(first, first + _CHECKED_AT_ONCE)
            if shelf.tier == Tier.DEVICE:
                found = checksums_of(device, shelf.buffer, offsets[some], chunks.sizes[some])
            else:
                parts = map(slice, offsets[some], offsets[some] + chunks.sizes[some])
                found = np.array([xxhash.xxh3_64_intdigest(shelf.buffer[part].data) for part in parts], np.uint64)
            for index in np.flatnonzero(found != expected[some]).tolist():
                memory = "GPU memory" if shelf.tier == Tier.DEVICE and not device.is_host else "RAM"
                return f"{chunks.describe(first + index)} has changed in {memory}"
        return None
