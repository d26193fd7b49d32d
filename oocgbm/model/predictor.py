"""Predictions for arrays, files and stores, in batches that fit `host_memory`."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm import ingest
from oocgbm.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.outputs import OutputTransform
from oocgbm.model.store_forest import forest_on_bins
from oocgbm.params import Params
from oocgbm.progress import task
from oocgbm.resources import format_bytes, host_budget, thread_count
from oocgbm.selection import RowRange, RowSelection
from oocgbm_kernels.cpu.threads import run_parts, run_ranges
from oocgbm_storage import Store, is_store

# Larger batches are no faster.
_MOST_SCORES_IN_BATCH = 1 << 20
# The raw score, its prediction, and the previous batch, which the caller may still hold.
_BYTES_PER_SCORE = 32
_BYTES_PER_BIN = 2
_READER_BYTES = 8 << 20
_STEPS_PER_TRANSFORM = 10


class Predictor:
    """Applies all the trees of a model. Keep it between calls: flattening them costs more than a few rows do."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._transform = OutputTransform.parse(model.objective)

    def batches(self, data: Any, params: Params) -> Iterator[np.ndarray]:
        """In row order: float64 [rows], or [rows, classes] if there are several."""
        threads = thread_count(params)
        selection = None
        if isinstance(data, Dataset):
            data, selection = data._open(params), data._selection()
        elif isinstance(data, str | os.PathLike) and is_store(data):
            data = Store.open(data)
        if isinstance(data, Store):
            selection = selection or RowRange(0, data.rows)
            rows, raw_scores = selection.count, self._score_store(data, selection, host_budget(params), threads)
        else:
            rows, raw_scores = None, self._score_values(data, params, threads)
        with task("Predicting", rows) as bar:
            for scores in raw_scores:
                if not params.predict_raw_score:
                    self._transform_in_place(scores, threads)
                bar.advance(scores.shape[1])
                yield scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T)

    @functools.cached_property
    def _forest(self) -> Forest:
        return Forest.from_model(self.model)

    def _score_values(self, data: Any, params: Params, threads: int) -> Iterator[np.ndarray]:
        model = self.model
        if _is_ready_to_walk(data, len(model.feature_names)):
            forest, tables = self._forest, iter([data])
        else:
            _refuse_pandas_categories(data, model)
            forest, (used,) = self._forest.narrowed([0])
            tables = ingest.read_features(data, params, model.feature_names, used, label_index=model.label_index)
        scores_in_batch = _MOST_SCORES_IN_BATCH
        if params.host_memory is not None:
            scores_in_batch = min(scores_in_batch, params.host_memory // (8 * _BYTES_PER_SCORE))
        step = max(scores_in_batch // model.trees_per_round, 1)
        for table in tables:
            for start in range(0, len(table), step):
                scores = np.zeros((model.trees_per_round, min(step, len(table) - start)))
                forest.add_scores(table, start, scores, threads)
                yield scores

    def _score_store(self, store: Store, rows: RowSelection, budget: int, threads: int) -> Iterator[np.ndarray]:
        forest = forest_on_bins(self.model, store.features, f"store {store.path}")
        block_rows = np.diff(store.block_starts).tolist()
        classes = self.model.trees_per_round
        tree_starts = _plan_tree_runs(forest, len(store.features), max(block_rows, default=1), classes, budget)
        forest, used_by_run = forest.narrowed(tree_starts)
        runs = list(map(slice, tree_starts, [*tree_starts[1:], None]))

        blocks = np.flatnonzero(rows.live_blocks(store.block_starts)).tolist()

        def score_block(first: int, walkers: int, offset: int) -> np.ndarray:
            block = blocks[first + offset]
            scores = np.zeros((classes, block_rows[block]))
            for trees, used in zip(runs, used_by_run, strict=True):
                forest.add_scores(store.read_feature_bins(block, used).T, 0, scores, walkers, trees)
            mask = rows.mask(*store.block_starts[block : block + 2].tolist())
            return scores if mask.all() else scores.compress(mask, axis=1)

        # With room for a block each, the threads share the reading too. Otherwise they walk one block together.
        row_bytes = classes * _BYTES_PER_SCORE + max(map(len, used_by_run)) * _BYTES_PER_BIN
        has_room = threads * (max(block_rows, default=1) * row_bytes + _READER_BYTES) <= budget
        side_by_side = len(blocks) // threads * threads if has_room else 0
        for first in range(0, side_by_side, threads):
            yield from run_parts(threads, threads, functools.partial(score_block, first, 1))
        for first in range(side_by_side, len(blocks)):
            yield score_block(first, threads, 0)

    def _transform_in_place(self, scores: np.ndarray, threads: int) -> None:
        if self.model.average_output:
            scores /= max(self.model.rounds, 1)

        def transform(start: int, stop: int) -> None:
            scores[:, start:stop] = self._transform.apply(scores[:, start:stop])

        run_ranges(threads, scores.shape[1], len(scores) * _STEPS_PER_TRANSFORM, transform)


def _is_ready_to_walk(data: Any, features: int) -> bool:
    """Such an array is read in place. Subclasses may mask values, or be mapped from a file."""
    return (
        type(data) is np.ndarray
        and data.shape[1:] == (features,)
        and data.dtype in (np.float32, np.float64)
        and data.flags.forc
        and data.flags.aligned
    )


def _refuse_pandas_categories(data: Any, model: Model) -> None:
    """LightGBM trains on the positions of pandas categories, so their values would be misread."""
    if model.pandas_categorical.strip() not in ("null", "[]") and hasattr(data, "select_dtypes"):
        for column in data.select_dtypes("category").columns[:1]:
            raise InputError(f"column {column!r} has the category dtype; pass the codes that the model was trained on")


def _plan_tree_runs(forest: Forest, features: int, block_rows: int, classes: int, budget: int) -> list[int]:
    """The first tree of each run of trees whose columns of one row block fit the budget together."""
    score_bytes, column_bytes = block_rows * classes * _BYTES_PER_SCORE, block_rows * _BYTES_PER_BIN
    columns_by_tree = [np.unique(forest.columns_of(tree, tree + 1)) for tree in range(len(forest.roots))]
    least = score_bytes + column_bytes * max(map(len, columns_by_tree), default=0)
    if budget < least:
        raise ParameterError(
            f"host_memory={format_bytes(budget)} is too small to predict row blocks of {block_rows:,} rows; "
            f"give it at least {format_bytes(least * 1.01)}, or bin with a smaller chunk_rows"
        )
    most_columns = (budget - score_bytes) // column_bytes
    starts, columns_in_run = [0], 0
    last_used_by = np.full(features, -1)
    for tree, columns in enumerate(columns_by_tree):
        columns_in_run += int(np.count_nonzero(last_used_by[columns] < starts[-1]))
        if columns_in_run > most_columns:
            starts.append(tree)
            columns_in_run = len(columns)
        last_used_by[columns] = tree
    return starts
