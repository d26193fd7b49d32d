"""Writes the bins of a range of rows. Many ranges can be written at once, by processes that share only the folder.

No two ranges touch the same file. A range writes the tiles of the blocks that it covers wholly. Its rows of any other
block become a fragment, which `join_fragments` later merges with the block's other fragments into tiles.

`dense_writer` and `sparse_writer` hold what is not yet complete, and `dense_tile` and `sparse_tile` make the files.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np

from oocgbm_storage.bin_checks import RowOrder, check_bins, check_entries
from oocgbm_storage.bin_files import BinFiles, Tile, WrittenTile
from oocgbm_storage.dense_layout import DensePlan
from oocgbm_storage.dense_tile import DenseTileWriter
from oocgbm_storage.dense_writer import DenseWriter
from oocgbm_storage.fragments import Fragment
from oocgbm_storage.journal import Record
from oocgbm_storage.listed_cells import Cells, ListedCells
from oocgbm_storage.packing import bytes_of_rows, find_entries, pack_columns
from oocgbm_storage.sparse_tile import merge_tile
from oocgbm_storage.sparse_writer import SparseWriter
from oocgbm_storage.tile_output import TileOutput

USUAL_MEMORY = 256 << 20
_MOST_UNPACKED_BYTES = 8 << 20


class BinWriter:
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
        self.files, self._order = files, RowOrder(files, rows)
        self._output = TileOutput(files, on_tile, drafts)
        self._fragments = {
            block.start: Fragment(files.journal, max(block.start, rows.start)) for block in files.shared_blocks(rows)
        }
        self._listed: ListedCells | None = None
        self._unpacked_bytes = min(memory // 8, _MOST_UNPACKED_BYTES)
        share = memory // max(len({type(array.plan) for array in files.arrays}), 1)
        self._dense = DenseWriter(self._output, self._fragments, threads, share)
        self._sparse = SparseWriter(self._output, rows, self._fragments, share)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._dense.close()
        self._sparse.close()
        self._output.syncer.abandon()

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
        """Write all cells of `features` (by default all) in `rows`, from a list of distinct cells in any order.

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
        for some, bins in listed.fill(len(rows), *others, self._unpacked_bytes):
            self._add_bins(rows, some, bins)
        parts = list(self.files.cut(rows))
        divided = _divide_by_row(entries, [part.start - rows.start for _, part in parts[1:]])
        for (block, part), (some, places, bins) in zip(parts, divided, strict=True):
            self._sparse.add(block, some, places + np.int64(rows.start - block.start), bins)
            self._sparse.count(block, listed.sparse_features, len(part))

    def finish_files(self) -> dict[str, Record]:
        """Wait until the files are durable. Return the record of each fragment, under its block's first row."""
        for fragment in self._fragments.values():
            self._output.syncer.start(fragment.sync)
        self._output.syncer.finish()
        return {str(start): fragment.to_record() for start, fragment in self._fragments.items()}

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
            self._dense.add(rows, features[chosen], packed[chosen], bits)
        if is_sparse.any():
            chosen = _as_slice(is_sparse)
            features, packed = features[chosen], packed[chosen]
            for block, part in self.files.cut(rows):
                columns = packed[:, bytes_of_rows(part, bits, rows.start)]
                inner = range(part.start - block.start, part.stop - block.start)
                for entries in find_entries(columns, inner, bits, features, self.files.omitted_bin[features]):
                    self._sparse.add(block, *entries)
                self._sparse.count(block, features, len(part))


def _divide_by_row(cells: Cells, bounds: Sequence[int]) -> list[Cells]:
    """Return the `cells` in the rows before the first of `bounds`, those between each two, and those from the last."""
    features, rows, bins = cells
    if not bounds:
        return [cells]
    if (rows[1:] < rows[:-1]).any():
        # NumPy sorts small integers by counting. Bisection finds the bounds without any order between them.
        parts = np.arange(len(bounds) + 1, dtype=np.min_scalar_type(len(bounds)))
        order = parts.repeat(np.diff([0, *bounds, max(int(rows.max()) + 1, bounds[-1])]))[rows].argsort(kind="stable")
        features, rows, bins = features[order], rows[order], bins[order]
    ends = itertools.pairwise([0, *(bisect.bisect_left(rows, bound) for bound in bounds), len(rows)])
    return [(features[start:stop], rows[start:stop], bins[start:stop]) for start, stop in ends]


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
