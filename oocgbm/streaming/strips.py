"""Where a store's strips lie once they are in memory, and their checksums there.

Only a checksum can reveal a damaged bin. A histogram's totals cannot, since the row merely moves to another bin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from oocgbm.streaming.plan import strip_bytes
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.records import LEAST_CHECKSUM_BYTES, Buffer
from oocgbm_storage import Store


@dataclass(frozen=True, eq=False)
class Strips:
    """Some groups of consecutive blocks of a store. In memory, each group's strip follows the one before."""

    store: Store
    blocks: range
    groups: np.ndarray

    @cached_property
    def widths(self) -> np.ndarray:
        return self.store.features.group_widths[self.groups].astype(np.int64)

    @cached_property
    def row_starts(self) -> np.ndarray:
        """Where each block starts, in rows from the start of the first block. A last entry is the total of rows."""
        starts = self.store.block_starts[self.blocks.start : self.blocks.stop + 1]
        return starts - starts[0]

    @cached_property
    def nbytes(self) -> int:
        return int(self.row_starts[-1] * self.widths.sum())

    @cached_property
    def bounds(self) -> np.ndarray:
        """The byte offset of each strip in memory. A last entry is the size of all the strips, padding included."""
        return np.concatenate([[0], np.cumsum(strip_bytes(int(self.row_starts[-1]), self.widths))])

    def byte_ranges(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start and size in bytes of each block's part of each strip, as two arrays [blocks, groups].

        The store has a checksum for each such part. `starts` gives the offset of each strip in its buffer.
        """
        rows = self.row_starts[:, None]
        return starts + rows[:-1] * self.widths, (rows[1:] - rows[:-1]) * self.widths

    def checksums(self) -> np.ndarray:
        return np.stack([self.store.strip_checksums(block)[self.groups] for block in self.blocks])

    def first_difference(self, found: np.ndarray) -> list[int]:
        """Returns the indices in `blocks` and `groups` of the first wrong checksum in `found`, or [] if all match."""
        return np.argwhere(found.reshape(len(self.blocks), -1) != self.checksums())[:1].reshape(-1).tolist()

    def describe(self, index: int, position: int) -> str:
        """Returns "group G of the tile PATH" for `blocks[index]` and `groups[position]`, for an error message."""
        group = int(self.groups[position])
        return f"group {group} of the tile {self.store.tile_path(self.blocks[index], group)}"


def runs_of(groups: np.ndarray, *labels: np.ndarray) -> Iterator[slice]:
    """Cuts `groups` into slices of consecutive numbers, and also cuts wherever an array of `labels` changes value."""
    if len(groups) == 1:
        return iter([slice(0, 1)])
    breaks = groups[1:] != groups[:-1] + 1
    for label in labels:
        breaks |= label[1:] != label[:-1]
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(groups)]
    return map(slice, edges[:-1], edges[1:])


def checksums_of(device: Device, buffers: Sequence[tuple[Strips, Buffer]], threads: int) -> list[np.ndarray]:
    """Returns each buffer's checksums, one per block and group. A GPU hashes its own buffers, except tiny strips."""
    found = [np.empty(len(strips.blocks) * len(strips.groups), np.uint64) for strips, _ in buffers]
    in_ram = []
    for checksums, (strips, buffer) in zip(found, buffers, strict=True):
        starts, sizes = (table.reshape(-1) for table in strips.byte_ranges(strips.bounds[:-1]))
        on_gpu = (sizes >= LEAST_CHECKSUM_BYTES) & (not isinstance(buffer, np.ndarray))
        if on_gpu.any():
            checksums[on_gpu] = device.kernels.checksum_strips(buffer, starts[on_gpu], sizes[on_gpu])
        for index in np.flatnonzero(~on_gpu).tolist():
            content = buffer[starts[index] : starts[index] + sizes[index]]
            in_ram.append((checksums, index, content if isinstance(content, np.ndarray) else device.get(content)))

    def hash_in_ram(start: int, stop: int) -> None:
        for checksums, index, content in in_ram[start:stop]:
            checksums[index] = xxhash.xxh3_64(content.data).intdigest()

    if in_ram:
        run_ranges(threads, len(in_ram), sum(len(content) for *_, content in in_ram) // len(in_ram) // 16, hash_in_ram)
    return found
