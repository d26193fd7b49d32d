"""A *load* is the chunks that the pager brings to the device together, and the table by which a kernel finds them.

A scan asks for the same loads again and again, and planning one takes as long as moving it from RAM to a GPU. So a
`Load` holds all that can be worked out once, and nothing that changes while it moves.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm.streaming.chunk_shelves import ChunkShelves
from oocgbm.streaming.chunks import Chunks, runs_where
from oocgbm.streaming.plan import Tier
from oocgbm.streaming.reader import ReadJob
from oocgbm_kernels.records import EXTENT, Buffer

# Starting a copy to the GPU takes as long as copying this much. Smaller runs of chunks in RAM are gathered first.
_LEAST_COPY_BYTES, _FEW_COPIES = 1 << 18, 8
_NO_TABLE = np.empty(0, EXTENT)


class Load:
    """Chunks that are on the device together. Those not resident there pass through one buffer, which they must fit.

    In that buffer they lie back to back: first those from disk, and then those from RAM.
    """

    def __init__(
        self, chunks: Chunks, shelves: ChunkShelves, table: np.ndarray = _NO_TABLE, indices: np.ndarray | None = None
    ) -> None:
        """`table` has records whose "location" is to be that of a chunk: of `chunks[indices]`, or of each in turn."""
        tiers, numbers, places = shelves.find(chunks)
        on_disk, in_ram = np.flatnonzero(tiers == Tier.DISK), np.flatnonzero(tiers == Tier.HOST)
        self.shelves, self.from_disk, self.from_ram = shelves, chunks.take(on_disk), chunks.take(in_ram)
        self.addresses, self._shelf_numbers = places[in_ram], numbers[in_ram]
        """Where the chunks `from_ram` lie."""
        self.disk_bytes = self.from_disk.nbytes
        self.read_jobs: list[ReadJob] = []
        self.absent_bytes = self.disk_bytes + self.from_ram.nbytes
        places[on_disk], places[in_ram] = self.from_disk.offsets, self.disk_bytes + self.from_ram.offsets

        chosen = slice(len(table)) if indices is None else indices
        table["location"], is_absent = places[chosen], tiers[chosen] != Tier.DEVICE
        self.table, self._is_absent = table, True if is_absent.all() else is_absent
        """The table, in which a chunk that is not resident has only its offset in the buffer."""

    def write_table(self, buffer_location: int, target: np.ndarray) -> np.ndarray:
        """Writes the table for a buffer at `buffer_location` to the start of the bytes `target`, and returns it."""
        target[: self.table.nbytes] = self.table.reshape(-1).view(np.uint8)
        table = np.ndarray(self.table.shape, self.table.dtype, target)
        table["location"] += buffer_location * self._is_absent
        return table

    def write_extents(self, buffer_location: int, target: np.ndarray) -> np.ndarray:
        """Like `write_table`, for the EXTENT of each chunk in the buffer."""
        extents = np.ndarray(self._extents.shape, np.int64, target)
        extents[:] = self._extents
        extents[:, 0] += buffer_location
        return np.ndarray(len(extents), EXTENT, target)

    @cached_property
    def _extents(self) -> np.ndarray:
        sizes = np.concatenate([self.from_disk.sizes, self.from_ram.sizes])
        return np.column_stack([np.cumsum(sizes) - sizes, sizes])

    @cached_property
    def copies(self) -> list[tuple[int, int, int]] | None:
        """The (shelf, address, size) of each run of chunks in RAM, or None if there are too many to copy one by one."""
        addresses, numbers, sizes = self.addresses, self._shelf_numbers, self.from_ram.sizes
        adjoins = (addresses[1:] == (addresses + sizes)[:-1]) & (numbers[1:] == numbers[:-1])
        if np.count_nonzero(~adjoins) > max(self.from_ram.nbytes // _LEAST_COPY_BYTES, _FEW_COPIES):
            return None
        runs = runs_where(adjoins, len(sizes))
        return [(int(numbers[run.start]), int(addresses[run.start]), int(sizes[run].sum())) for run in runs]

    @property
    def staged_bytes(self) -> int:
        """The bytes that are read, or gathered from RAM, into a staging buffer first."""
        return self.absent_bytes if len(self.addresses) and self.copies is None else self.disk_bytes

    @cached_property
    def ram_checksum_total(self) -> int:
        return int(self.from_ram.checksums().sum())

    @cached_property
    def disk_checksums(self) -> np.ndarray:
        return self.from_disk.checksums()

    @cached_property
    def shelf_numbers(self) -> list[int]:
        """The shelves that the chunks from RAM lie in."""
        return np.flatnonzero(np.bincount(self._shelf_numbers)).tolist()


class Arrival(NamedTuple):
    """A load on the device. It is valid until the pager's next one is taken."""

    load: Load
    buffer: Buffer
    """The buffer with the chunks that were not resident, or None."""
    table: np.ndarray
    """The load's table, with the location of every chunk."""
    on_device: Buffer
    """The same table on the device."""
