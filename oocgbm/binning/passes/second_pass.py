"""The second pass over a piece: turns values into bins, and writes them."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from oocgbm.binning.edges.categories import CategoryLookup
from oocgbm.binning.passes.dense_bins import ColumnPacker, FeatureRun, plan_runs
from oocgbm.binning.passes.genotype_bins import GenotypeBinner
from oocgbm.binning.passes.reading import FeatureBatch, PassResult, PassSettings, PieceReader, changed_input
from oocgbm.binning.passes.sparse_bins import SparseBinner
from oocgbm.readers.packed_genotypes import PackedGenotypes
from oocgbm.readers.source import Piece
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.runtime.calls import Advance
from oocgbm_storage import FeatureTable
from oocgbm_storage.bin_files import BinFiles, WrittenTile
from oocgbm_storage.bin_writer import BinWriter, join_fragments
from oocgbm_storage.feature_file import read_features
from oocgbm_storage.parts import ArrowEntry


class SecondPass:
    """Bins pieces of the input, for the store's `files`. All tasks of the second pass share one instance.

    The feature table is `table`, or is else read from the store's `feature_files`.
    """

    def __init__(
        self,
        settings: PassSettings,
        files: BinFiles,
        feature_files: Sequence[ArrowEntry],
        table: FeatureTable | None = None,
    ) -> None:
        self.settings, self.files, self._feature_files = settings, files, feature_files
        self.table = table = read_features(files.journal.folder, feature_files) if table is None else table
        features = settings.roles.features
        self._plan = functools.lru_cache(1)(functools.partial(plan_runs, table, features, settings.is_packed))
        self.lookups = {
            index: CategoryLookup(table.categories[features[index]])
            for index in np.flatnonzero(table.categorical[features]).tolist()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without the feature table, which can be hundreds of megabytes. Workers read it from the store."""
        return SecondPass, (self.settings, self.files, self._feature_files)

    def run(self, reader: PieceReader, first: PassResult, writer: BinWriter) -> None:
        """Bins one piece and gives the bins to `writer`. Fails if its rows differ from what the `first` pass saw."""
        settings, stop = self.settings, reader.first_row + first.rows
        runs: list[FeatureRun] = []

        def cut_runs(most_columns: int | None) -> list[np.ndarray]:
            takes_all = most_columns is None or most_columns >= len(settings.roles.features)
            runs[:] = self._plan(None if takes_all else most_columns)
            return [run.read for run in runs]

        with ThreadPoolExecutor(1, "oocgbm-write") as background:
            rows = ColumnPacker(settings.budget, self.lookups, writer, background)
            sparse = SparseBinner(self.table, settings.roles.features, self.lookups, settings.budget.threads)
            genotypes = GenotypeBinner(writer, background)

            def take(batch: FeatureBatch) -> None:
                if batch.first_row + len(batch.values) > stop:
                    raise changed_input(f"{first.rows:,} rows, then more")
                if isinstance(batch.values, PackedGenotypes):
                    rows.finish()
                    return genotypes.add(runs[batch.run_number], batch)
                genotypes.finish()
                if isinstance(batch.values, SparseRows | SparseColumns):
                    rows.finish()
                    return sparse.write(batch, writer)
                in_one_go = batch.part_rows if len(runs) > 1 else None
                rows.add(runs[batch.run_number], batch, in_one_go or stop - batch.first_row)

            second = reader.read(cut_runs, take, summarize=settings.may_change)
            rows.finish()
            genotypes.finish()
        if second.rows != first.rows:
            raise changed_input(f"{first.rows:,} rows, then {second.rows:,}")
        if settings.may_change:
            for feature in np.flatnonzero(first.summary.checksum != second.summary.checksum)[:1]:
                raise changed_input(f"other values in {settings.roles.name_of(feature)!r}")
            if first.digests != second.digests:
                raise changed_input("other labels or weights")


def pack_piece(
    work: SecondPass, advance: Advance, name: str, rows_name: str, piece: Piece, rows: range, computed: Any = None
) -> None:
    """A task that bins a piece into the store's `rows`, and saves its tiles' and fragments' records as `name`.

    `rows_name` is the journal's record of the first pass over the piece, which this pass must agree with.
    """
    journal = work.files.journal
    if not journal.has(name):
        first = PassResult.from_record(journal.load(rows_name))
        budget = work.settings.budget
        tiles: list[WrittenTile] = []
        with BinWriter(work.files, rows, tiles.append, threads=budget.threads, memory=budget.writing) as writer:
            work.run(PieceReader(work.settings, piece.parts(computed), rows.start, advance), first, writer)
            journal.save(name, {"fragments": writer.finish_files(), "tiles": tiles})


def join_tiles(work: SecondPass, advance: Advance, name: str, owners: Sequence[str], block: range, run: slice) -> None:
    """A task that joins a `run` of the tiles of a block that spans several pieces, and saves their record as `name`.

    `owners` are the names of the records that `pack_piece` saved for those pieces.
    """
    files, journal = work.files, work.files.journal
    if not journal.has(name):
        fragments = (journal.load(owner)["fragments"][str(block.start)] for owner in owners)
        tiles = join_fragments(files, files.tiles_of(block)[run], fragments, work.settings.budget.writing)
        journal.save(name, {"tiles": tiles})
