"""Writes the chunk files of one zarr array from ranges of rows and groups, without holding a whole tile in memory."""

import functools
from collections.abc import Callable

import numpy as np

from oocgbm_storage.checksums import RunningChecksum, checksum, text_checksum
from oocgbm_storage.files import OpenFile
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME, Layout, split_range
from oocgbm_storage.manifest import ArrayEntry
from oocgbm_storage.transaction import Transaction

# Rewriting this many bytes between two strips costs less than a system call for each strip.
_MOST_BRIDGED_BYTES = 8 << 10
_STAGING_BYTES = 1 << 20


class ChunkWriter:
    """Writes the chunk files of one array, and computes the checksum of each strip.

    `name_of(slab, block)` names a chunk's file, and `on_complete(slab, block)` is called once that file is full.
    """

    def __init__(
        self,
        folder: StoreFolder,
        layout: Layout,
        name_of: Callable[[int, int], str],
        on_complete: Callable[[int, int], None],
    ) -> None:
        self.layout = layout
        self.rows_written = np.zeros(layout.groups, np.int64)
        self.checksums = np.zeros((layout.blocks, layout.groups), "<u8")
        self._folder, self._name_of, self._on_complete = folder, name_of, on_complete
        self._running: dict[tuple[int, int], RunningChecksum] = {}  # of unfinished strips, by block and group

    def write(self, first_row: int, first_group: int, data: np.ndarray) -> None:
        for job in self.plan(first_row, first_group, data):
            job()

    def plan(self, first_row: int, first_group: int, data: np.ndarray) -> list[Callable[[], None]]:
        """Return a job for each chunk file that `data`, uint8 [groups, rows, width], touches when it is placed at
        `first_row` and `first_group`. Each job writes its file's part of `data`, and they may run in parallel."""
        layout = self.layout
        end_group, end_row = first_group + data.shape[0], first_row + data.shape[1]
        self.rows_written[first_group:end_group] = end_row
        jobs: list[Callable[[], None]] = []
        for slab, low, high in split_range(first_group, end_group, layout.tile_groups):
            rows_in_slab = int(self.rows_written[slab * layout.tile_groups :][: layout.tile_groups].min())
            for block, start, stop in split_range(first_row, end_row, layout.block_rows):
                share = data[low - first_group : high - first_group, start - first_row : stop - first_row]
                completes = rows_in_slab >= block * layout.block_rows + layout.rows_in(block)
                jobs.append(
                    functools.partial(self._write_chunk, block, low, start % layout.block_rows, share, completes)
                )
        return jobs

    def _write_chunk(self, block: int, first_group: int, row_in_block: int, share: np.ndarray, completes: bool) -> None:
        layout = self.layout
        slab, position = divmod(first_group, layout.tile_groups)
        if not share[0].flags.c_contiguous:
            share = np.ascontiguousarray(share)
        strips = share.reshape(len(share), -1)
        offset = position * layout.strip_stride + row_in_block * layout.width
        with self._folder.updating(self._name_of(slab, block), layout.chunk_bytes) as file:
            _write_strided(file, offset, layout.strip_stride, strips, keep_gaps=row_in_block > 0)
        ends_strips = row_in_block + share.shape[1] == layout.rows_in(block)
        if ends_strips and not row_in_block:  # A wide store has many small strips, for which the loop below is slow.
            self.checksums[block, first_group : first_group + len(strips)] = list(map(checksum, strips))
        else:
            for group, strip in enumerate(strips, first_group):
                running = self._running.pop((block, group)) if row_in_block else RunningChecksum()
                running.update(strip.data)
                if ends_strips:
                    self.checksums[block, group] = running.intdigest()
                else:
                    self._running[block, group] = running
        if completes:
            self._on_complete(slab, block)


class ArrayWriter(ChunkWriter):
    """Writes one zarr array, of bins or of a column, into a new folder of a store that a `Transaction` is changing."""

    def __init__(self, transaction: Transaction, kind: str, layout: Layout) -> None:
        self._transaction, self._path = transaction, transaction.new_part(kind)
        super().__init__(transaction.folder, layout, self.name_of, lambda *at: transaction.sync_soon(self.name_of(*at)))

    def finish(self) -> ArrayEntry:
        return finish_array(self._transaction, self._path, self.layout, self.checksums)

    def name_of(self, slab: int, block: int) -> str:
        return f"{self._path}/{self.layout.chunk_key(slab, block)}"


def finish_array(transaction: Transaction, path: str, layout: Layout, checksums: np.ndarray) -> ArrayEntry:
    """Write the zarr metadata and the strips' `checksums` in the array's folder `path`. Return its manifest entry."""
    files = {METADATA_NAME: layout.zarr_metadata(), CHECKSUMS_NAME: checksums.tobytes()}
    for name, content in files.items():
        if transaction.is_resumed and not transaction.folder.is_remote:  # An upload replaces a file.
            transaction.folder.discard(f"{path}/{name}")
        transaction.write(f"{path}/{name}", [content])
    return ArrayEntry(path, layout, *(text_checksum([content]) for content in files.values()))


def _write_strided(file: OpenFile, offset: int, stride: int, strips: np.ndarray, keep_gaps: bool) -> None:
    """Write strips[i] at offset + i * stride. The bytes between strips may be zeroed, unless `keep_gaps`."""
    count, length = strips.shape
    batch = _STAGING_BYTES // stride
    if length == stride and strips.flags.c_contiguous:
        file.write(offset, strips.reshape(-1))
    elif count == 1 or batch < 16 or stride - length > _MOST_BRIDGED_BYTES:
        for index, strip in enumerate(strips):
            file.write(offset + index * stride, strip)
    else:
        staging = np.zeros((min(batch, count), stride), np.uint8)
        for first in range(0, count, batch):
            some = strips[first : first + batch]
            buffer = staging.reshape(-1)[: (len(some) - 1) * stride + length]
            if keep_gaps:
                file.read_into(offset + first * stride, [buffer])
            staging[: len(some), :length] = some
            file.write(offset + first * stride, buffer)
