"""The kinds of prediction for a row: its scores, its leaves or its features' contributions.

Trees add, in order, to *raw predictions*: an array of shape [values per row, rows], before any transform. On a
cluster the workers make those, and the calling process finishes them, for two reasons: an exponential may round
differently on another machine, and raw contributions are small, since they omit the features that no tree uses.
"""

import abc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.outputs import output_transform
from oocgbm.prediction.contributions import Explainer
from oocgbm.prediction.sparse_tables import SparseTable
from oocgbm.readers.objects.tables import is_sparse
from oocgbm_kernels.cpu.threads import run_ranges

# The memory for one predicted value covers the raw value, its finished form, and the caller's previous batch.
BYTES_PER_VALUE = 32
# Larger batches are no faster, unless a row has so many values that the threads would get few rows each.
USUAL_VALUES_IN_BATCH, MOST_VALUES_IN_BATCH = 1 << 20, 1 << 23
_STEPS_PER_TRANSFORM = 10


def values_in_batch(memory: int | None, wanted: int = USUAL_VALUES_IN_BATCH) -> int:
    """Return how many predicted values a batch may hold: `wanted`, but no more than fit an eighth of `memory` bytes."""
    return wanted if memory is None else min(wanted, memory // (8 * BYTES_PER_VALUE))


class PredictionKind(abc.ABC):
    """What to predict for each row (scores, leaves or SHAP values), and how to turn the trees' raw output into that."""

    lines: int  # how many raw values a row has
    shape: tuple[int, ...]  # the shape of one row's finished prediction
    dtype: type = np.float64

    @property
    def columns(self) -> int:
        return self.shape[0] if self.shape else 1

    def blank(self, rows: int) -> np.ndarray:
        """Return the array of shape [values per row, rows] that `add` fills, as it is before the first tree."""
        return np.zeros((self.lines, rows))

    def add(self, forest: Forest, table: Any, first_row: int, raw: np.ndarray, threads: int, trees: slice) -> None:
        """Add the output of `trees` to the array `raw`, whose column i is for row `first_row + i` of `table`."""
        forest.walk(table, first_row, raw, threads, trees)

    def mark_skipped(self, raw: np.ndarray, rows: np.ndarray) -> None:
        """Set the predictions in `raw` to NaN (-1 for leaves) for the mask `rows` of skipped input rows."""
        raw[:, rows] = np.nan

    @abc.abstractmethod
    def finish(self, raw: np.ndarray, threads: int) -> np.ndarray:
        """Convert the trees' output `raw` [values per row, rows] to final predictions, [rows, *shape] in C order."""

    def finish_in_parts(self, raw: np.ndarray, memory: int | None, threads: int) -> Iterator[tuple[int, np.ndarray]]:
        """Apply `finish` to `raw` in batches that fit `memory`, and yield each batch's first row and predictions.

        SHAP values can grow a thousandfold when finished, since they gain a column for every unused feature.
        """
        step = max(raw.shape[1] if self.columns == self.lines else values_in_batch(memory) // self.columns, 1)
        for start in range(0, raw.shape[1], step):
            yield start, self.finish(raw[:, start : start + step], threads)

    def gather(self, batches: Iterable[np.ndarray], data: Any, threads: int) -> Any:
        """Finish the raw `batches` that were predicted for `data`, and join them as `Booster.predict` returns them."""
        # Growing one buffer, unlike joining the batches, never holds the result twice.
        collected, rows = bytearray(), 0
        for raw in batches:
            rows += raw.shape[1]
            for _, finished in self.finish_in_parts(raw, None, threads):
                collected += finished.ravel().data
        return np.frombuffer(collected, self.dtype).reshape(rows, *self.shape)


class Scores(PredictionKind):
    """Each row's score for each class, transformed as the objective says unless `raw` is set."""

    def __init__(self, model: Model, *, raw: bool) -> None:
        self.lines = model.trees_per_round
        self.shape = (self.lines,) if self.lines > 1 else ()
        self._transform = None if raw else output_transform(model.objective)
        self._divisor = max(model.rounds, 1) if model.average_output else 1

    def finish(self, raw: np.ndarray, threads: int) -> np.ndarray:
        if (transform := self._transform) is None:
            return np.ascontiguousarray(raw.T).reshape(-1, *self.shape)
        finished = np.empty(raw.shape[::-1])

        def apply(start: int, stop: int) -> None:
            scores = raw[:, start:stop]
            finished[start:stop] = transform(scores / self._divisor if self._divisor > 1 else scores).T

        run_ranges(threads, len(finished), self.lines * _STEPS_PER_TRANSFORM, apply)
        return finished.reshape(-1, *self.shape)


class EarlyScores(PredictionKind):
    """Scores under `pred_early_stop`: a row takes no more trees once its best class leads by more than `margin`.

    The raw array has an extra value per row, which marks it as stopped, since a call of `add` may get only some trees.
    """

    OBJECTIVES = ("binary", "multiclass", "multiclassova", "lambdarank", "rank_xendcg")

    def __init__(self, model: Model, scores: Scores, rounds_between_checks: int, margin: float) -> None:
        self.lines, self.shape = scores.lines + 1, scores.shape
        self._scores, self._margin = scores, margin
        self._trees, self._trees_between_checks = len(model.trees), rounds_between_checks * model.trees_per_round

    def add(self, forest: Forest, table: Any, first_row: int, raw: np.ndarray, threads: int, trees: slice) -> None:
        scores, has_stopped = raw[:-1], raw[-1]
        first, stop, _ = trees.indices(self._trees)
        while first < stop and not has_stopped.all():
            next_check = (first // self._trees_between_checks + 1) * self._trees_between_checks
            advanced = scores.copy()
            forest.walk(table, first_row, advanced, threads, slice(first, min(next_check, stop)))
            np.copyto(scores, advanced, where=has_stopped == 0)
            if next_check <= stop:
                has_stopped[_margins(scores) > self._margin] = 1
            first = next_check

    def finish(self, raw: np.ndarray, threads: int) -> np.ndarray:
        return self._scores.finish(raw[:-1], threads)


def _margins(scores: np.ndarray) -> np.ndarray:
    if len(scores) == 1:
        return 2 * np.abs(scores[0])
    second, best = np.partition(scores, -2, axis=0)[-2:]
    return np.asarray(best - second)


class Leaves(PredictionKind):
    """The leaf that each row reaches in each tree."""

    dtype = np.int32

    def __init__(self, model: Model) -> None:
        self.lines = len(model.trees)
        self.shape = (self.lines,)

    def blank(self, rows: int) -> np.ndarray:
        return np.empty((rows, self.lines), np.int32).T

    def mark_skipped(self, raw: np.ndarray, rows: np.ndarray) -> None:
        raw[:, rows] = -1

    def finish(self, raw: np.ndarray, threads: int) -> np.ndarray:
        return np.ascontiguousarray(raw.T)


class Contributions(PredictionKind):
    """SHAP values. A row has, for each class in turn, every feature's value and then the expected score."""

    def __init__(self, model: Model, forest: Forest) -> None:
        self._explainer = Explainer.from_model(model, forest)
        self.lines, self._width = len(self._explainer.columns), len(model.feature_names) + 1
        self.shape = (model.trees_per_round * self._width,)

    def blank(self, rows: int) -> np.ndarray:
        return np.repeat(self._explainer.expected[:, None], rows, axis=1)

    def add(self, forest: Forest, table: Any, first_row: int, raw: np.ndarray, threads: int, trees: slice) -> None:
        if isinstance(table, SparseTable):
            # A feature without an entry has a SHAP value too, so this matrix is no larger than `raw`.
            table, first_row = table.as_matrix(first_row, raw.shape[1]), 0
        self._explainer.add(forest, table, first_row, raw, threads, trees)

    def finish(self, raw: np.ndarray, threads: int) -> np.ndarray:
        return self._spread(raw, np.zeros((raw.shape[1], self.columns)), threads)

    def gather(self, batches: Iterable[np.ndarray], data: Any, threads: int) -> Any:
        if is_sparse(data):
            return self._gather_sparse(batches, data)
        if not ((isinstance(data, np.ndarray) or hasattr(data, "isetitem")) and data.ndim == 2):
            return super().gather(batches, data, threads)
        # The result starts as zeros, so the columns of unused features are never written.
        result, row = np.zeros((len(data), self.columns)), 0
        for raw in batches:
            self._spread(raw, result[row : row + raw.shape[1]], threads)
            row += raw.shape[1]
        return result

    def _spread(self, raw: np.ndarray, zeros: np.ndarray, threads: int) -> np.ndarray:
        """Copy the used features' SHAP values from `raw` to their columns of `zeros` [rows, columns], and return it.

        A row whose expected score, `raw[-1]`, is NaN becomes all NaN.
        """

        def place(start: int, stop: int) -> None:
            zeros[start:stop, self._explainer.columns] = raw[:, start:stop].T

        run_ranges(threads, len(zeros), self.lines, place)
        zeros[np.isnan(raw[-1])] = np.nan
        return zeros

    def _gather_sparse(self, batches: Iterable[np.ndarray], data: Any) -> Any:
        """Join batches of SHAP values for the sparse `data` into a sparse matrix, or a list of one for each class.

        As in LightGBM, a matrix is CSC if `data` is, else CSR, and float64 if `data` is, else float32.
        """
        sparse = sys.modules["scipy.sparse"]

        def finish(raw: np.ndarray) -> Any:
            used = sparse.csr_matrix(raw.T.astype(np.float64 if data.dtype == np.float64 else np.float32))
            parts = (used.data, self._explainer.columns[used.indices], used.indptr)
            return sparse.csr_matrix(parts, (raw.shape[1], self.columns))

        layout = "csc" if isinstance(data, sparse.csc_matrix) else "csr"
        whole = sparse.vstack([*map(finish, batches)] or [finish(self.blank(0))], layout)
        if self.columns == self._width:
            return whole
        return [whole[:, first : first + self._width] for first in range(0, self.columns, self._width)]
