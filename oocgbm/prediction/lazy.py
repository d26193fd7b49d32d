"""Predicts a dask array or frame lazily, as a dask array with a chunk for each of its partitions."""

import contextlib
import dataclasses
import pickle
from typing import Any

import dask
import dask.array
import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.dask_cluster.checks import check_installed
from oocgbm.dask_cluster.connection import connected, pickle_for_task
from oocgbm.params import Params
from oocgbm.prediction.predictor import Predictor
from oocgbm.readers.source import one_by_one
from oocgbm.runtime import progress

# A task needs little memory for reading, since its partition is in memory, and dask runs a task on every core.
_MOST_READING_BYTES = 128 << 20


def predict_lazily(predictor: Predictor, data: Any, params: Params, client: Any) -> Any:
    """Return a dask array that predicts each partition of `data` when it is computed."""
    with contextlib.ExitStack() as stack:
        if client is not None:
            check_installed(stack.enter_context(connected(params, client)))
            stack.enter_context(client.as_current())
        table = predictor.open_table(predictor.kind_for(params), data, params)
    limits = Budget.plan(table.source, params).reading
    limits = dataclasses.replace(
        limits, memory=min(limits.memory, _MOST_READING_BYTES), threads=params.num_threads or 1
    )
    tools = (*table.reader_and_scorer(limits), params.verbosity)
    # The reader and scorer are one task, so that the model travels once to each worker.
    shared = dask.delayed(bytes)(pickle_for_task(tools))
    assert table.source.pieces is not None
    chunks = [
        dask.array.from_delayed(
            dask.delayed(predict_partition)(shared, pickle.dumps(piece), piece.needs),
            (np.nan if piece.rows is None else piece.rows, *table.kind.shape),
            table.kind.dtype,
        )
        for piece in table.source.pieces(0, one_by_one)
    ]
    return cut_like(dask.array.concatenate(chunks), data)


def cut_like(predictions: Any, data: Any) -> Any:
    """Return `predictions` as a dask array, with the row chunks of `data` if that is a dask array of known length."""
    predictions = dask.array.asarray(predictions, name=False)
    is_known = isinstance(data, dask.array.Array) and not np.isnan(data.shape[0])
    return predictions.rechunk({0: data.chunks[0]}) if is_known else predictions


def predict_partition(shared: bytes, piece: bytes, computed: Any) -> np.ndarray:
    reader, scorer, verbosity = pickle.loads(shared)
    parts = pickle.loads(piece).parts(computed)
    with progress.verbosity(verbosity):
        batches = [batch.values for batch in scorer.scores(reader.read(parts))]
    return scorer.kind.finish(np.concatenate([scorer.kind.blank(0), *batches], axis=1), scorer.threads)
