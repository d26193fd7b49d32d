"""Hands the packed columns of dense features to their tiles, and decides where the parts of columns wait."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from oocgbm_storage.bin_files import BinArray, Tile
from oocgbm_storage.dense_layout import DenseLayout
from oocgbm_storage.dense_tile import DenseTileWriter, add_patch
from oocgbm_storage.feature_runs import run_heads
from oocgbm_storage.fragments import Fragment
from oocgbm_storage.layout import TILE_BYTES, split_range
from oocgbm_storage.packing import bytes_of_rows
from oocgbm_storage.tile_output import TileOutput

# For less than this of each tile, threads spend longer passing the GIL around than they save.
_LEAST_THREADED_BYTES = 128 << 10

# The first of a tile's features, some rows of its block, and their packed columns.
_Rectangle = tuple[int, range, np.ndarray]


class DenseWriter:
    """Writes the dense features of a `BinWriter`, in about `memory` bytes.

    `fragments` take the rows of the blocks that other writers share, by each block's first row.
    """

    def __init__(self, output: TileOutput, fragments: Mapping[int, Fragment], threads: int, memory: int) -> None:
        self._output, self._files, self._fragments = output, output.files, fragments
        layouts = ((array, array.plan.layout) for array in self._files.arrays)
        self._arrays = {array: layout for array, layout in layouts if isinstance(layout, DenseLayout)}
        self._open_tiles: dict[Tile, DenseTileWriter] = {}
        # If a block does not fit, then the memory serves better for putting its tiles together in few, large reads.
        first_block = (layout for layout in self._arrays.values() if layout.first_row == 0)
        block_bytes = sum(layout.features * layout.column_bytes for layout in first_block)
        self._free_bytes = memory * 3 // 4 if block_bytes <= memory * 3 // 4 else 0
        threads = max(min(threads, (memory - self._free_bytes) // (TILE_BYTES // 2)), 1)
        self._thread_bytes = (memory - self._free_bytes) // threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-write") if threads > 1 else None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        while self._open_tiles:
            self._open_tiles.popitem()[1].fragment.discard()

    def add(self, rows: range, features: np.ndarray, packed: np.ndarray, bits: int) -> None:
        """Take the packed columns of ascending `features`, which all have `bits` bits, in `rows`."""
        shares: dict[Tile, tuple[range, list[_Rectangle]]] = {}
        for array in (array for array, layout in self._arrays.items() if layout.bits == bits):
            parts = [(block, part) for block, part in self._files.cut(rows) if array.has_row(block.start)]
            for slab, first, chosen in _slab_runs(array, features) if parts else ():
                for block, part in parts:
                    inner = range(part.start - block.start, part.stop - block.start)
                    rectangle = first, inner, packed[chosen, bytes_of_rows(part, bits, rows.start)]
                    shares.setdefault(array.tile(block.start, slab), (block, []))[1].append(rectangle)
        jobs = [functools.partial(_add_each, self._open(tile, *share), share[1]) for tile, share in shares.items()]
        is_large = len(jobs) > 1 and packed.size >= len(jobs) * _LEAST_THREADED_BYTES
        for _ in (self._pool.map if self._pool and is_large else map)(operator.call, jobs):
            pass
        for tile in shares:
            if tile in self._open_tiles and self._open_tiles[tile].cells_left == 0:
                buffer = self._open_tiles.pop(tile).buffer
                self._free_bytes += 0 if buffer is None else buffer.size

    def _open(self, tile: Tile, block: range, rectangles: Sequence[_Rectangle]) -> Callable[..., None]:
        """Return the function that takes these `rectangles` of a tile. They wait in memory if the tile fits there."""
        if block.start in self._fragments:
            return functools.partial(add_patch, self._fragments[block.start], tile)
        if tile not in self._open_tiles:
            self._open_tiles[tile] = DenseTileWriter(self._output, tile, self._thread_bytes)
        writer = self._open_tiles[tile]
        size = writer.shape[0] * writer.shape[1]
        must_wait = not all(writer.goes_straight(len(packed), rows) for _, rows, packed in rectangles)
        if must_wait and writer.buffer is None and writer.fragment.size == 0 and size <= self._free_bytes:
            writer.buffer = np.zeros(writer.shape, np.uint8)
            self._free_bytes -= size
        return writer.add


def _slab_runs(array: BinArray, features: np.ndarray) -> Iterator[tuple[int, int, slice]]:
    """Yield the runs of `features` that are neighbours in a slab of a dense array.

    Each is given as the slab, the place of the run's first feature in it, and the run as a slice of `features`.
    """
    own = array.own(features)
    positions = array.plan.features.searchsorted(features[own] - array.segment.start)
    tile_features = cast(DenseLayout, array.plan.layout).tile_features
    heads = run_heads(positions - np.arange(len(positions))).tolist()
    for head, end in itertools.pairwise([*heads, len(positions)]):
        position = int(positions[head])
        shift = own.start + head - position
        for slab, start, stop in split_range(position, position + end - head, tile_features):
            yield slab, start % tile_features, slice(start + shift, stop + shift)


def _add_each(add: Callable[..., None], rectangles: Sequence[_Rectangle]) -> None:
    for rectangle in rectangles:
        add(*rectangle)
