"""Gathers raw answers into the one result that `Booster.predict` returns."""

import contextlib
import sys
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.columns.model_input import ValueBatch
from oocgbm.prediction.questions import Contributions, Question, values_in_batch
from oocgbm.readers.objects.tables import is_sparse
from oocgbm.selection import RowSelection


def gather(question: Question, batches: Iterable[np.ndarray], data: Any, threads: int) -> Any:
    """`batches` are the answers for `data`."""
    if isinstance(question, Contributions):
        if is_sparse(data):
            return _sparse_contributions(question, batches, data)
        if (isinstance(data, np.ndarray) or hasattr(data, "isetitem")) and data.ndim == 2:
            return _dense_contributions(question, batches, len(data), threads)
    # Growing one buffer, unlike joining the batches, never holds the result twice.
    collected, rows = bytearray(), 0
    for raw in batches:
        rows += raw.shape[1]
        for _, finished in question.finish_in_parts(raw, None, threads):
            collected += finished.ravel().data
    return np.frombuffer(collected, question.dtype).reshape(rows, *question.shape)


def _dense_contributions(question: Contributions, batches: Iterable[np.ndarray], rows: int, threads: int) -> np.ndarray:
    """Where the rows are known, the columns of unused features need never be written."""
    result, row = np.zeros((rows, question.columns)), 0
    for raw in batches:
        question.spread(raw, result[row : row + raw.shape[1]], threads)
        row += raw.shape[1]
    return result


def _sparse_contributions(question: Contributions, batches: Iterable[np.ndarray], data: Any) -> Any:
    """As in LightGBM: CSC for CSC and otherwise CSR, float64 only for float64, and a list by class for several."""
    sparse = sys.modules["scipy.sparse"]
    dtype = np.float64 if data.dtype == np.float64 else np.float32
    parts = [question.as_sparse(raw, dtype) for raw in batches] or [question.as_sparse(question.blank(0), dtype)]
    whole = sparse.vstack(parts, "csc" if isinstance(data, sparse.csc_matrix) else "csr")
    if question.classes == 1:
        return whole
    width = question.columns // question.classes
    return [whole[:, first : first + width] for first in range(0, question.columns, width)]


def with_skipped_rows(
    batches: Generator[ValueBatch, None, None], staying: RowSelection, question: Question, memory: int | None
) -> Generator[ValueBatch, None, None]:
    """`batches` answer for all the rows `staying`, in order. Each row between them gets a void answer and no id."""
    step = max(values_in_batch(memory) // max(question.lines, 1), 1)
    answered = input_row = 0
    with contextlib.closing(batches):
        for raw, ids, _ in batches:
            taken, answered = 0, answered + raw.shape[1]
            end = staying.row_at(answered) if answered < staying.count else staying.stop
            for start in range(input_row, end, step):
                stays = staying.mask(start, min(start + step, end))
                places = taken + np.cumsum(stays) - 1
                spread = question.blank(len(stays))
                spread[:, stays] = raw[:, places[stays]]
                question.void(spread, ~stays)
                yield ValueBatch(spread, ids and ids.take(pa.array(places, mask=~stays)))
                taken += int(np.count_nonzero(stays))
            input_row = end
