"""Writes the bins of a range of rows. Many ranges can be written at once, by processes that share only the folder.

No two ranges touch the same file. A range writes the tiles of the blocks that it covers wholly. Its rows of any other
block become a fragment, which `join_fragments` later merges with the block's other fragments into tiles.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, cast

import numpy as np

from oocgbm_storage.bin_checks import RowOrder, check_bins, check_entries
from oocgbm_storage.bin_files import BinArray, BinFiles, Tile, WrittenTile
from oocgbm_storage.dense_layout import DenseLayout, DensePlan
from oocgbm_storage.dense_writer import DenseTileWriter, add_patch
from oocgbm_storage.feature_runs import run_heads
from oocgbm_storage.fragments import Fragment
from oocgbm_storage.journal import Record
from oocgbm_storage.layout import split_range
from oocgbm_storage.listed_cells import ListedCells
from oocgbm_storage.packing import bytes_of_rows, find_entries, pack_columns
from oocgbm_storage.sparse_writer import SparseBlockWriter, make_keys, merge_tile
from oocgbm_storage.tile_output import TileOutput

USUAL_MEMORY = 256 << 20
# For less than this of each tile, threads spend longer passing the GIL around than they save.
_LEAST_THREADED_BYTES = 128 << 10
_MOST_UNPACKED_BYTES = 8 << 20

# The first of a tile's features, some rows of its block, and their packed columns.
_Rectangle = tuple[int, range, np.ndarray]


class BinWriter(contextlib.AbstractContextManager["BinWriter"]):
    """A context manager that writes the bins of one range of rows. One thread at a time may use it.

    Each `write_` method takes dense and sparse features alike, as ascending feature numbers. A feature's rows must come
    in order, but some features may be ahead of others. The writer holds about `memory` bytes, and whatever does not
    fit waits on the disk. `on_tile` and `drafts` are as in `TileOutput`.
    """

    def __init__(
        self,
        files: BinFiles,
        rows: range,
        on_tile: Callable[[WrittenTile], None],
        *,
        threads: int = 1,
        memory: int = USUAL_MEMORY,
        drafts: bool = True,
    ) -> None:
        self.files, self._rows, self._order = files, rows, RowOrder(files, rows)
        self._output = TileOutput(files, on_tile, drafts)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-write") if threads > 1 else None
        self._fragments = {
            block.start: Fragment(files.journal, max(block.start, rows.start)) for block in files.shared_blocks(rows)
        }
        self._dense: dict[Tile, DenseTileWriter] = {}
        self._sparse: dict[tuple[BinArray, int], SparseBlockWriter] = {}  # by array and the block's first row
        self._listed: ListedCells | None = None
        # A quarter of the memory is for passing work. Entries take twice their size while they are sorted.
        kinds = len({type(array.plan) for array in files.arrays}) or 1
        self._work_bytes, self._thread_bytes = memory // 4, memory // 4 // threads
        self._free_tile_bytes = memory * 3 // 4 // kinds
        self._free_entry_bytes = self._free_tile_bytes // 2

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._output.syncer.abandon()
        for unfinished in itertools.chain(self._dense.values(), self._sparse.values()):
            unfinished.fragment.discard()
        self._dense, self._sparse = {}, {}

    def write_bins(self, first_row: int, features: np.ndarray, bins: np.ndarray) -> None:
        """Write the integers `bins` [features, rows], from `first_row` on."""
        features = np.asarray(features, np.int64)
        if bins.ndim != 2 or len(bins) != len(features) or bins.dtype.kind not in "iu":
            raise ValueError(f"bins must be integers [{len(features)} features, rows], not {bins.dtype} {bins.shape}")
        rows = range(int(first_row), int(first_row) + bins.shape[1])
        self._order.advance(rows, features)
        if bins.size:
            self._add_bins(rows, features, bins)

    def write_packed(self, rows: range, features: np.ndarray, packed: np.ndarray) -> None:
        """Write packed columns, as the module `packing` describes them. Bits after the last row must be zeros."""
        self._order.advance(rows, features)
        if rows and len(features):
            bits = int(self.files.bits[features[0]])
            shape = len(features), bytes_of_rows(rows, bits, rows.start).stop
            if packed.dtype != np.uint8 or packed.shape != shape or (self.files.bits[features] != bits).any():
                raise ValueError(f"packed bins must be uint8 {shape} of one width, not {packed.dtype} {packed.shape}")
            self._add_packed(rows, features, packed)

    def write_entries(
        self,
        rows: range,
        entry_features: np.ndarray,
        entry_rows: np.ndarray,
        entry_bins: np.ndarray,
        *,
        features: np.ndarray | None = None,
        unlisted: np.ndarray | None = None,
    ) -> None:
        """Write all cells of `features` (by default all) in `rows`, from a list of some of them in any order.

        `entry_rows` count from `rows.start`. Any other cell has its feature's bin in `unlisted`, which covers the whole
        table. That is by default the omitted bin of a sparse feature, and 0 for a dense one.
        """
        features = None if features is None else np.asarray(features, np.int64)
        self._order.advance(rows, features)
        check_entries(rows, entry_features, entry_rows, entry_bins)
        listed = self._listed
        if listed is None or features is not None or listed.unlisted is not unlisted:
            listed = ListedCells(self.files, features, unlisted)
            self._listed = listed if features is None else self._listed
        entries, others = listed.divide(entry_features, entry_rows, entry_bins)
        if not rows:
            return
        for some, bins in listed.fill(len(rows), *others, min(self._work_bytes // 2, _MOST_UNPACKED_BYTES)):
            self._add_bins(rows, some, bins)
        for block, part in self._cut(rows):
            is_inside = (entries[1] >= part.start - rows.start) & (entries[1] < part.stop - rows.start)
            inside = entries if part == rows else tuple(field[is_inside] for field in entries)
            self._add_entries(block, inside[0], inside[1] + np.int64(rows.start - block.start), inside[2])
            self._count_sparse(block, listed.sparse_features, len(part))

    def finish_files(self) -> dict[str, Record]:
        """Wait until the files are durable. Return the record of each fragment, under its block's first row."""
        for fragment in self._fragments.values():
            self._output.syncer.start(fragment.sync)
        self._output.syncer.finish()
        return {str(start): fragment.to_record() for start, fragment in self._fragments.items()}

    def _cut(self, rows: range) -> Iterator[tuple[range, range]]:
        """Yield each block that `rows` touch, with those of `rows` that lie in it."""
        for _, start, stop in split_range(rows.start, rows.stop, self.files.block_rows):
            yield self.files.block_of(start), range(start, stop)

    def _add_bins(self, rows: range, features: np.ndarray, bins: np.ndarray) -> None:
        check_bins(self.files, features, bins)
        widths = self.files.bits[features]
        for bits in np.flatnonzero(np.bincount(widths)).tolist():
            chosen = _as_slice(widths == bits)
            self._add_packed(rows, features[chosen], pack_columns(bins[chosen], bits, rows.start))

    def _add_packed(self, rows: range, features: np.ndarray, packed: np.ndarray) -> None:
        bits, is_sparse = int(self.files.bits[features[0]]), self.files.omitted_bin[features] >= 0
        if not is_sparse.all():
            chosen = _as_slice(~is_sparse)
            self._add_dense(rows, features[chosen], packed[chosen], bits)
        if is_sparse.any():
            chosen = _as_slice(is_sparse)
            features, packed = features[chosen], packed[chosen]
            for block, part in self._cut(rows):
                columns = packed[:, bytes_of_rows(part, bits, rows.start)]
                for found, places, bins in find_entries(columns, part, bits, self.files.omitted_bin[features]):
                    self._add_entries(block, features[found], places - block.start, bins)
                self._count_sparse(block, features, len(part))

    def _add_dense(self, rows: range, features: np.ndarray, packed: np.ndarray, bits: int) -> None:
        shares: dict[Tile, tuple[range, list[_Rectangle]]] = {}
        for array in self.files.arrays:
            if not isinstance(array.plan, DensePlan) or array.plan.layout.bits != bits:
                continue
            parts = [(block, part) for block, part in self._cut(rows) if array.has_row(block.start)]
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
            if tile in self._dense and self._dense[tile].cells_left == 0:
                buffer = self._dense.pop(tile).buffer
                self._free_tile_bytes += 0 if buffer is None else buffer.size

    def _open(self, tile: Tile, block: range, rectangles: Sequence[_Rectangle]) -> Callable[..., None]:
        """Return the function that takes these `rectangles` of a dense tile. They wait in memory if the tile fits."""
        if block.start in self._fragments:
            return functools.partial(add_patch, self._fragments[block.start], tile)
        if tile not in self._dense:
            self._dense[tile] = DenseTileWriter(self._output, tile, self._thread_bytes)
        writer = self._dense[tile]
        size = writer.shape[0] * writer.shape[1]
        must_wait = not all(writer.goes_straight(len(packed), rows) for _, rows, packed in rectangles)
        if must_wait and writer.buffer is None and writer.fragment.size == 0 and size <= self._free_tile_bytes:
            writer.buffer = np.zeros(writer.shape, np.uint8)
            self._free_tile_bytes -= size
        return writer.add

    def _sparse_arrays(self, block: range) -> list[BinArray]:
        arrays = (array for array in self.files.arrays if not isinstance(array.plan, DensePlan))
        return [array for array in arrays if array.has_row(block.start)]

    def _sparse_writer(self, array: BinArray, block: range) -> SparseBlockWriter:
        if (array, block.start) not in self._sparse:
            rows = min(block.stop, self._rows.stop) - max(block.start, self._rows.start)
            fragment = self._fragments.get(block.start) or Fragment(self.files.journal)
            cells = len(array.plan.features) * rows
            self._sparse[array, block.start] = SparseBlockWriter(array, block.start, cells, fragment)
        return self._sparse[array, block.start]

    def _add_entries(self, block: range, features: np.ndarray, rows: np.ndarray, bins: np.ndarray) -> None:
        """Take entries of sparse features, whose `rows` count from the block's first."""
        keys, arrays = make_keys(features, rows, bins), self._sparse_arrays(block)
        for array in arrays:
            segment = array.segment
            own = keys if len(arrays) == 1 else keys[(features >= segment.start) & (features < segment.stop)]
            self._sparse_writer(array, block).add(own)
        self._free_entry_bytes -= keys.nbytes
        if self._free_entry_bytes < 0:
            for writer in self._sparse.values():
                self._free_entry_bytes += writer.held_bytes
                writer.spill()

    def _count_sparse(self, block: range, features: np.ndarray, rows: int) -> None:
        """Note that sparse `features` have all their entries in so many more rows, and write what that completes."""
        for array in self._sparse_arrays(block):
            low, high = features.searchsorted([array.segment.start, array.segment.stop]).tolist()
            if low == high:
                continue
            writer = self._sparse_writer(array, block)
            writer.cells_left -= (high - low) * rows
            if writer.cells_left == 0:
                self._free_entry_bytes += writer.held_bytes
                if block.start in self._fragments:
                    writer.spill()
                else:
                    writer.finish(self._output, self._work_bytes)
                del self._sparse[array, block.start]


