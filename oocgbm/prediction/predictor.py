"""Predicts arrays, files and stores, in batches that fit `host_memory`."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.binning.workers import Workers
from oocgbm.columns.model_input import ValueBatch
from oocgbm.datasets.access import open_to_predict
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.store_columns import find_id_name
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.locations import names_a_store, open_store
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.params import Params
from oocgbm.prediction import on_clusters
from oocgbm.prediction.chosen_rows import score_chosen_rows
from oocgbm.prediction.gpu_choice import GpuChoice
from oocgbm.prediction.kinds import Contributions, EarlyScores, Leaves, PredictionKind, Scores
from oocgbm.prediction.sparse_tables import SparseLayout, SparseTable
from oocgbm.prediction.store_scores import StoreScorer, with_skipped_rows
from oocgbm.prediction.value_scores import OpenTable, ValueScorer
from oocgbm.readers.objects.tables import is_instance, is_sparse
from oocgbm.readers.source import is_on_gpu
from oocgbm.runtime.devices import check_device
from oocgbm.runtime.progress import log, task
from oocgbm.runtime.resources import host_budget, thread_count
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange
from oocgbm_storage import Store

# With fewer rows, a thread's time in Python, which holds the GIL, outweighs its time copying values.
_LEAST_ROWS_PER_THREAD = 256
# Converting a sparse matrix to CSR holds each entry's value and index twice: in the copy and in temporary arrays.
_BYTES_PER_COPIED_ENTRY = 32
_FLOATS = (np.float32, np.float64)


class _Raw(NamedTuple):
    """The raw predictions that a call will make, and how many rows they have, if that is known."""

    batches: Generator[ValueBatch]
    rows: int | None


class Predictor:
    """Predicts with a model. Reuse it: it caches the flattened trees, which cost more to build than a few rows do."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def kind_for(self, params: Params) -> PredictionKind:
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
    ) -> Generator[ValueBatch]:
        """Yield the predictions for `data` as batches, in row order. Closing the generator ends a cluster's work."""
        kind, threads = self.kind_for(params), thread_count(params)
        with contextlib.ExitStack() as stack:
            for raw, ids, _ in self._start(stack, kind, data, params, with_ids, client).batches:
                for start, values in kind.finish_in_parts(raw, params.host_memory, threads):
                    yield ValueBatch(values, ids and ids.slice(start, len(values)))

    def whole(self, data: Any, params: Params, client: Any) -> Any:
        """Return the predictions for all the rows of `data` at once, as `Booster.predict` returns them."""
        kind = self.kind_for(params)
        with contextlib.ExitStack() as stack:
            batches, rows = self._start(stack, kind, data, params, False, client)
            return kind.gather((batch.values for batch in batches), data, rows, thread_count(params))

    def mean_contributions(self, data: Any, params: Params) -> np.ndarray:
        """Return each feature's mean |SHAP| over the rows of `data`, as [classes, features], in bounded memory."""
        with contextlib.ExitStack() as stack:
            batches, _ = self._start(stack, self._contributions, data, params, False, None)
            if (means := self._contributions.mean_sizes(batch.values for batch in batches)) is None:
                raise InputError("the data has no row that can be predicted, so there is no mean of SHAP values")
        return means

    def open_table(self, kind: PredictionKind, data: Any, params: Params, with_ids: bool = False) -> OpenTable:
        return OpenTable(self.model, self._narrow_forest, kind, data, params, with_ids)

    @functools.cached_property
    def _contributions(self) -> Contributions:
        return Contributions(self.model, self._forest)

    @functools.cached_property
    def _forest(self) -> Forest:
        return Forest.from_model(self.model)

    @functools.cached_property
    def _sparse_layout(self) -> SparseLayout:
        """The layout of a sparse matrix that has all the model's features, for the narrow forest."""
        forest, (used,) = self._narrow_forest
        slots = np.full(len(self.model.feature_names), -1, np.int32)
        slots[used] = np.arange(len(used))
        return SparseLayout(forest, slots, np.zeros(len(used)))

    @functools.cached_property
    def _narrow_forest(self) -> tuple[Forest, list[np.ndarray]]:
        return self._forest.narrowed([0])

    def _start(
        self, stack: contextlib.ExitStack, kind: PredictionKind, data: Any, params: Params, with_ids: bool, client: Any
    ) -> _Raw:
        """Open `data`, and return its raw predictions to come. `stack` then holds any cluster or GPU that they need."""
        is_on_cluster = client is not None or params.scheduler or params.num_workers
        workers = stack.enter_context(Workers(params, client)) if is_on_cluster else None
        if params.device_type not in ("auto", "cpu") and not workers:
            check_device(params)
        choice = GpuChoice(params, kind, self._forest, stack.enter_context(contextlib.ExitStack()))

        def score(table: Any) -> _Raw:
            raw = self._score(kind, table, params, with_ids, workers, choice)
            stack.callback(raw.batches.close)
            return raw

        return _Raw(*score_chosen_rows(score, self.model, kind, data, params)) if params.rows else score(data)

    def _score(
        self,
        kind: PredictionKind,
        data: Any,
        params: Params,
        with_ids: bool,
        workers: Workers | None,
        choice: GpuChoice,
    ) -> _Raw:
        is_dataset = isinstance(data, Dataset)
        if is_dataset:
            with workers.shared() if workers else contextlib.nullcontext():
                store, rows, selection = open_to_predict(data, params)
        elif isinstance(data, Store) or names_a_store(data, params):
            store = data if isinstance(data, Store) else open_store(data, params)
            rows, selection = InputRows.of(store), RowRange(0, store.rows)
        else:
            return self._score_values(kind, data, params, with_ids, workers, choice)
        id_name = find_id_name(store, params) if with_ids else None
        # A Dataset's predictions line up with its labels. Without a record of skipped rows, ids identify the rows.
        by_default = "stored" if is_dataset or (id_name and not rows.is_known) else "input"
        counted = rows.counted_as(params.row_numbers or by_default, "the predictions")
        params.refuse(["join"], "a store")
        try:
            scorer = StoreScorer(self.model, kind, store, id_name, params)
        except InputError as error:
            if params.absent_columns == "missing":
                error.add_note("absent_columns=missing does not apply to a store; predict from its files")
            elif self.model.column_record.variants is not None:
                error.add_note("A store's variants are not flipped; predict from its files, or bin with reference=")
            raise
        if workers:
            batches = on_clusters.score_store(scorer, selection, workers)
        else:
            if not (gpu := choice.consider(selection.count, scorer.plan_for_gpu)):
                scorer.plan(host_budget(params), thread_count(params))
            batches = _with_progress(scorer.scores(selection, gpu), selection.count)
        if not counted.has_gaps:
            return _Raw(batches, selection.count)
        log.info("Some rows have no prediction, since %s", counted.describe())
        return _Raw(with_skipped_rows(batches, counted.staying, kind, params.host_memory), counted.count)

    def _score_values(
        self,
        kind: PredictionKind,
        data: Any,
        params: Params,
        with_ids: bool,
        workers: Workers | None,
        choice: GpuChoice,
    ) -> _Raw:
        if self.model.categories and _is_matrix_of_numbers(data):
            _warn_of_codes(self.model)
        if workers:
            with workers.opening(data) as located:
                table = self.open_table(kind, located, workers.for_reading(params), with_ids)
            if table.source.pieces is not None:
                return _Raw(on_clusters.score_table(table, params, workers), None)
            log.info("Only this process can read %s, so it is predicted here", table.source.schema.origin)
        elif (matrix := self._walkable(data, params)) is not None and (
            batches := self._score_directly(kind, matrix, params, choice)
        ):
            return _Raw(_with_progress(batches), matrix.shape[0])
        else:
            table = self.open_table(kind, data, params, with_ids)
        limits = Budget.plan(table.source, params).reading
        if _is_worth_splitting(data, limits.threads):
            return _Raw(_with_progress(table.scores_in_threads(limits, choice)), table.source.rows)
        reader, scorer = table.reader_and_scorer(limits)
        rows = table.source.rows if hasattr(data, "shape") else None
        return _Raw(_with_progress(scorer.scores(reader.read(table.source.parts()), choice)), rows)

    def _score_directly(
        self, kind: PredictionKind, matrix: Any, params: Params, choice: GpuChoice
    ) -> Iterator[ValueBatch] | None:
        """Return the raw predictions of a `_walkable` table, or None if it is on a GPU that cannot make them."""
        forest = self._narrow_forest[0] if isinstance(matrix, SparseTable) else self._forest
        scorer = ValueScorer(forest, kind, params.host_memory, thread_count(params))

        def for_gpu() -> ValueScorer:
            if not isinstance(matrix, np.ndarray):
                return scorer
            narrow, (used,) = self._narrow_forest
            return dataclasses.replace(scorer, forest=narrow, columns=used)

        gpu_id = matrix.device.id if is_on_gpu(matrix) else None
        if choice.consider(matrix.shape[0], lambda walker: for_gpu().gpu_batch_rows(matrix, walker), gpu_id):
            return for_gpu().scores([ValueBatch(matrix)], choice)
        return scorer.scores([ValueBatch(matrix)]) if gpu_id is None else None

    def _walkable(self, data: Any, params: Params) -> Any:
        """Return `data` as a table that a forest takes directly, or None if it must go through a reader."""
        if params.missing_values or self.model.has_missing_values:
            return None
        # A subclass of array may mask values, or map a file.
        is_array = type(data) is np.ndarray or is_on_gpu(data)
        if not (is_array or is_sparse(data)) or data.shape[1:] != (len(self.model.feature_names),):
            return None
        if is_array:
            is_plain = min(data.strides) >= 0 if is_on_gpu(data) else data.flags.forc and data.flags.aligned
            return data if data.dtype in _FLOATS and is_plain else None
        if (matrix := _as_csr(data, params)) is None:
            return None
        return SparseTable(self._sparse_layout, matrix.indptr, matrix.indices, matrix.data)


