"""Writes the bins of one row segment into a store that a `Transaction` is changing."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from oocgbm_storage.array_index import IndexWriter
from oocgbm_storage.bin_files import BinArray, BinFiles, WrittenTile
from oocgbm_storage.bin_writer import USUAL_MEMORY, BinWriter
from oocgbm_storage.dense_layout import DensePlan, plan_dense
from oocgbm_storage.errors import StoreError
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.parts import BinEntry
from oocgbm_storage.sparse_layout import ENTRY_BYTES, SparsePlan, plan_sparse
from oocgbm_storage.transaction import Transaction


class SegmentWriter(BinWriter):
    """A `BinWriter` of all `rows` of a row segment, which chooses the arrays and completes them. It commits nothing.

    It writes all features of `table`, or only the ascending `features`. Other processes may write the tiles of its
    `files` instead, and the caller then reports them through `accept`. `paths` are the arrays of an interrupted writer
    with the same arguments, whose tiles are kept.
    """

    def __init__(
        self,
        transaction: Transaction,
        table: FeatureTable,
        rows: int,
        block_rows: int,
        *,
        features: np.ndarray | None = None,
        chunk_features: int | None = None,
        threads: int = 4,
        memory: int = USUAL_MEMORY,
        paths: Sequence[str] | None = None,
    ) -> None:
        self._transaction = transaction
        self._segments = list(itertools.starmap(range, itertools.pairwise(table.segment_starts.tolist())))
        plans = list(self._plan(table, rows, block_rows, chunk_features, features))
        if paths is None:
            self._check_room(table, plans)
            paths = [transaction.new_part("bins" if isinstance(plan, DensePlan) else "entries") for plan, _ in plans]
        arrays = [BinArray(number, path, *plans[number]) for number, path in enumerate(paths)]
        known = table.bits, table.num_bins, table.omitted_bin
        files = BinFiles(transaction.journal, arrays, rows, block_rows, features, *known)
        self._indexes = [IndexWriter(transaction, array) for array in arrays]
        super().__init__(files, range(rows), self.accept, threads=threads, memory=memory, drafts=False)

    def accept(self, written: WrittenTile) -> None:
        self._indexes[written.array].add(*written[1:])

    def finish(self) -> list[list[BinEntry]]:
        """Complete the arrays, and return the manifest's entries for those of each feature segment."""
        self.finish_files()
        entries = [(index.array.segment, index.finish()) for index in self._indexes]
        return [[entry for owner, entry in entries if owner == segment] for segment in self._segments]

    def _plan(
        self, table: FeatureTable, rows: int, block_rows: int, chunk_features: int | None, features: np.ndarray | None
    ) -> Iterator[tuple[DensePlan | SparsePlan, range]]:
        for part, segment in zip(table.segments(), self._segments, strict=True):
            own = None
            if features is not None:
                own = features[(features >= segment.start) & (features < segment.stop)] - segment.start
            yield from ((plan, segment) for plan in plan_dense(part, rows, block_rows, chunk_features, own))
            yield from ((plan, segment) for plan in plan_sparse(part, rows, block_rows, own))

    def _check_room(self, table: FeatureTable, plans: Sequence[tuple[DensePlan | SparsePlan, range]]) -> None:
        needed, folder = 0, self._transaction.folder
        for plan, segment in plans:
            if isinstance(plan, DensePlan):
                needed += plan.layout.features * plan.layout.blocks * plan.layout.column_bytes
            else:
                entries = table.density[segment.start + plan.features].sum(dtype=np.float64) * plan.layout.rows
                needed += ENTRY_BYTES * int(entries)
        if (free := folder.free_bytes()) is not None and needed > free:
            raise StoreError(
                f"no space for a store at {folder.path}: its bins take {needed:,} bytes, and {free:,} are free"
            )
