"""Writes one tile of dense features, from rectangles of its features and rows."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from oocgbm_storage.bin_files import Tile
from oocgbm_storage.dense_layout import DenseLayout
from oocgbm_storage.fragments import Fragment, PatchReader
from oocgbm_storage.packing import paste_columns, write_steps
from oocgbm_storage.tile_output import TileOutput

# A tile is put together in steps that read about this much of each patch, if memory allows.
_USUAL_READ_BYTES = 2 << 20


def add_patch(fragment: Fragment, tile: Tile, first: int, rows: range, packed: np.ndarray) -> None:
    """Save the packed columns of the tile's features from its `first` on, in these `rows` of its block."""
    fragment.add(tile, packed.size, write_steps(packed), first, len(packed), rows.start, len(rows))


class DenseTileWriter:
    """Writes one dense tile, and publishes it when all its cells have come. Each feature's rows must come in order.

    Whole columns go straight into the file. Parts of columns wait in `buffer`, if the caller has set that, or else in a
    fragment, from which the columns are put together in `memory` bytes.
    """

    def __init__(self, output: TileOutput, tile: Tile, memory: int) -> None:
        self.tile, self.layout = tile, cast(DenseLayout, tile.array.plan.layout)
        self.shape = len(self.layout.features_in(tile.slab)), self.layout.column_bytes
        self.cells_left = self.shape[0] * self.layout.block_rows
        self.buffer: np.ndarray | None = None
        self.fragment = Fragment(output.files.journal)
        self._output, self._memory = output, memory
        self._checksums = np.zeros(len(tile.chunks), np.uint64)
        self._is_in_file = np.zeros(self.shape[0], bool)

    def goes_straight(self, features: int, rows: range) -> bool:
        """Return whether this many features in `rows` are whole chunks, which need not wait for other cells."""
        is_uncut = self.layout.features_per_checksum == 1 or features == self.shape[0]
        return is_uncut and len(rows) == self.layout.block_rows

    def add(self, first: int, rows: range, packed: np.ndarray) -> None:
        """Take the packed columns of the tile's features from its `first` on, in these `rows` of its block."""
        if self.goes_straight(len(packed), rows):
            self._write(first, packed)
        elif self.buffer is not None:
            paste_columns(self.buffer[first : first + len(packed)], packed, rows, self.layout.bits)
        else:
            add_patch(self.fragment, self.tile, first, rows, packed)
        self.cells_left -= len(packed) * len(rows)
        if self.cells_left == 0:
            self.finish(self.fragment.readers(self.tile))
            self.fragment.discard()

    def finish(self, patches: Sequence[PatchReader]) -> None:
        """Write the columns that are not yet in the file, from the buffer or else from `patches`, and publish it."""
        patches = sorted(patches, key=lambda reader: reader.patch.first_row)
        sharing = self.layout.features_per_checksum
        # Beside the columns lies one patch's part of them.
        longest = max((reader.patch.rows for reader in patches), default=0)
        room = self._memory * self.layout.block_rows // (self.layout.block_rows + longest)
        step = min(room, len(patches) * _USUAL_READ_BYTES) // (sharing * self.shape[1])
        step = max(step, 1) * sharing if self.buffer is None else self.shape[0]
        bounds = np.flatnonzero(np.diff(self._is_in_file, prepend=True, append=True))
        for start, stop in bounds.reshape(-1, 2).tolist():
            for first in range(start, stop, step):
                last = min(first + step, stop)
                columns = self._gather(patches, first, last) if self.buffer is None else self.buffer[first:last]
                self._write(first, columns)
                del columns  # The next step needs its memory.
        self._output.publish(self.tile, self._checksums)

    def _gather(self, patches: Sequence[PatchReader], first: int, stop: int) -> np.ndarray:
        columns = np.zeros((stop - first, self.shape[1]), np.uint8)
        for reader in patches:
            patch = reader.patch
            low, high = max(first, patch.first_feature), min(stop, patch.first_feature + patch.features)
            if low < high:
                packed = reader.read((high - low) * (patch.size // patch.features)).reshape(high - low, -1)
                rows = range(patch.first_row, patch.first_row + patch.rows)
                paste_columns(columns[low - first : high - first], packed, rows, self.layout.bits)
        return columns

    def _write(self, first: int, columns: np.ndarray) -> None:
        layout = self.layout
        checksums = layout.checksums_of(columns)
        self._checksums[first // layout.features_per_checksum :][: len(checksums)] = checksums
        with self._output.open(self.tile, layout.tile_bytes) as file:
            offset = first * layout.column_bytes
            for buffers in write_steps(columns):
                offset = file.write_all(offset, buffers)
        self._is_in_file[first : first + len(columns)] = True
