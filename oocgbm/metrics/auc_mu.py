"""AUC-mu: the mean, over all pairs of classes, of the AUC with which the scores tell the two apart.

For a pair, each of its rows has a distance: a sum of its raw scores, with factors from the costs of confusion. One pass
takes the distances of as many pairs as fit in memory. A pair that does not fit is read again for each pass of its AUC.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from oocgbm.metrics.auc_kernels import NOT_WON
from oocgbm.metrics.auc_passes import add_up_marks, runs_that_fit
from oocgbm.metrics.checks import check_labels, check_weights
from oocgbm.metrics.row_sums import Block, Blocks
from oocgbm.metrics.settings import MetricSettings
from oocgbm.runtime import progress
from oocgbm.runtime.team import Team
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.rules import EPSILON

# An entry is a distance, a label and a weight.
_BYTES_PER_ENTRY = 24
_BYTES_PER_PIECE_ROW = 128
_LEAST_PIECE_ROWS, _MOST_PIECE_ROWS = 1024, 1 << 18
# More is of no use to a pair, and would only make its tables larger.
_MOST_AUC_BYTES_PER_ENTRY = 192


def auc_mu(settings: MetricSettings, blocks: Blocks, *, memory: int, threads: int, team: Team) -> float:
    """As in LightGBM, it is NaN where a class is absent."""
    classes = settings.objective.classes
    costs = (
        np.reshape(settings.auc_mu_weights, (classes, classes)) if settings.auc_mu_weights else np.ones((classes,) * 2)
    )
    np.fill_diagonal(costs, 0)
    piece_rows = min(max(memory // 4 // _BYTES_PER_PIECE_ROW, _LEAST_PIECE_ROWS), _MOST_PIECE_ROWS)
    distances = _Distances(functools.partial(_pieces, blocks, piece_rows), costs)
    own_rows, is_weighted = _count_classes(settings, distances.pieces)
    all_rows = team.add(own_rows)
    if not all_rows.all():
        return math.nan

    pairs = np.column_stack(np.triu_indices(classes, 1))
    # The members of a team may hold different pairs at a time: they only meet in the AUC of each.
    sizes, capacity, areas = own_rows[pairs] @ [2, 1], memory // 4 // _BYTES_PER_ENTRY, []
    for run in runs_that_fit(np.arange(len(pairs)), sizes, capacity):
        room = memory - memory // 4
        if sizes[run[0]] > capacity:
            sources: list[Blocks] = [functools.partial(distances.stream, pairs[run[0]])]
        else:
            sources = distances.hold(pairs[run], sizes[run], is_weighted)
            room -= int(sizes[run].sum()) * _BYTES_PER_ENTRY
        for entries in (all_rows[pairs[run]] @ [2, 1]).tolist():
            progress.beat()
            used = min(room, entries * _MOST_AUC_BYTES_PER_ENTRY)
            lost, negative, positive = add_up_marks(NOT_WON, sources.pop(0), memory=used, threads=threads, team=team)
            areas.append(1 - lost / (negative * positive) if negative and positive else math.nan)
    return math.fsum(areas) / len(areas)


def _pieces(blocks: Blocks, piece_rows: int) -> Iterator[Block]:
    for scores, labels, weights in blocks():
        for start in range(0, len(labels), piece_rows):
            rows = slice(start, start + piece_rows)
            yield scores[:, rows], labels[rows], None if weights is None else weights[rows]


def _count_classes(settings: MetricSettings, pieces: Blocks) -> tuple[np.ndarray, bool]:
    """The rows of each class, and whether they have weights."""
    counts, is_weighted = np.zeros(settings.objective.classes, np.int64), False
    for _, labels, weights in pieces():
        check_labels(settings, labels, int(counts.sum()))
        if weights is not None:
            check_weights(weights, int(counts.sum()))
            is_weighted = True
        counts += np.bincount(labels.astype(np.int64), minlength=settings.objective.classes)
    return counts, is_weighted


class _Distances:
    """Makes a binary problem of a pair of classes. A row of the first gives two positives, of the second a negative."""

    def __init__(self, pieces: Blocks, costs: np.ndarray) -> None:
        self.pieces, self._costs = pieces, costs

    def stream(self, pair: np.ndarray) -> Iterator[Block]:
        for piece in self.pieces():
            yield self._entries(piece, pair, *(np.flatnonzero(piece[1] == label) for label in pair))

    def hold(self, pairs: np.ndarray, sizes: np.ndarray, is_weighted: bool) -> list[Blocks]:
        held = [(np.empty((1, size)), np.empty(size), np.empty(size) if is_weighted else None) for size in sizes]
        filled = [0] * len(pairs)
        for piece in self.pieces():
            labels = piece[1].astype(np.min_scalar_type(len(self._costs)))  # which sorts in linear time
            ends = np.cumsum(np.bincount(labels, minlength=len(self._costs)))
            rows_of = np.split(labels.argsort(kind="stable"), ends[:-1])
            for number, pair in enumerate(pairs):
                entries = self._entries(piece, pair, rows_of[pair[0]], rows_of[pair[1]])
                places = slice(filled[number], filled[number] + len(entries[1]))
                for column, values in zip(held[number], entries, strict=True):
                    if column is not None:
                        column[..., places] = values
                filled[number] = places.stop
        if filled != sizes.tolist():
            raise RuntimeError("the labels changed between two passes of a metric")
        return [[block].__iter__ for block in held]

    def _entries(self, piece: Block, pair: np.ndarray, first_rows: np.ndarray, second_rows: np.ndarray) -> Block:
        scores, _, weights = piece
        factors = self._costs[pair[0]] - self._costs[pair[1]]
        rows = np.concatenate([first_rows, first_rows, second_rows])
        distances, labels = np.zeros(len(rows)), np.zeros(len(rows))
        with np.errstate(all="ignore"):
            for line in np.flatnonzero(factors):
                distances += factors[line] * scores[line][rows]
            distances *= factors[pair[0]] - factors[pair[1]]
        _widen(distances, len(first_rows))
        labels[: 2 * len(first_rows)] = 1
        return distances[None], labels, None if weights is None else weights[rows]


@compiled
def _widen(distances: np.ndarray, rows: int) -> None:
    """Moves the two copies of each positive to the lowest distance that ties with it, and the lowest that beats it.

    LightGBM calls distances a tie when they are less than EPSILON apart, which evens out the rounding of leaf values.
    A negative in that band is then below one of the copies, and so counts half.
    """
    for row in range(rows):
        distance = distances[row]
        low, high = distance - EPSILON, distance + EPSILON
        distances[row] = low if distance - low < EPSILON else np.nextafter(low, np.inf)
        distances[rows + row] = high if high - distance >= EPSILON else np.nextafter(high, np.inf)
