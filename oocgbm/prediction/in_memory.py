"""Fast routes for a table that is in memory already, where reading on one thread would hold up all the others."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.columns.model_input import ReadTally, ValueBatch
from oocgbm.params import Params
from oocgbm.prediction.kinds import MOST_VALUES_IN_BATCH, values_in_batch
from oocgbm.prediction.value_scores import OpenTable
from oocgbm.readers.objects.tables import is_instance, is_sparse
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.part import TypedPart
from oocgbm.runtime.resources import host_budget
from oocgbm_kernels.cpu.threads import run_parts

# With fewer rows, a thread's time in Python, which holds the GIL, outweighs its time copying values.
_LEAST_ROWS_PER_THREAD = 256
_MOST_READING_BYTES_PER_THREAD = 32 << 20
# This covers a value and its index, both in the copy and in the temporary arrays that make it.
_BYTES_PER_COPIED_ENTRY = 32
_FLOATS = (np.float32, np.float64)


def is_ready_to_walk(data: Any, features: int) -> bool:
    """Return whether the trees can read `data` in place. A subclass of array may mask values, or map a file."""
    return (
        type(data) is np.ndarray
        and data.shape[1:] == (features,)
        and data.dtype in _FLOATS
        and data.flags.forc
        and data.flags.aligned
    )


def as_csr(data: Any, features: int, params: Params) -> Any:
    """Return a sparse matrix in the form that `SparseForest` takes. Other data, or too large a copy, gives None."""
    if not is_sparse(data) or data.shape[1:] != (features,) or data.dtype.kind not in "biuf":
        return None
    if data.format == "csr" and data.dtype in _FLOATS:
        return data
    if (data.nnz + data.shape[0]) * _BYTES_PER_COPIED_ENTRY > host_budget(params) // 2:
        return None
    return data.tocsr() if data.dtype in _FLOATS else data.tocsr().astype(np.float64)


def is_worth_splitting(data: Any, threads: int) -> bool:
    """Return whether any row range of `data` is cheap to read, and there are enough rows for every thread."""
    has_ranges = (
        type(data) is np.ndarray
        or is_instance(data, "pandas", "DataFrame")
        or is_instance(data, "polars", "DataFrame")
        or is_instance(data, "pyarrow", "Table", "RecordBatch")
        or (is_sparse(data) and data.format == "csr")
    )
    return has_ranges and data.shape[0] >= threads * _LEAST_ROWS_PER_THREAD


def predict_in_threads(table: OpenTable, limits: ReadLimits) -> Iterator[ValueBatch]:
    """Yield raw predictions in row order. Each thread reads and predicts its own share of the rows."""
    threads = limits.threads
    memory = min(limits.memory // threads, max(_MOST_READING_BYTES_PER_THREAD, table.source.schema.width << 13))
    reader, scorer = table.reader_and_scorer(dataclasses.replace(limits, memory=memory, threads=1))
    most_rows = max(values_in_batch(scorer.memory, MOST_VALUES_IN_BATCH) // max(table.kind.lines, 1), 1)
    tally = reader.new_tally()

    def predict_share(part: TypedPart, first: int, rows: int, share: int) -> tuple[list[ValueBatch], ReadTally]:
        start, stop = (first + rows * cut // threads for cut in (share, share + 1))
        share_tally, parts = reader.new_tally(is_quiet=True), [dataclasses.replace(part, start=start, stop=stop)]
        return list(scorer.scores(reader.read((each for each in parts), share_tally))), share_tally

    with contextlib.closing(table.source.parts()) as parts:
        for part in parts:
            assert isinstance(part, TypedPart)
            for first in range(part.start, part.stop, most_rows):
                work = functools.partial(predict_share, part, first, min(most_rows, part.stop - first))
                for batches, share_tally in run_parts(threads, threads, work):
                    tally.add(share_tally)
                    yield from batches
    reader.sum_up(tally)


def is_matrix_of_numbers(data: Any) -> bool:
    """Return whether `data` has no column names and, as far as its first row shows, no text."""
    if isinstance(data, list) or (isinstance(data, np.ndarray) and data.dtype == object):
        first = data[0] if len(data) else None
        return isinstance(first, list | tuple | np.ndarray) and not any(isinstance(cell, str) for cell in first)
    return is_sparse(data) or (isinstance(data, np.ndarray) and data.dtype.kind in "biuf")
