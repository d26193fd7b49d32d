"""The first pass over some rows: check them, log their row columns, draw the sample and count the categories."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oocgbm.binning.edges.category_counts import CategoryCounts
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.passes.reading import Cells, Reading, Scanner, Stretch
from oocgbm.binning.rows.row_columns import RowValues
from oocgbm.binning.rows.row_log import RowLog
from oocgbm.readers.source import is_on_gpu
from oocgbm_storage.journal import Journal


class Values:
    """What bins are made from."""

    def __init__(self, scanner: Scanner, sample: Sample) -> None:
        self.sample = sample
        self.counts = CategoryCounts(scanner.roles, scanner.budget.counting)
        self._budget = scanner.budget

    def take(self, cells: Cells, first_feature: int) -> None:
        for column in cells.categories():
            self.counts.count(column)
        self.sample.picker.extend(cells.first_row + len(cells.values))
        rows, keys = self.sample.picker.pick(cells.first_row, len(cells.values))
        step = max(1, self._budget.staging(is_on_gpu(cells.values)) // (8 * len(cells.positions) + 8))
        for start in range(0, len(rows), step):
            values = cells.binner.gather(cells.values, cells.positions, rows[start : start + step])
            self.sample.add(first_feature, keys[start : start + step], values)


def survey(scanner: Scanner, stretch: Stretch, values: Values | None, journal: Journal, log: str) -> Reading:
    """`log` names the new row log, a file of the journal. Where the bins are known already, there are no `values`."""
    runs = _EvenRuns(len(scanner.roles.features))

    def take(cells: Cells) -> None:
        if values is not None:
            values.take(cells, cells.run * runs.length)

    with _logging_rows(journal, log) as take_rows:
        return scanner.scan(stretch, runs, take, summarize=True, take_rows=take_rows)


def count_rows(scanner: Scanner, stretch: Stretch) -> int:
    """Those that stay. The features need reading only if a bad one drops its row."""
    runs = _EvenRuns(len(scanner.roles.features) if scanner.bad_rows == "skip" else 0)
    return scanner.scan(stretch, runs, lambda cells: None, summarize=False).rows


class _EvenRuns:
    def __init__(self, features: int) -> None:
        self._features = np.arange(features)
        self.length = features  # of all the latest runs but the last

    def __call__(self, most: int | None) -> list[np.ndarray]:
        self.length = most or max(len(self._features), 1)
        return np.split(self._features, range(self.length, len(self._features), self.length))


@contextlib.contextmanager
def _logging_rows(journal: Journal, name: str) -> Iterator[Callable[[RowValues], None]]:
    """Only the log's own failures are the store's: the reader may raise OSError too."""

    def explained(action: Callable[..., Any], *arguments: Any) -> Any:
        with journal.folder.explain("write", name):
            return action(*arguments)

    stack = contextlib.ExitStack()
    log = stack.enter_context(explained(RowLog, journal.folder.path_to_write(name)))
    try:
        yield lambda values: explained(log.add, values)
    except BaseException:
        with contextlib.suppress(OSError):
            stack.close()
        raise
    explained(stack.close)
