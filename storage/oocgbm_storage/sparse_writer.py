"""Sorts the entries of sparse features block by block, through the disk if need be, and has their tiles written."""

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from oocgbm_storage.bin_files import BinArray, Tile
from oocgbm_storage.fragments import Fragment
from oocgbm_storage.sparse_layout import SparsePlan
from oocgbm_storage.sparse_tile import least_keys, make_keys, merge_tile, sort_keys, write_tile
from oocgbm_storage.tile_output import TileOutput


class SparseWriter:
    """Writes the sparse features of a `BinWriter` of these `rows`, in about `memory` bytes.

    `fragments` take the entries of the blocks that other writers share, by each block's first row.
    """

    def __init__(self, output: TileOutput, rows: range, fragments: Mapping[int, Fragment], memory: int) -> None:
        self._output, self._rows, self._fragments = output, rows, fragments
        self._arrays = [array for array in output.files.arrays if isinstance(array.plan, SparsePlan)]
        self._open_blocks: dict[tuple[BinArray, int], _Block] = {}  # by array and the block's first row
        # Entries take twice their size while they are sorted.
        self._merging_bytes, self._free_bytes = memory // 4, memory * 3 // 8

    def close(self) -> None:
        while self._open_blocks:
            self._open_blocks.popitem()[1].fragment.discard()

    def add(self, block: range, features: np.ndarray, rows: np.ndarray, bins: np.ndarray) -> None:
        """Take some entries of `block`, in any order. Their `rows` count from its first."""
        keys, arrays = make_keys(features, rows, bins), self._arrays_of(block)
        for array in arrays:
            segment = array.segment
            own = keys if len(arrays) == 1 else keys[(features >= segment.start) & (features < segment.stop)]
            self._open(array, block).add(own)
        self._free_bytes -= keys.nbytes
        if self._free_bytes < 0:
            for waiting in self._open_blocks.values():
                self._free_bytes += waiting.held_bytes
                waiting.spill()

    def count(self, block: range, features: np.ndarray, rows: int) -> None:
        """Note that ascending `features` have all their entries in so many more rows, and write what that completes."""
        for array in self._arrays_of(block):
            if (cells := len(features[array.own(features)]) * rows) == 0:
                continue
            waiting = self._open(array, block)
            waiting.cells_left -= cells
            if waiting.cells_left == 0:
                self._free_bytes += waiting.held_bytes
                if block.start in self._fragments:
                    waiting.spill()
                else:
                    waiting.finish(self._output, self._merging_bytes)
                del self._open_blocks[array, block.start]

    def _arrays_of(self, block: range) -> list[BinArray]:
        return [array for array in self._arrays if array.has_row(block.start)]

    def _open(self, array: BinArray, block: range) -> "_Block":
        if (array, block.start) not in self._open_blocks:
            rows = min(block.stop, self._rows.stop) - max(block.start, self._rows.start)
            fragment = self._fragments.get(block.start) or Fragment(self._output.files.journal)
            self._open_blocks[array, block.start] = _Block(
                array, block.start, len(array.plan.features) * rows, fragment
            )
        return self._open_blocks[array, block.start]


class _Block:
    """Collects the entries of one array in the block that starts at `first_row`, in any order.

    They wait in memory until the caller has them spilled into `fragment`. The caller also counts down `cells_left`.
    """

    def __init__(self, array: BinArray, first_row: int, cells: int, fragment: Fragment) -> None:
        self.cells_left, self.held_bytes, self.fragment = cells, 0, fragment
        self._array, self._plan = array, cast(SparsePlan, array.plan)
        self._tiles = [array.tile(first_row, slab) for slab in range(self._plan.layout.slabs)]
        self._held: list[np.ndarray] = []

    def add(self, keys: np.ndarray) -> None:
        if len(keys):
            self._held.append(keys)
            self.held_bytes += keys.nbytes

    def spill(self) -> None:
        for tile, keys in self._take_held():
            if len(keys):
                self.fragment.add(tile, keys.nbytes, [[keys.view(np.uint8)]])

    def finish(self, output: TileOutput, memory: int) -> None:
        """Write and publish the block's tiles. A merge of spilled entries takes `memory` bytes."""
        if self.fragment.size == 0:
            for tile, keys in self._take_held():
                write_tile(output, tile, len(keys), [keys])
            return
        self.spill()
        for tile in self._tiles:
            merge_tile(output, tile, self.fragment.readers(tile), memory)
        self.fragment.discard()

    def _take_held(self) -> Iterator[tuple[Tile, np.ndarray]]:
        """Return each tile with its keys among those in memory, sorted."""
        keys = np.concatenate([np.empty(0, np.uint64), *self._held])
        self._held, self.held_bytes = [], 0
        sort_keys(keys)
        bundles = self._plan.bundles
        firsts = bundles.first_features[bundles.slab_starts[1:-1]] + self._array.segment.start
        return zip(self._tiles, np.split(keys, keys.searchsorted(least_keys(firsts))), strict=True)