def _as_csr(matrix: Any, params: Params) -> Any:
    """Return a sparse `matrix` as CSR of floats, or None if its values are not real numbers or a copy is too large."""
    if matrix.format == "csr" and matrix.dtype in _FLOATS:
        return matrix
    is_too_large = (matrix.nnz + matrix.shape[0]) * _BYTES_PER_COPIED_ENTRY > host_budget(params) // 2
    if is_too_large or matrix.dtype.kind not in "biuf":
        return None
    return matrix.tocsr() if matrix.dtype in _FLOATS else matrix.tocsr().astype(np.float64)


def _is_worth_splitting(data: Any, threads: int) -> bool:
    """Return whether `data` is a table in memory that is cheap to slice by rows, with enough rows for every thread."""
    has_ranges = (
        type(data) is np.ndarray
        or is_instance(data, "pandas", "DataFrame")
        or is_instance(data, "polars", "DataFrame")
        or is_instance(data, "pyarrow", "Table", "RecordBatch")
        or (is_sparse(data) and data.format == "csr")
    )
    return has_ranges and data.shape[0] >= threads * _LEAST_ROWS_PER_THREAD


def _is_matrix_of_numbers(data: Any) -> bool:
    """Return whether `data` has no column names and, as far as its first row shows, no text."""
    if isinstance(data, list) or (isinstance(data, np.ndarray) and data.dtype == object):
        first = data[0] if len(data) else None
        return isinstance(first, list | tuple | np.ndarray) and not any(isinstance(cell, str) for cell in first)
    return is_sparse(data) or (isinstance(data, np.ndarray) and data.dtype.kind in "biuf")


def _with_progress(batches: Iterator[ValueBatch], rows: int | None = None) -> Generator[ValueBatch]:
    with task("Predicting", rows) as bar:
        for batch in batches:
            bar.advance(batch.values.shape[1])
            yield batch


def _warn_of_codes(model: Model) -> None:
    # Warn outside the log, which verbosity=-1 hides: a LightGBM script that gives pandas' codes would predict wrongly.
    warnings.warn(
        f"a matrix must hold the model's own codes for categories, such as those of "
        f"{quote(model.feature_names[min(model.categories)])}. Booster.category_codes() has them: they are neither "
        "the values nor pandas' cat.codes. A frame needs no codes",
        stacklevel=2,
    )
