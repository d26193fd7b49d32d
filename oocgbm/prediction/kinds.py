"""The kinds of prediction for a row: its scores, its leaves or its features' contributions.

Trees add, in order, to *raw predictions*: an array of shape [values per row, rows], before any transform. On a
cluster the workers make those, and the calling process finishes them, for two reasons: an exponential may round
differently on another machine, and raw contributions are small, since they omit the features that no tree uses.
"""

import abc
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.outputs import output_transform
from oocgbm.prediction.contributions import Explainer
from oocgbm.prediction.walker import Walker
from oocgbm.readers.objects.tables import is_sparse
from oocgbm.readers.source import is_on_gpu
from oocgbm_kernels.cpu.forest_kernels import STEPS_PER_EXPLAINED_SPLIT
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.forest_records import ShapTables
from oocgbm_kernels.records import Buffer

# The memory for one predicted value covers the raw value, its finished form, and the caller's previous batch.
BYTES_PER_VALUE = 32
# Larger batches are no faster, unless a row has so many values that the threads would get few rows each.
USUAL_VALUES_IN_BATCH, MOST_VALUES_IN_BATCH = 1 << 20, 1 << 23


def values_in_batch(memory: int | None, wanted: int = USUAL_VALUES_IN_BATCH) -> int:
    """Return how many predicted values a batch may hold: `wanted`, but no more than fit an eighth of `memory` bytes."""
    return wanted if memory is None else min(wanted, memory // (8 * BYTES_PER_VALUE))


class PredictionKind(abc.ABC):
    """What to predict for each row (scores, leaves or SHAP values), and how to turn the trees' raw output into that."""

    lines: int  # how many raw values a row has
    shape: tuple[int, ...]  # the shape of one row's finished prediction
    dtype: type = np.float64
    shap: ShapTables | None = None
    _steps_to_finish = 1  # for one raw value

    @property
    def columns(self) -> int:
        return self.shape[0] if self.shape else 1

    def steps_per_row(self, forest: Forest) -> float:
        """Estimate the simple steps that the CPU takes for a row."""
        trees = max(len(forest.roots), 1)
        return trees * math.log2(len(forest.splits) / trees + 1)

    def blank(self, rows: int, zeros: Callable[..., Buffer] = np.zeros) -> Buffer:
        """Return the array of shape [values per row, rows] that `add` fills, as it is before the first tree."""
        return zeros((self.lines, rows), np.float64)

    def add(self, walker: Walker, forest: Forest, table: Any, trees: range, raw: Buffer) -> None:
        """Add the output of `trees` to the array `raw` on the walker's device, for each row of `table`."""
        walker.walk(forest, table, trees, raw)

    def mark_skipped(self, raw: np.ndarray, rows: np.ndarray) -> None:
        """Set the predictions in `raw` to NaN (-1 for leaves) for the mask `rows` of skipped input rows."""
        raw[:, rows] = np.nan

    @abc.abstractmethod
    def _finish_into(self, raw: np.ndarray, zeros: np.ndarray) -> None:
        """Write the final predictions for `raw` to `zeros` [rows, columns], on one thread."""

    def finish(self, raw: np.ndarray, threads: int, zeros: np.ndarray | None = None) -> np.ndarray:
        """Convert the trees' output `raw` [values per row, rows] to final predictions, [rows, *shape] in C order.

        They are written to `zeros`, if that is given.
        """
        rows = raw.shape[1]
        finished = np.zeros((rows, *self.shape), self.dtype) if zeros is None else zeros
        table = finished.reshape(rows, self.columns)

        def finish_rows(start: int, stop: int) -> None:
            self._finish_into(raw[:, start:stop], table[start:stop])

        run_ranges(threads, rows, self.lines * self._steps_to_finish, finish_rows)
        return finished

    def finish_in_parts(self, raw: np.ndarray, memory: int | None, threads: int) -> Iterator[tuple[int, np.ndarray]]:
        """Apply `finish` to `raw` in batches that fit `memory`, and yield each batch's first row and predictions.

        SHAP values can grow a thousandfold when finished, since they gain a column for every unused feature.
        """
        step = max(raw.shape[1] if self.columns == self.lines else values_in_batch(memory) // self.columns, 1)
        for start in range(0, raw.shape[1], step):
            yield start, self.finish(raw[:, start : start + step], threads)

    def gather(self, batches: Iterable[np.ndarray], data: Any, rows: int | None, threads: int) -> Any:
        """Finish the raw `batches` that were predicted for `data`, and join them as `Booster.predict` returns them.

        `rows` is how many rows they have, if that is known.
        """
        if is_on_gpu(data):
            return self._gather_on_gpu(batches, data, len(data) if rows is None else rows, threads)
        if rows is not None:
            # The result starts as zeros, so the SHAP values of unused features are never written.
            result: np.ndarray = np.zeros((rows, *self.shape), self.dtype)
            row = 0
            for raw in batches:
                self.finish(raw, threads, result[row : (row := row + raw.shape[1])])
            return result[:row]
        # Growing one buffer, unlike joining the batches, never holds the result twice.
        collected, rows = bytearray(), 0
        for raw in batches:
            rows += raw.shape[1]
            for _, finished in self.finish_in_parts(raw, None, threads):
                collected += finished.ravel().data
        return np.frombuffer(collected, self.dtype).reshape(rows, *self.shape)

    def _gather_on_gpu(self, batches: Iterable[np.ndarray], data: Any, rows: int, threads: int) -> Any:
        """Join the batches in a CuPy array beside `data`. The host finishes them, since a GPU's `exp` may differ."""
        with data.device:
            result, row = sys.modules["cupy"].empty((rows, *self.shape), self.dtype), 0
        for raw in batches:
            for _, finished in self.finish_in_parts(raw, None, threads):
                with data.device:
                    result[row : (row := row + len(finished))].set(finished)
        return result


class Scores(PredictionKind):
    """Each row's score for each class, transformed as the objective says unless `raw` is set."""

    _steps_to_finish = 10

    def __init__(self, model: Model, *, raw: bool) -> None:
        self.lines = model.trees_per_round
        self.shape = (self.lines,) if self.lines > 1 else ()
        self._transform = None if raw else output_transform(model.objective)
        self._divisor = max(model.rounds, 1) if model.average_output else 1

    def _finish_into(self, raw: np.ndarray, zeros: np.ndarray) -> None:
        if self._transform is not None:
            raw = self._transform(raw / self._divisor if self._divisor > 1 else raw)
        zeros[:] = raw.T


class EarlyScores(PredictionKind):
    """Scores under `pred_early_stop`: a row takes no more trees once its best class leads by more than `margin`.

    The raw array has an extra value per row, which marks it as stopped, since a call of `add` may get only some trees.
    """

    OBJECTIVES = ("binary", "multiclass", "multiclassova", "lambdarank", "rank_xendcg")

    def __init__(self, model: Model, scores: Scores, rounds_between_checks: int, margin: float) -> None:
        self.lines, self.shape = scores.lines + 1, scores.shape
        self._scores, self._margin = scores, margin
        self._trees_between_checks = rounds_between_checks * model.trees_per_round

    def add(self, walker: Walker, forest: Forest, table: Any, trees: range, raw: Buffer) -> None:
        scores, has_stopped, first = raw[:-1], raw[-1], trees.start
        table = table if walker.device.is_host else walker.as_matrix(table)
        while first < trees.stop:
            next_check = (first // self._trees_between_checks + 1) * self._trees_between_checks
            walker.walk(forest, table, range(first, min(next_check, trees.stop)), scores, has_stopped)
            if next_check <= trees.stop:
                walker.device.forest_kernels.mark_stopped(scores, self._margin, has_stopped)
            first = next_check

    def _finish_into(self, raw: np.ndarray, zeros: np.ndarray) -> None:
        self._scores._finish_into(raw[:-1], zeros)


class Leaves(PredictionKind):
    """The leaf that each row reaches in each tree."""

    dtype = np.int32

    def __init__(self, model: Model) -> None:
        self.lines = len(model.trees)
        self.shape = (self.lines,)

    def blank(self, rows: int, zeros: Callable[..., Buffer] = np.zeros) -> Buffer:
        return zeros((rows, self.lines), np.int32).T

    def mark_skipped(self, raw: np.ndarray, rows: np.ndarray) -> None:
        raw[:, rows] = -1

    def _finish_into(self, raw: np.ndarray, zeros: np.ndarray) -> None:
        zeros[:] = raw.T


class Contributions(PredictionKind):
    """SHAP values. A row has, for each class in turn, every feature's value and then the expected score."""

    def __init__(self, model: Model, forest: Forest) -> None:
        self._explainer = Explainer.from_model(model, forest)
        self.lines, self._width = len(self._explainer.columns), len(model.feature_names) + 1
        self._expected_scores = self._explainer.expected[self._explainer.columns % self._width == self._width - 1]
        self.shape, self.shap = (model.trees_per_round * self._width,), self._explainer.tables

    def steps_per_row(self, forest: Forest) -> float:
        return len(forest.splits) * STEPS_PER_EXPLAINED_SPLIT

    def add(self, walker: Walker, forest: Forest, table: Any, trees: range, raw: Buffer) -> None:
        walker.explain(forest, self._explainer.tables, table, trees, raw)

    def gather(self, batches: Iterable[np.ndarray], data: Any, rows: int | None, threads: int) -> Any:
        return self._gather_sparse(batches, data) if is_sparse(data) else super().gather(batches, data, rows, threads)

    def mean_sizes(self, batches: Iterable[np.ndarray]) -> np.ndarray | None:
        """Return the mean |SHAP| over the predicted rows of raw `batches`, as [classes, features], or None."""
        totals, rows = np.zeros(self.lines), 0
        for raw in batches:
            is_predicted = ~np.isnan(raw[-1])
            totals += np.abs(raw).sum(axis=1, where=is_predicted)
            rows += int(np.count_nonzero(is_predicted))
        means = np.zeros(self.columns)
        means[self._explainer.columns] = totals / max(rows, 1)
        return means.reshape(-1, self._width)[:, :-1] if rows else None

    def _finish_into(self, raw: np.ndarray, zeros: np.ndarray) -> None:
        """No tree adds to the lines of the expected scores, such as `raw[-1]`. NaN there marks a skipped row."""
        zeros[:, self._explainer.columns] = raw.T
        zeros[:, self._width - 1 :: self._width] = self._expected_scores
        zeros[np.isnan(raw[-1])] = np.nan

    def _gather_sparse(self, batches: Iterable[np.ndarray], data: Any) -> Any:
        """Join batches of SHAP values for the sparse `data` into a sparse matrix, or a list of one for each class.

        As in LightGBM, a matrix is CSC if `data` is, else CSR, and float64 if `data` is, else float32.
        """
        sparse = sys.modules["scipy.sparse"]

        def finish(raw: np.ndarray) -> Any:
            dtype = np.float64 if data.dtype == np.float64 else np.float32
            used = sparse.csr_matrix((raw.T + self._explainer.expected).astype(dtype, copy=False))
            parts = (used.data, self._explainer.columns[used.indices], used.indptr)
            return sparse.csr_matrix(parts, (raw.shape[1], self.columns))

        layout = "csc" if isinstance(data, sparse.csc_matrix) else "csr"
        whole = sparse.vstack([*map(finish, batches)] or [finish(self.blank(0))], layout)
        if self.columns == self._width:
            return whole
        return [whole[:, first : first + self._width] for first in range(0, self.columns, self._width)]
