"""The first pass over a piece: checks its rows, logs their row columns, draws the sample and counts the categories."""

import contextlib
import functools

import numpy as np

from oocgbm.binning.edges.categories import CategoryCounts
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.passes.reading import FeatureBatch, PassResult, PassSettings, PieceReader
from oocgbm.binning.rows.row_log import RowLog
from oocgbm.readers.source import is_on_gpu
from oocgbm_storage.journal import Journal


class FeatureValues:
    """What the first pass collects to make bins from: the sampled rows, and the counts of all categories."""

    def __init__(self, settings: PassSettings, sample: Sample) -> None:
        self.sample = sample
        self.counts = CategoryCounts(settings.roles, settings.budget.counting)
        self._budget = settings.budget

    def add(self, batch: FeatureBatch) -> None:
        for column in batch.categories():
            self.counts.count(column)
        self.sample.picker.extend(batch.first_row + len(batch.values))
        rows, keys = self.sample.picker.pick(batch.first_row, len(batch.values))
        step = max(1, self._budget.staging(is_on_gpu(batch.values)) // (8 * len(batch.positions) + 8))
        first_feature = int(batch.features[0]) if len(batch.features) else 0
        for start in range(0, len(rows), step):
            values = batch.binner.gather(batch.values, batch.positions, rows[start : start + step])
            self.sample.add(first_feature, keys[start : start + step], values)

    def finish(self, rows: int) -> None:
        """Settles the sample and checks the counts, once all of the table's `rows` have been added."""
        self.sample.picker.extend(rows)
        self.sample.finish()
        self.counts.check_fractions()


def run_first_pass(reader: PieceReader, values: FeatureValues | None, journal: Journal, log_name: str) -> PassResult:
    """Fills `values`, which is None if the bins are known already, and writes a row log into the journal's folder."""
    cut_runs = functools.partial(_even_runs, len(reader.settings.roles.features))
    # Only the log's calls are wrapped, since an OSError from the input is no failure of the store.
    explained = journal.folder.explain("write", log_name)
    log = explained(RowLog)(journal.folder.path_to_write(log_name))
    try:
        result = reader.read(cut_runs, values.add if values else None, summarize=True, take_rows=explained(log.add))
    except BaseException:
        with contextlib.suppress(OSError):
            log.close()
        raise
    explained(log.close)()
    return result


def count_rows(reader: PieceReader) -> int:
    """Returns the number of rows that are not skipped. Features are read only if a bad one would skip its row."""
    features = len(reader.settings.roles.features) if reader.settings.bad_rows == "skip" else 0
    return reader.read(functools.partial(_even_runs, features), None, summarize=False).rows


def _even_runs(features: int, most_columns: int | None) -> list[np.ndarray]:
    length = most_columns or max(features, 1)
    return np.split(np.arange(features), range(length, features, length))
