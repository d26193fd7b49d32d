"""Reads and checks a zarr array of whole rows: a column such as the labels, or the index and padding of format 1."""

from collections.abc import Iterator

import numpy as np

from oocgbm_storage.checksums import READ_STEP_BYTES, RunningChecksum, read_checked, read_in_steps
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME, split_range
from oocgbm_storage.parts import ArrayEntry
from oocgbm_storage.retries import retried

# A read of this size is still in the processor's cache when it is checked.
_BATCH_BYTES = 1 << 20


class ArrayReader:
    """A thread-safe reader of one zarr array. It opens files only when needed, as a store may have many arrays."""

    def __init__(self, folder: StoreFolder, entry: ArrayEntry) -> None:
        self.layout = entry.layout
        self._folder = folder
        self._entry = entry
        self._checksums: np.ndarray | None = None
        self._padding_checked: set[tuple[int, int]] = set()

    def check_metadata(self) -> None:
        name = f"{self._entry.path}/{METADATA_NAME}"
        read_checked(self._folder, name, len(self.layout.zarr_metadata()), self._entry.metadata_checksum)

    def load_checksums(self) -> None:
        name, shape = f"{self._entry.path}/{CHECKSUMS_NAME}", (self.layout.blocks, self.layout.groups)
        content = read_checked(self._folder, name, 8 * shape[0] * shape[1], self._entry.strips_checksum)
        self._checksums = content.view("<u8").reshape(shape)

    def read_rows(self, start: int, out: np.ndarray) -> None:
        """Fill `out`, uint8 [rows, bytes per row], with a column's rows from `start` on."""
        for block, low, high in split_range(start, start + len(out), self.layout.block_rows):
            self.read_block(block, low % self.layout.block_rows, out[low - start : high - start])

    @retried
    def read_block(self, block: int, first_row: int, out: np.ndarray) -> None:
        """Check one block of a column, and fill `out` with that block's rows from `first_row` on."""
        layout, name, expected = self.layout, self.chunk_name(0, block), int(self.checksums(block)[0])
        size, running = layout.rows_in(block) * layout.width, RunningChecksum()
        step_rows = max(1, (2 * READ_STEP_BYTES if self._folder.is_remote else _BATCH_BYTES) // layout.width)
        with self._folder.reading(name, layout.chunk_bytes) as file:
            # No value depends on the padding, so no request to a server is spent on it.
            if not self._folder.is_remote:
                self.check_padding_once(file, 0, block)
            if out.size == size:
                file.read_into(0, [out.reshape(-1)])
                running.update(out.data)
            else:
                for index, buffer in enumerate(read_in_steps(file, 0, size, step_rows * layout.width)):
                    running.update(buffer.data)
                    _copy_overlap(out, first_row, index * step_rows, buffer.reshape(-1, layout.width))
        if running.intdigest() != expected:
            raise self._folder.damaged(name, "a checksum does not match")

    @retried
    def check_block(self, block: int) -> None:
        """Verify the size and padding of one file of a column, and its checksum too if `load_checksums` succeeded."""
        with self._folder.reading(self.chunk_name(0, block), self.layout.chunk_bytes) as file:
            self.check_padding_once(file, 0, block)
        if self._checksums is not None:
            self.read_block(block, 0, np.empty((0, self.layout.width), np.uint8))

    def checksums(self, block: int) -> np.ndarray:
        # Two threads may both load the checksums, which does no harm.
        if self._checksums is None:
            self.check_metadata()
            self.load_checksums()
        assert self._checksums is not None
        return self._checksums[block]

    def chunk_name(self, slab: int, block: int) -> str:
        return f"{self._entry.path}/{self.layout.chunk_key(slab, block)}"

    def check_padding_once(self, file: Readable, slab: int, block: int) -> None:
        """Check that the padding of `file`, past the last row or group, is all zeros, since no checksum covers it."""
        layout = self.layout
        used_bytes = layout.rows_in(block) * layout.width
        strips_end = len(layout.groups_in(slab)) * layout.strip_stride
        has_padding = used_bytes < layout.strip_stride or strips_end < layout.chunk_bytes
        if not has_padding or (slab, block) in self._padding_checked:
            return
        padding = _read_padding(file, used_bytes, layout.strip_stride, strips_end, layout.chunk_bytes)
        if any(buffer.any() for buffer in padding):
            raise self._folder.damaged(self.chunk_name(slab, block), "its padding is not all zeros")
        self._padding_checked.add((slab, block))


def _copy_overlap(out: np.ndarray, first_out_row: int, first_row: int, buffer: np.ndarray) -> None:
    shift = first_row - first_out_row
    buffer = buffer[max(-shift, 0) : max(len(out) - shift, 0)]
    out[max(shift, 0) :][: len(buffer)] = buffer


def _read_padding(file: Readable, used_bytes: int, stride: int, strips_end: int, size: int) -> Iterator[np.ndarray]:
    yield from read_in_steps(file, strips_end, size)
    if used_bytes == stride:
        return
    if stride <= _BATCH_BYTES // 16:
        for buffer in read_in_steps(file, 0, strips_end, _BATCH_BYTES // stride * stride):
            yield buffer.reshape(-1, stride)[:, used_bytes:]
    else:
        for start in range(0, strips_end, stride):
            yield from read_in_steps(file, start + used_bytes, start + stride)