def _slab_runs(array: BinArray, features: np.ndarray) -> Iterator[tuple[int, int, slice]]:
    """Yield the runs of `features` that are neighbours in a slab of a dense array.

    Each is given as the slab, the place of the run's first feature in it, and the run as a slice of `features`.
    """
    low, high = features.searchsorted([array.segment.start, array.segment.stop]).tolist()
    positions = array.plan.features.searchsorted(features[low:high] - array.segment.start)
    tile_features = cast(DenseLayout, array.plan.layout).tile_features
    heads = run_heads(positions - np.arange(len(positions))).tolist()
    for head, end in itertools.pairwise([*heads, len(positions)]):
        position = int(positions[head])
        shift = low + head - position
        for slab, start, stop in split_range(position, position + end - head, tile_features):
            yield slab, start % tile_features, slice(start + shift, stop + shift)


def _add_each(add: Callable[..., None], rectangles: Sequence[_Rectangle]) -> None:
    for rectangle in rectangles:
        add(*rectangle)


def _as_slice(mask: np.ndarray) -> slice | np.ndarray:
    """Return an index that picks what `mask` does, without a copy if that is everything."""
    return slice(None) if mask.all() else mask


def join_fragments(files: BinFiles, tiles: Sequence[Tile], records: Iterable[Record], memory: int) -> list[WrittenTile]:
    """Write some `tiles` of one block durably, in about `memory` bytes, from the `records` of all its fragments."""
    fragments = [Fragment.from_record(files.journal, record, tiles) for record in records]
    written: list[WrittenTile] = []
    output = TileOutput(files, written.append, drafts=True)
    try:
        for tile in tiles:
            patches = [reader for fragment in fragments for reader in fragment.readers(tile)]
            if isinstance(tile.array.plan, DensePlan):
                DenseTileWriter(output, tile, memory).finish(patches)
            else:
                merge_tile(output, tile, patches, memory)
        output.syncer.finish()
    finally:
        output.syncer.abandon()
    return written
