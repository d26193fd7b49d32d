"""The arrays and tiles that a new row segment's bins go into. Every process that writes some of them knows this."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm_storage.dense_layout import DensePlan
from oocgbm_storage.journal import Journal
from oocgbm_storage.layout import TILE_BYTES, split_range
from oocgbm_storage.sparse_layout import ENTRY_BYTES, SparsePlan


@dataclasses.dataclass(frozen=True, eq=False)
class BinArray:
    """One of the arrays that hold a new row segment's bins."""

    number: int  # its place in `BinFiles.arrays`
    path: str
    plan: DensePlan | SparsePlan
    segment: range  # the features of its feature segment, from whose start the plan counts

    def has_row(self, row: int) -> bool:
        return 0 <= row - self.plan.layout.first_row < self.plan.layout.rows

    def own(self, features: np.ndarray) -> slice:
        """Return the slice of the ascending `features` that lie in the array's feature segment."""
        return slice(*features.searchsorted([self.segment.start, self.segment.stop]).tolist())

    def tile(self, row: int, slab: int) -> "Tile":
        """Return the tile of `slab` in the block that has this row of the row segment."""
        layout = self.plan.layout
        return Tile(self, (row - layout.first_row) // layout.block_rows, slab)


class Tile(NamedTuple):
    """One file of an array. Its block is counted from the array's first."""

    array: BinArray
    block: int
    slab: int

    @property
    def name(self) -> str:
        return f"{self.array.path}/{self.array.plan.layout.tile_key(self.slab, self.block)}"

    @property
    def chunks(self) -> range:
        """The numbers that its chunks have among those of its array in one block."""
        plan = self.array.plan
        if isinstance(plan, DensePlan):
            return plan.layout.chunks_in(self.slab)
        return range(*plan.bundles.slab_starts[self.slab : self.slab + 2].tolist())


class WrittenTile(NamedTuple):
    """What its array's index needs to know of a finished tile. A journal can save it as a list."""

    array: int
    block: int
    slab: int
    checksums: np.ndarray  # uint64, for each chunk
    counts: np.ndarray | None = None  # uint32: the entries in each bundle of a sparse tile


@dataclasses.dataclass(frozen=True, eq=False)
class BinFiles:
    """The arrays of a new row segment, and what a writer must know of its features. Workers get it as a pickle."""

    journal: Journal
    arrays: Sequence[BinArray]
    rows: int
    block_rows: int
    features: np.ndarray | None  # those that the arrays hold, if not all
    # These three are as in the feature table.
    bits: np.ndarray
    num_bins: np.ndarray
    omitted_bin: np.ndarray

    @functools.cached_property
    def is_held(self) -> np.ndarray:
        """Whether the arrays hold each feature (bool)."""
        held = np.zeros(len(self.bits), bool)
        held[slice(None) if self.features is None else self.features] = True
        return held

    def block_of(self, row: int) -> range:
        start = row - row % self.block_rows
        return range(start, min(start + self.block_rows, self.rows))

    def cut(self, rows: range) -> Iterator[tuple[range, range]]:
        """Yield each block that `rows` touch, with those of `rows` that lie in it."""
        for _, start, stop in split_range(rows.start, rows.stop, self.block_rows):
            yield self.block_of(start), range(start, stop)

    def shared_blocks(self, rows: range) -> list[range]:
        """Return the blocks that have some of `rows`, and other rows too."""
        ends = dict.fromkeys(map(self.block_of, (rows[0], rows[-1]) if rows else ()))
        return [block for block in ends if block.start < rows.start or block.stop > rows.stop]

    def tiles_of(self, block: range) -> list[Tile]:
        arrays = (array for array in self.arrays if array.has_row(block.start))
        return [array.tile(block.start, slab) for array in arrays for slab in range(array.plan.layout.slabs)]

    def runs_of_tiles(self, block: range, most_bytes: int) -> Iterator[slice]:
        """Cut `tiles_of(block)` into runs of at most `most_bytes`, or of one tile. A sparse tile counts as full."""
        first, size, tiles = 0, 0, self.tiles_of(block)
        for number, tile in enumerate(tiles):
            plan = tile.array.plan
            tile_bytes = plan.layout.tile_bytes if isinstance(plan, DensePlan) else TILE_BYTES
            if size and size + tile_bytes > most_bytes:
                yield slice(first, number)
                first, size = number, 0
            size += tile_bytes
        yield slice(first, len(tiles))

    def has_tiles(self, written: Sequence[Sequence[Any]]) -> bool:
        """Return whether the files of these `WrittenTile`s exist, at full size."""
        for number, block, slab, _, counts in written:
            array = self.arrays[number]
            is_dense = isinstance(array.plan, DensePlan)
            size = array.plan.layout.tile_bytes if is_dense else ENTRY_BYTES * int(counts.sum())
            if size and self.journal.folder.size(Tile(array, block, slab).name) != size:
                return False
        return True
