"""AUC-mu: the mean, over all pairs of classes, of the AUC with which the scores tell the two apart.

Each row of a pair's two classes has a *distance*: a sum of its raw scores, with factors from `auc_mu_weights`. One pass
takes the distances of as many pairs as fit in memory. A pair that does not fit is read again for each pass of its AUC.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from oocgbm.metrics.auc import add_up_marks, runs_that_fit
from oocgbm.metrics.row_sums import ReadBatches, Workplace
from oocgbm.metrics.settings import MetricSettings
from oocgbm.runtime import progress
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.metric_records import NOT_WON, ScoreBatch
from oocgbm_kernels.rules import EPSILON

# An entry is one row of a pair's binary problem: a distance, a label and a weight.
_BYTES_PER_ENTRY = 24
_BYTES_PER_BATCH_ROW = 128
_LEAST_BATCH_ROWS, _MOST_BATCH_ROWS = 1024, 1 << 18
# More memory than this is of no use to the AUC of a pair, and would only make its tables larger.
_MOST_AUC_BYTES_PER_ENTRY = 192


def auc_mu(settings: MetricSettings, read_batches: ReadBatches, place: Workplace) -> float:
    """Return the AUC-mu of all workers' batches on the host. As in LightGBM, it is NaN if a class is absent."""
    classes, memory, team = settings.objective.classes, place.memory, place.team
    costs = np.reshape(settings.auc_mu_weights or np.ones(classes**2), (classes, classes))
    np.fill_diagonal(costs, 0)
    batch_rows = min(max(memory // 4 // _BYTES_PER_BATCH_ROW, _LEAST_BATCH_ROWS), _MOST_BATCH_ROWS)
    read_batches = functools.partial(_small_batches, read_batches, batch_rows)
    distances = _Distances(read_batches, costs)
    local_rows, is_weighted = _count_classes(classes, read_batches)
    all_rows = team.add(local_rows)
    if not all_rows.all():
        return math.nan

    pairs = np.column_stack(np.triu_indices(classes, 1))
    # Workers may hold different pairs at a time: they only meet in the AUC of each pair.
    sizes, capacity, areas = local_rows[pairs] @ [2, 1], memory // 4 // _BYTES_PER_ENTRY, []
    for run in runs_that_fit(np.arange(len(pairs)), sizes, capacity):
        room = memory - memory // 4
        if sizes[run[0]] > capacity:
            sources: list[ReadBatches] = [functools.partial(distances.stream, pairs[run[0]])]
        else:
            sources = distances.hold(pairs[run], sizes[run], is_weighted)
            room -= int(sizes[run].sum()) * _BYTES_PER_ENTRY
        for entries in (all_rows[pairs[run]] @ [2, 1]).tolist():
            progress.beat()
            on_host = Workplace.on_cpu(min(room, entries * _MOST_AUC_BYTES_PER_ENTRY), place.threads, team)
            lost, negative, positive = add_up_marks(NOT_WON, sources.pop(0), on_host)
            areas.append(1 - lost / (negative * positive) if negative and positive else math.nan)
    return math.fsum(areas) / len(areas)


def _small_batches(read_batches: ReadBatches, rows: int) -> Iterator[ScoreBatch]:
    for batch in read_batches():
        for start in range(0, len(batch.labels), rows):
            yield batch.part(start, start + rows)


def _count_classes(classes: int, read_batches: ReadBatches) -> tuple[np.ndarray, bool]:
    """Return this worker's number of rows of each class, and whether the rows have weights."""
    counts, is_weighted = np.zeros(classes, np.int64), False
    for _, labels, weights, *_ in read_batches():
        is_weighted = weights is not None
        counts += np.bincount(labels.astype(np.int64), minlength=classes)
    return counts, is_weighted


class _Distances:
    """Turns a pair of classes into a binary AUC problem, whose rows are called *entries* and scores *distances*.

    A row of the first class gives two positive entries (see `_widen`), and a row of the second gives one negative.
    """

    def __init__(self, read_batches: ReadBatches, costs: np.ndarray) -> None:
        self._read_batches, self._costs = read_batches, costs

    def stream(self, pair: np.ndarray) -> Iterator[ScoreBatch]:
        for batch in self._read_batches():
            yield self._entries(batch, pair, *(np.flatnonzero(batch.labels == label) for label in pair))

    def hold(self, pairs: np.ndarray, sizes: np.ndarray, is_weighted: bool) -> list[ReadBatches]:
        """Read the rows once, and return a reader of each class pair's `sizes[i]` binary AUC rows, held in memory."""
        problems = [(np.empty((1, size)), np.empty(size), np.empty(size) if is_weighted else None) for size in sizes]
        filled = [0] * len(pairs)
        for batch in self._read_batches():
            labels = batch.labels.astype(np.min_scalar_type(len(self._costs)))  # which sorts in linear time
            ends = np.cumsum(np.bincount(labels, minlength=len(self._costs)))
            rows_of = np.split(labels.argsort(kind="stable"), ends[:-1])
            for number, pair in enumerate(pairs):
                entries = self._entries(batch, pair, rows_of[pair[0]], rows_of[pair[1]])
                places = slice(filled[number], filled[number] + len(entries.labels))
                for column, values in zip(problems[number], entries[:3], strict=True):
                    if column is not None:
                        column[..., places] = values
                filled[number] = places.stop
        if filled != sizes.tolist():
            raise RuntimeError("the labels changed between two passes of a metric")
        return [[ScoreBatch(*columns)].__iter__ for columns in problems]

    def _entries(self, batch: ScoreBatch, pair: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> ScoreBatch:
        """Return binary AUC rows for `pair`: the batch's rows `firsts` as positives, twice, `seconds` as negatives."""
        scores, weights = batch.scores, batch.weights
        factors = self._costs[pair[0]] - self._costs[pair[1]]
        rows = np.concatenate([firsts, firsts, seconds])
        distances, labels = np.zeros(len(rows)), np.zeros(len(rows))
        with np.errstate(all="ignore"):
            for line in np.flatnonzero(factors):
                distances += factors[line] * scores[line][rows]
            distances *= factors[pair[0]] - factors[pair[1]]
        _widen(distances, len(firsts))
        labels[: 2 * len(firsts)] = 1
        return ScoreBatch(distances[None], labels, None if weights is None else weights[rows])


@compiled
def _widen(distances: np.ndarray, rows: int) -> None:
    """Move one copy of each positive row's distance (its score) down by EPSILON, and the other copy up, in place.

    `distances` starts with `rows` positives, twice over. LightGBM calls distances a tie when they are less than EPSILON
    apart. A negative that close then lies below just one of the copies, and so counts half.
    """
    for row in range(rows):
        distance = distances[row]
        low, high = distance - EPSILON, distance + EPSILON
        distances[row] = low if distance - low < EPSILON else np.nextafter(low, np.inf)
        distances[rows + row] = high if high - distance >= EPSILON else np.nextafter(high, np.inf)
