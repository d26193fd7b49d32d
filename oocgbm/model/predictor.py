"""Predictions for arrays, files and stores, in batches that fit `host_memory`."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.dataset import Dataset
from oocgbm.ingest.prediction import ModelInput, Rows
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.outputs import OutputTransform
from oocgbm.model.pandas_categories import category_names, has_pandas_lists, lists_by_feature, with_codes
from oocgbm.model.store_scores import BYTES_PER_SCORE, score_store
from oocgbm.params import Params
from oocgbm.progress import log, task
from oocgbm.resources import host_budget, thread_count
from oocgbm.selection import RowRange
from oocgbm.store_columns import find_id_name
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_storage import Store, is_store

# Larger batches are no faster.
_MOST_SCORES_IN_BATCH = 1 << 20
_STEPS_PER_TRANSFORM = 10


class Predictor:
    """Applies all the trees of a model. Keep it between calls: flattening them costs more than a few rows do."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._transform = OutputTransform.parse(model.objective)

    def batches(self, data: Any, params: Params, *, with_ids: bool = False) -> Iterator[Rows]:
        """In row order: float64 [rows], or [rows, classes] if there are several."""
        threads = thread_count(params)
        selection = None
        if is_dataset := isinstance(data, Dataset):
            data, selection = data._open_to_predict(params), data._selection()
        elif isinstance(data, str | os.PathLike) and is_store(data):
            data = Store.open(data)
        if isinstance(data, Store):
            selection = selection or RowRange(0, data.rows)
            id_name = find_id_name(data, params) if with_ids else None
            if id_name is None and not is_dataset:
                _warn_of_skipped_rows(data)
            rows = selection.count
            raw_scores = score_store(self.model, data, selection, id_name, host_budget(params), threads)
        else:
            rows, raw_scores = None, self._score_values(data, params, with_ids, threads)
        with task("Predicting", rows) as bar:
            for scores, ids, _ in raw_scores:
                if not params.predict_raw_score:
                    self._transform_in_place(scores, threads)
                bar.advance(scores.shape[1])
                yield Rows(scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T), ids)

    @functools.cached_property
    def _forest(self) -> Forest:
        return Forest.from_model(self.model)

    @functools.cached_property
    def _narrow_forest(self) -> tuple[Forest, list[np.ndarray]]:
        return self._forest.narrowed([0])

    def _score_values(self, data: Any, params: Params, with_ids: bool, threads: int) -> Iterator[Rows]:
        model = self.model
        if _is_ready_to_walk(data, len(model.feature_names)):
            forest, tables = self._forest, iter([Rows(data)])
        else:
            forest, (used,) = self._narrow_forest
            tables = _read(model, data, params, used, with_ids)
        scores_in_batch = _MOST_SCORES_IN_BATCH
        if params.host_memory is not None:
            scores_in_batch = min(scores_in_batch, params.host_memory // (8 * BYTES_PER_SCORE))
        step = max(scores_in_batch // model.trees_per_round, 1)
        for table, ids, is_skipped in tables:
            for start in range(0, len(table), step):
                scores = np.zeros((model.trees_per_round, min(step, len(table) - start)))
                forest.add_scores(table, start, scores, threads)
                if is_skipped is not None:
                    scores[:, is_skipped[start : start + step]] = np.nan
                yield Rows(scores, ids and ids.slice(start, step))

    def _transform_in_place(self, scores: np.ndarray, threads: int) -> None:
        if self.model.average_output:
            scores /= max(self.model.rounds, 1)

        def transform(start: int, stop: int) -> None:
            scores[:, start:stop] = self._transform.apply(scores[:, start:stop])

        run_ranges(threads, scores.shape[1], len(scores) * _STEPS_PER_TRANSFORM, transform)


def _warn_of_skipped_rows(store: Store) -> None:
    for name in ("bad_rows", "missing_label"):
        if store.binning.get(name) == "skip":
            log.warning(
                "%s was binned with %s=skip: if any row was skipped, the predictions do not line up with the input. "
                "An id_column shows which row each is for",
                store.path,
                name,
            )


def _is_ready_to_walk(data: Any, features: int) -> bool:
    """Such an array is read in place. Subclasses may mask values, or be mapped from a file."""
    return (
        type(data) is np.ndarray
        and data.shape[1:] == (features,)
        and data.dtype in (np.float32, np.float64)
        and data.flags.forc
        and data.flags.aligned
    )


def _read(model: Model, data: Any, params: Params, used: np.ndarray, with_ids: bool) -> Iterator[Rows]:
    """A bare matrix holds the codes of categories, as in LightGBM. Anything else holds their names."""
    table = ModelInput(data, params, model.feature_names, model.label_index)
    if has_pandas_lists(model) and hasattr(data, "isetitem"):
        columns, lists = table.columns(), lists_by_feature(model, table.text_features())
        coded = with_codes(data, {columns[feature]: lists[feature] for feature in lists.keys() & columns.keys()})
        return ModelInput(coded, params, model.feature_names, model.label_index).read(used, {})
    names = {} if table.is_bare_matrix else category_names(model, table.text_features)
    return table.read(used, names, with_ids=with_ids)
