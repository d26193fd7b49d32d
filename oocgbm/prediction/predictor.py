"""Predictions for arrays, files and stores, in batches that fit `host_memory`."""

import contextlib
import functools
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.binning.workers import Workers
from oocgbm.columns.model_input import ValueBatch
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.store_columns import find_id_name
from oocgbm.errors import ParameterError
from oocgbm.files.locations import names_a_store, open_store
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.params import Params
from oocgbm.prediction import in_memory, on_clusters
from oocgbm.prediction.questions import Contributions, EarlyScores, Leaves, Question, Scores
from oocgbm.prediction.results import gather, with_skipped_rows
from oocgbm.prediction.sparse_forest import SparseForest
from oocgbm.prediction.store_scores import StoreScorer
from oocgbm.prediction.value_scores import OpenTable, ValueScorer
from oocgbm.readers.source import quote
from oocgbm.runtime.progress import log, task
from oocgbm.runtime.resources import host_budget, thread_count
from oocgbm.selection import RowRange, RowSelection
from oocgbm_storage import Store


class Predictor:
    """Applies all the trees of a model. Keep it between calls: flattening them costs more than a few rows do."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def question(self, params: Params) -> Question:
        if params.predict_leaf_index and params.predict_contrib:
            raise ParameterError("predict_leaf_index (pred_leaf) and predict_contrib (pred_contrib): choose one")
        if params.predict_leaf_index:
            return Leaves(self.model)
        if params.predict_contrib:
            return self._contributions
        scores = Scores(self.model, raw=params.predict_raw_score)
        if params.pred_early_stop and self.model.objective.partition(" ")[0] in EarlyScores.OBJECTIVES:
            return EarlyScores(self.model, scores, params.pred_early_stop_freq, params.pred_early_stop_margin)
        return scores

    def batches(
        self, data: Any, params: Params, *, with_ids: bool = False, client: Any = None
    ) -> Generator[ValueBatch, None, None]:
        """Finished answers, in row order. Closing it ends a cluster's work."""
        question, threads = self.question(params), thread_count(params)
        with self._answering(question, data, params, with_ids, client) as batches:
            for raw, ids, _ in batches:
                for start, values in question.finish_in_parts(raw, params.host_memory, threads):
                    yield ValueBatch(values, ids and ids.slice(start, len(values)))

    def whole(self, data: Any, params: Params, client: Any) -> Any:
        """All the finished answers together."""
        question = self.question(params)
        with self._answering(question, data, params, False, client) as batches:
            return gather(question, (batch.values for batch in batches), data, thread_count(params))

    def open_table(self, question: Question, data: Any, params: Params, with_ids: bool = False) -> OpenTable:
        return OpenTable(self.model, self._narrow_forest, question, data, params, with_ids)

    @functools.cached_property
    def _contributions(self) -> Contributions:
        return Contributions(self.model, self._forest)

    @functools.cached_property
    def _forest(self) -> Forest:
        return Forest.from_model(self.model)

    @functools.cached_property
    def _sparse_forest(self) -> Forest:
        return SparseForest.from_model(self.model)

    @functools.cached_property
    def _narrow_forest(self) -> tuple[Forest, list[np.ndarray]]:
        return self._forest.narrowed([0])

    @contextlib.contextmanager
    def _answering(
        self, question: Question, data: Any, params: Params, with_ids: bool, client: Any
    ) -> Iterator[Iterator[ValueBatch]]:
        with contextlib.ExitStack() as stack:
            workers = None
            if client is not None or params.scheduler or params.num_workers:
                workers = stack.enter_context(Workers(params, client))
            yield stack.enter_context(contextlib.closing(self._raw_answers(question, data, params, with_ids, workers)))

    def _raw_answers(
        self, question: Question, data: Any, params: Params, with_ids: bool, workers: Workers | None
    ) -> Generator[ValueBatch, None, None]:
        dataset = data if isinstance(data, Dataset) else None
        if dataset is not None:
            with workers.shared() if workers else contextlib.nullcontext():
                data = dataset._open_to_predict(params)
        elif names_a_store(data, params):
            data = open_store(data, params)
        if not isinstance(data, Store):
            return self._score_values(question, data, params, with_ids, workers)
        id_name = find_id_name(data, params) if with_ids else None
        rows = InputRows.of(data) if dataset is None else dataset._input_rows()
        # A Dataset's predictions go with its labels, and ids tell the rows apart where no record does.
        by_default = "stored" if dataset is not None or (id_name and not rows.is_known) else "input"
        counted = rows.counted_as(params.row_numbers or by_default, "the predictions")
        selection = RowRange(0, data.rows) if dataset is None else dataset._rows_in_store()
        batches = _score_store(StoreScorer(self.model, question, data, id_name), selection, params, workers)
        if not counted.has_gaps:
            return batches
        log.info("Some rows have no prediction, since %s", counted.describe())
        return with_skipped_rows(batches, counted.staying, question, params.host_memory)

    def _score_values(
        self, question: Question, data: Any, params: Params, with_ids: bool, workers: Workers | None
    ) -> Generator[ValueBatch, None, None]:
        if self.model.categories and in_memory.is_matrix_of_numbers(data):
            _warn_of_codes(self.model)
        if workers:
            with workers.opening(data) as located:
                table = self.open_table(question, located, params, with_ids)
            if table.source.pieces is not None:
                return on_clusters.score_table(table, params, workers)
            log.info("Only this process can read %s, so it is predicted here", table.source.schema.origin)
        elif walkable := self._walkable(question, data, params):
            forest, matrix = walkable
            scorer = ValueScorer(forest, question, params.host_memory, thread_count(params))
            return _with_progress(scorer.scores([ValueBatch(matrix)]), None)
        else:
            table = self.open_table(question, data, params, with_ids)
        limits = Budget.plan(table.source, params).reading
        if in_memory.is_worth_sharing(data, limits.threads):
            return _with_progress(in_memory.answer_side_by_side(table, limits), None)
        reader, scorer = table.tools(limits)
        return _with_progress(scorer.scores(reader.read(table.source.parts())), None)

    def _walkable(self, question: Question, data: Any, params: Params) -> tuple[Forest, Any] | None:
        """A forest that takes the data as it is, and that data."""
        if params.missing_values or self.model.has_missing_values:
            return None
        features = len(self.model.feature_names)
        if in_memory.is_ready_to_walk(data, features):
            return self._forest, data
        if isinstance(question, Contributions) or (matrix := in_memory.as_csr(data, features, params)) is None:
            return None
        return self._sparse_forest, matrix


def _score_store(
    scorer: StoreScorer, rows: RowSelection, params: Params, workers: Workers | None
) -> Generator[ValueBatch, None, None]:
    if workers:
        return on_clusters.score_store(scorer, rows, workers)
    scorer.plan(host_budget(params), thread_count(params))
    return _with_progress(scorer.scores(rows), rows.count)


def _with_progress(batches: Iterator[ValueBatch], rows: int | None) -> Generator[ValueBatch, None, None]:
    with task("Predicting", rows) as bar:
        for batch in batches:
            bar.advance(batch.values.shape[1])
            yield batch


def _warn_of_codes(model: Model) -> None:
    # Not through the log, which verbosity=-1 hides: a LightGBM script that gives pandas' codes gets wrong predictions.
    warnings.warn(
        f"a matrix must hold the model's own codes for categories, such as those of "
        f"{quote(model.feature_names[min(model.categories)])}. Booster.category_codes() has them: they are neither "
        "the values nor pandas' cat.codes. A frame needs no codes",
        stacklevel=2,
    )
