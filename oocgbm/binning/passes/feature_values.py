"""What the first pass collects to make bins from: the sampled rows, and the counts of all categories."""

from typing import Any, NamedTuple

import numpy as np

from oocgbm.binning.edges.categories import CategoryCounts
from oocgbm.binning.edges.fullest_rows import FullestRows
from oocgbm.binning.edges.genotype_sample import GenotypeSample, ReadGenotypes
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.edges.sample_chunks import SampleChunk
from oocgbm.binning.passes.reading import FeatureBatch, PassSettings
from oocgbm.binning.passes.sparse_features import have_same_fill
from oocgbm.readers.source import is_on_gpu
from oocgbm.readers.sparse_columns import SparseColumns, renumbering
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.table_memory import SampleSize
from oocgbm_storage.locations import Location


class Wanted(NamedTuple):
    """What the first pass is to collect."""

    size: SampleSize
    counts_categories: bool


class FeatureValues:
    """Collects the `sample` and the `counts` of the categories. The sample shrinks as fuller rows turn up."""

    def __init__(self, settings: PassSettings, sample: Sample, wanted: Wanted) -> None:
        self.sample, self.wanted = sample, wanted
        self.counts = CategoryCounts(settings.roles, settings.budget.counting)
        self._budget, self._features = settings.budget, len(settings.roles.features)
        self._fullest = FullestRows(settings.roles.is_text, settings.budget.threads)
        self._least_rows = wanted.size.rows_without_zeros(self._features)
        # Sparse rows wait until there are enough for a chunk, which costs some work for each feature.
        self._waiting: list[tuple[np.ndarray, SparseRows]] = []
        self._waiting_bytes = 0
        self._picked: tuple[Any, np.ndarray, np.ndarray] = None, np.empty(0), np.empty(0)

    def add(self, batch: FeatureBatch) -> None:
        for column in batch.categories() if self.wanted.counts_categories else ():
            self.counts.count(column)
        picker = self.sample.picker
        if picker.size > self._least_rows:
            self._fullest.add(batch.values, batch.positions, batch.features, batch.first_row)
            picker.shrink(self.wanted.size.rows(self._fullest.most_values))
        picker.extend(batch.first_row + len(batch.values))
        if batch.read_again is not None:
            return self._add_genotypes(batch, batch.read_again)
        # The runs of features of a long part share their rows' keys, which would otherwise fill the memory.
        if (place := (batch.first_row, len(batch.values), picker.limit)) != self._picked[0]:
            self._picked = place, *picker.pick(batch.first_row, len(batch.values))
        _, rows, keys = self._picked
        if isinstance(batch.values, SparseColumns):
            if len(rows):
                columns = batch.values.chosen(renumbering(rows, len(batch.values)), len(rows))
                self.sample.add(SampleChunk.of_columns(int(batch.features[0]), keys, columns))
        elif not isinstance(batch.values, SparseRows):
            self._add_dense(batch, rows, keys)
        elif len(rows):
            self._add_sparse(batch.values[rows], keys)

    def _add_genotypes(self, batch: FeatureBatch, read_again: ReadGenotypes) -> None:
        sample, features = self.sample, slice(int(batch.features[0]), int(batch.features[-1]) + 1)
        sample.genotypes = sample.genotypes or GenotypeSample(sample.picker, self._features)
        sample.genotypes.add(features, batch.values, batch.positions, sample.picker.size > self._least_rows, read_again)

    def _add_dense(self, batch: FeatureBatch, rows: np.ndarray, keys: np.ndarray) -> None:
        step = max(1, self._budget.staging(is_on_gpu(batch.values)) // (8 * len(batch.positions) + 8))
        first_feature = int(batch.features[0]) if len(batch.features) else 0
        # A sample that has more rows thanks to its zeros must not keep all those zeros.
        as_chunk = (
            SampleChunk.of_matrix_if_sparse if self.sample.picker.size > self._least_rows else SampleChunk.of_matrix
        )
        for start in range(0, len(rows), step):
            values = batch.binner.gather(batch.values, batch.positions, rows[start : start + step])
            self.sample.add(as_chunk(first_feature, keys[start : start + step], values))

    def _add_sparse(self, rows: SparseRows, keys: np.ndarray) -> None:
        if self._waiting and not have_same_fill(self._waiting[0][1].nan_fill, rows.nan_fill):
            self._flush()
        self._waiting.append((keys, rows))
        self._waiting_bytes += rows.nbytes + keys.nbytes + (0 if rows.nan_fill is None else rows.width)
        if self._waiting_bytes > self._budget.staging(on_gpu=False) // 2:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            keys = np.concatenate([keys for keys, _ in self._waiting])
            chunk = SampleChunk.of_rows(keys, [rows for _, rows in self._waiting])
            self._waiting, self._waiting_bytes = [], 0
            self.sample.add(chunk)

    def to_record(self) -> dict[str, Any]:
        """Returns what a task collected, for `add_record`. The sample's values are in its file."""
        self._flush()
        return {
            "sample": self.sample.to_record(),
            "counts": self.counts.to_record(),
            "fullest": self._fullest.to_record(),
        }

    def add_record(self, record: dict[str, Any], sample_file: Location) -> None:
        self.sample.add_record(record["sample"], sample_file)
        self.counts.add_record(record["counts"])
        self._fullest.add_record(record["fullest"])
        self.sample.picker.shrink(self.wanted.size.rows(self._fullest.most_values))

    def finish(self, rows: int) -> None:
        """Fixes the final sample and checks the category codes, once all of the table's `rows` have been added."""
        self._flush()
        self.sample.finish(rows, self._features)
        self.counts.check_fractions()
