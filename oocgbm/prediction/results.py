"""Assembles raw predictions: gathers them into one result, and puts back the rows that a store skipped."""

import contextlib
import sys
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.columns.model_input import ValueBatch
from oocgbm.prediction.kinds import Contributions, PredictionKind, values_in_batch
from oocgbm.readers.objects.tables import is_sparse
from oocgbm.selection import RowSelection


def gather(kind: PredictionKind, batches: Iterable[np.ndarray], data: Any, threads: int) -> Any:
    """Finish the raw `batches` that were predicted for `data`, and join them as `Booster.predict` returns them."""
    if isinstance(kind, Contributions):
        if is_sparse(data):
            return _sparse_contributions(kind, batches, data)
        if (isinstance(data, np.ndarray) or hasattr(data, "isetitem")) and data.ndim == 2:
            return _dense_contributions(kind, batches, len(data), threads)
    # Growing one buffer, unlike joining the batches, never holds the result twice.
    collected, rows = bytearray(), 0
    for raw in batches:
        rows += raw.shape[1]
        for _, finished in kind.finish_in_parts(raw, None, threads):
            collected += finished.ravel().data
    return np.frombuffer(collected, kind.dtype).reshape(rows, *kind.shape)


def _dense_contributions(kind: Contributions, batches: Iterable[np.ndarray], rows: int, threads: int) -> np.ndarray:
    """Fill an array of `rows` rows. It starts as zeros, so the columns of unused features are never written."""
    result, row = np.zeros((rows, kind.columns)), 0
    for raw in batches:
        kind.spread(raw, result[row : row + raw.shape[1]], threads)
        row += raw.shape[1]
    return result


def _sparse_contributions(kind: Contributions, batches: Iterable[np.ndarray], data: Any) -> Any:
    """Return what LightGBM does: CSC for CSC and else CSR, float64 only for float64, and a list for several classes."""
    sparse = sys.modules["scipy.sparse"]
    dtype = np.float64 if data.dtype == np.float64 else np.float32
    parts = [kind.as_sparse(raw, dtype) for raw in batches] or [kind.as_sparse(kind.blank(0), dtype)]
    whole = sparse.vstack(parts, "csc" if isinstance(data, sparse.csc_matrix) else "csr")
    if kind.classes == 1:
        return whole
    width = kind.columns // kind.classes
    return [whole[:, first : first + width] for first in range(0, kind.columns, width)]


def with_skipped_rows(
    batches: Generator[ValueBatch], staying: RowSelection, kind: PredictionKind, memory: int | None
) -> Generator[ValueBatch]:
    """Yield a raw prediction for every input row, given `batches` for the rows `staying`. Skipped rows are marked."""
    step = max(values_in_batch(memory) // max(kind.lines, 1), 1)
    predicted = input_row = 0
    with contextlib.closing(batches):
        for raw, ids, _ in batches:
            used, predicted = 0, predicted + raw.shape[1]
            end = staying.row_at(predicted) if predicted < staying.count else staying.stop
            for start in range(input_row, end, step):
                stays = staying.mask(start, min(start + step, end))
                places = used + np.cumsum(stays) - 1
                spread = kind.blank(len(stays))
                spread[:, stays] = raw[:, places[stays]]
                kind.mark_skipped(spread, ~stays)
                yield ValueBatch(spread, ids and ids.take(pa.array(places, mask=~stays)))
                used += int(np.count_nonzero(stays))
            input_row = end
