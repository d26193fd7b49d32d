"""Predictions for arrays, files and stores, in batches that fit `host_memory`."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from oocgbm.dataset import Dataset
from oocgbm.datasets.store_columns import find_id_name
from oocgbm.distributed import prediction
from oocgbm.ingest.budget import Budget
from oocgbm.ingest.prediction import Rows
from oocgbm.ingest.workers import Workers
from oocgbm.locations import names_a_store, open_store
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.outputs import OutputTransform
from oocgbm.model.store_scores import StoreScorer
from oocgbm.model.value_scores import OpenTable, ValueScorer
from oocgbm.params import Params
from oocgbm.progress import log, task
from oocgbm.resources import host_budget, thread_count
from oocgbm.selection import RowRange, RowSelection
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_storage import Store

_STEPS_PER_TRANSFORM = 10


class Predictor:
    """Applies all the trees of a model. Keep it between calls: flattening them costs more than a few rows do."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._transform = OutputTransform.parse(model.objective)

    def batches(
        self, data: Any, params: Params, *, with_ids: bool = False, client: Any = None
    ) -> Generator[Rows, None, None]:
        """In row order: float64 [rows], or [rows, classes] if there are several. Closing it ends a cluster's work."""
        # Workers give raw scores: a sum is the same on every machine, and an exponential need not be.
        finish = self.finisher(params, thread_count(params))
        with contextlib.ExitStack() as stack:
            workers = None
            if client is not None or params.scheduler or params.num_workers:
                workers = stack.enter_context(Workers(params, client))
            raw_scores = self._raw_scores(data, params, with_ids, workers)
            for scores, ids, _ in stack.enter_context(contextlib.closing(raw_scores)):
                yield Rows(finish(scores), ids)

    def open_table(self, data: Any, params: Params, with_ids: bool = False) -> OpenTable:
        return OpenTable(self.model, self._narrow_forest, data, params, with_ids)

    def finisher(self, params: Params, threads: int) -> Callable[[np.ndarray], np.ndarray]:
        """Makes predictions of raw scores [classes, rows], which it overwrites. It pickles."""
        divisor = max(self.model.rounds, 1) if self.model.average_output else 1
        return functools.partial(_finish, None if params.predict_raw_score else self._transform, divisor, threads)

    @functools.cached_property
    def _forest(self) -> Forest:
        return Forest.from_model(self.model)

    @functools.cached_property
    def _narrow_forest(self) -> tuple[Forest, list[np.ndarray]]:
        return self._forest.narrowed([0])

    def _raw_scores(
        self, data: Any, params: Params, with_ids: bool, workers: Workers | None
    ) -> Generator[Rows, None, None]:
        selection = None
        if is_dataset := isinstance(data, Dataset):
            with workers.shared() if workers else contextlib.nullcontext():
                data, selection = data._open_to_predict(params), data._selection()
        elif names_a_store(data, params):
            data = open_store(data, params)
        if not isinstance(data, Store):
            return self._score_values(data, params, with_ids, workers)
        id_name = find_id_name(data, params) if with_ids else None
        if id_name is None and not is_dataset:
            _warn_of_skipped_rows(data)
        return _score_store(
            StoreScorer(self.model, data, id_name), selection or RowRange(0, data.rows), params, workers
        )

    def _score_values(
        self, data: Any, params: Params, with_ids: bool, workers: Workers | None
    ) -> Generator[Rows, None, None]:
        if workers:
            with workers.opening(data) as located:
                table = self.open_table(located, params, with_ids)
            if table.source.pieces is not None:
                return prediction.score_table(table, params, workers)
            log.info("Only this process can read %s, so it is predicted here", table.source.schema.origin)
        elif _is_ready_to_walk(data, len(self.model.feature_names)):
            scorer = ValueScorer(self._forest, self.model.trees_per_round, params.host_memory, thread_count(params))
            return _with_progress(scorer.scores([Rows(data)]), None)
        else:
            table = self.open_table(data, params, with_ids)
        reader, scorer = table.tools(Budget.plan(table.source, params).reading)
        return _with_progress(scorer.scores(reader.read(table.source.parts())), None)


def _score_store(
    scorer: StoreScorer, rows: RowSelection, params: Params, workers: Workers | None
) -> Generator[Rows, None, None]:
    if workers:
        return prediction.score_store(scorer, rows, workers)
    scorer.plan(host_budget(params), thread_count(params))
    return _with_progress(scorer.scores(rows), rows.count)


def _with_progress(batches: Iterator[Rows], rows: int | None) -> Generator[Rows, None, None]:
    with task("Predicting", rows) as bar:
        for batch in batches:
            bar.advance(batch.values.shape[1])
            yield batch


def _finish(transform: OutputTransform | None, divisor: int, threads: int, scores: np.ndarray) -> np.ndarray:
    if transform is not None:
        if divisor > 1:
            scores /= divisor

        def apply(start: int, stop: int) -> None:
            scores[:, start:stop] = transform.apply(scores[:, start:stop])

        run_ranges(threads, scores.shape[1], len(scores) * _STEPS_PER_TRANSFORM, apply)
    return scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T)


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
