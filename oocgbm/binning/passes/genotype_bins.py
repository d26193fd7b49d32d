"""Turns packed genotypes into packed bins, by a table of each feature's four codes, and has a thread write them."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from oocgbm.binning.passes.dense_bins import FeatureRun
from oocgbm.binning.passes.reading import FeatureBatch
from oocgbm.binning.passes.sparse_bins import find_bins
from oocgbm.readers.packed_genotypes import CODE_VALUES, PackedGenotypes
from oocgbm.readers.reused_memory import ReusedMemory
from oocgbm_storage.bin_writer import BinWriter


class GenotypeBinner:
    """Bins batches of `PackedGenotypes`, which have all the table's rows. `background` writes them."""

    def __init__(self, writer: BinWriter, background: ThreadPoolExecutor) -> None:
        self._writer, self._background = writer, background
        self._writing: Future[None] | None = None
        self._memory = ReusedMemory()

    def add(self, run: FeatureRun, batch: FeatureBatch) -> None:
        table, features, genotypes = run.table, run.all_read[run.read], batch.values
        bins = find_bins(table, np.repeat(features, len(CODE_VALUES)), np.tile(CODE_VALUES, len(features)))
        bins, packed = bins.reshape(len(features), -1), []
        room = self._memory.take(len(features) * genotypes.words[0].nbytes)
        # The writer would copy a mix of dense and sparse features to part them.
        for bits, is_sparse in ((1, False), (1, True), (2, False), (2, True)):
            chosen = np.flatnonzero((table.bits[features] == bits) & (table.is_sparse[features] == is_sparse))
            columns = genotypes.translated(batch.positions[chosen], bins[chosen], bits, room)
            packed.append((features[chosen], columns))
            room = room[columns.size :]
        self.finish()
        # A reference of dosages gives a feature more bins than genotypes need.
        for index in np.flatnonzero(table.bits[features] > 2).tolist():
            codes = genotypes.codes_of(batch.positions[index])
            self._writer.write_bins(0, features[index : index + 1], bins[index, codes][None])
        self._write_unread(np.setdiff1d(np.arange(run.features.start, run.features.stop), features, True), genotypes)
        self._writing = self._background.submit(self._write, range(genotypes.rows), packed)

    def finish(self) -> None:
        """Returns once the writer is idle."""
        if self._writing is not None:
            self._writing.result()

    def _write(self, rows: range, packed: list[tuple[np.ndarray, np.ndarray]]) -> None:
        for features, columns in packed:
            self._writer.write_packed(rows, features, columns)

    def _write_unread(self, features: np.ndarray, genotypes: PackedGenotypes) -> None:
        """Writes bin 0 for all the rows of `features`."""
        if len(features):
            self._writer.write_entries(range(genotypes.rows), *np.empty((3, 0), np.int64), features=features)
