"""Reads the chunk files of one zarr array of a store (bins or a column), and verifies their checksums."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oocgbm_storage.checksums import READ_STEP_BYTES, RunningChecksum, checksum, read_checked, read_in_steps
from oocgbm_storage.files import MOST_BUFFERS
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME, split_range
from oocgbm_storage.parts import ArrayEntry
from oocgbm_storage.retries import retried

# Small strips are read together, up to a size that is still in the processor's cache when it is checked.
_BATCH_BYTES = 1 << 20
_WRONG_STRIP = "a checksum does not match"


class ArrayReader:
    """A thread-safe reader of one zarr array. It opens files only when needed, as a store may have many arrays."""

    def __init__(self, folder: StoreFolder, entry: ArrayEntry) -> None:
        self.layout = entry.layout
        self._folder = folder
        self._entry = entry
        self._checksums: np.ndarray | None = None
        # No value depends on the padding, so at a URL only `check_chunk` spends requests on reading it.
        self._reads_padding = not folder.is_remote
        self._padding_checked: set[tuple[int, int]] = set()

    def check_metadata(self) -> None:
        name = f"{self._entry.path}/{METADATA_NAME}"
        read_checked(self._folder, name, len(self.layout.zarr_metadata()), self._entry.metadata_checksum)

    def load_checksums(self) -> None:
        name, shape = f"{self._entry.path}/{CHECKSUMS_NAME}", (self.layout.blocks, self.layout.groups)
        content = read_checked(self._folder, name, 8 * shape[0] * shape[1], self._entry.strips_checksum)
        self._checksums = content.view("<u8").reshape(shape)

    @retried
    def read_strips(
        self, block: int, first_group: int, outs: Sequence[np.ndarray], direct: bool = False, check: bool = True
    ) -> None:
        layout = self.layout
        expected = self.checksums(block)
        batch = MOST_BUFFERS // 2
        if check and not self._folder.is_remote:
            batch = max(1, min(_BATCH_BYTES // layout.strip_stride, batch))
        gap_bytes = layout.strip_stride - layout.rows_in(block) * layout.width
        if self._folder.is_remote and gap_bytes > _BATCH_BYTES:
            batch = 1
        gap = np.empty(gap_bytes, np.uint8) if gap_bytes and batch > 1 else None
        for slab, start, stop in split_range(first_group, first_group + len(outs), layout.tile_groups):
            name = self.chunk_name(slab, block)
            with self._folder.reading(name, layout.chunk_bytes, direct=direct) as file:
                if self._reads_padding:
                    self.check_padding_once(file, slab, block)
                for group in range(start, stop, batch):
                    end = min(group + batch, stop)
                    strips = outs[group - first_group : end - first_group]
                    buffers = strips if gap is None else [buffer for strip in strips for buffer in (strip, gap)][:-1]
                    file.read_into(group % layout.tile_groups * layout.strip_stride, buffers)
                    if check and list(map(checksum, strips)) != expected[group:end].tolist():
                        raise self._folder.damaged(name, _WRONG_STRIP)

    @retried
    def stream_strip(self, block: int, group: int, take: Callable[[int, np.ndarray], object]) -> None:
        """Read the strip at `block` and `group` in steps, calling `take(first_row, data)` with each step's uint8 rows.

        `first_row` counts from the block's start. If the checksum is wrong at the end, `take` gets all the rows again.
        """
        layout = self.layout
        expected = int(self.checksums(block)[group])
        slab, position = divmod(group, layout.tile_groups)
        name, start = self.chunk_name(slab, block), position * layout.strip_stride
        step_rows = max(1, (2 * READ_STEP_BYTES if self._folder.is_remote else _BATCH_BYTES) // layout.width)
        running = RunningChecksum()
        with self._folder.reading(name, layout.chunk_bytes) as file:
            if self._reads_padding:
                self.check_padding_once(file, slab, block)
            buffers = read_in_steps(file, start, start + layout.rows_in(block) * layout.width, step_rows * layout.width)
            for index, buffer in enumerate(buffers):
                running.update(buffer.data)
                take(index * step_rows, buffer.reshape(-1, layout.width))
        if running.intdigest() != expected:
            raise self._folder.damaged(name, _WRONG_STRIP)

    def read_rows(self, start: int, out: np.ndarray) -> None:
        """Fill `out`, uint8 [rows, bytes per row], with a column array's rows from `start` on. It is not for bins."""
        layout = self.layout
        for block, low, high in split_range(start, start + len(out), layout.block_rows):
            if high - low == layout.rows_in(block):
                self.read_strips(block, 0, [out[low - start : high - start].reshape(-1)])
            else:
                wanted = out[low - start : high - start]
                self.stream_strip(block, 0, functools.partial(_copy_overlap, wanted, low % layout.block_rows))

    @retried
    def check_chunk(self, slab: int, block: int) -> None:
        """Verify the size and zero padding of one chunk file, and its checksums too if `load_checksums` succeeded."""
        layout = self.layout
        groups = layout.groups_in(slab)
        with self._folder.reading(self.chunk_name(slab, block), layout.chunk_bytes) as file:
            self.check_padding_once(file, slab, block)
        if self._checksums is None:
            return
        if layout.strip_stride > _BATCH_BYTES:
            for group in groups:
                self.stream_strip(block, group, lambda *_: None)
        else:
            batch = min(READ_STEP_BYTES // layout.strip_stride, len(groups))
            strips = list(np.empty((batch, layout.rows_in(block) * layout.width), np.uint8))
            for group in groups[::batch]:
                self.read_strips(block, group, strips[: groups.stop - group])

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
