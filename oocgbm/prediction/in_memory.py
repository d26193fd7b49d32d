"""Quick ways through a table that is in memory already, where one thread's reading would hold up all the others."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.columns.model_input import ReadTally, ValueBatch
from oocgbm.params import Params
from oocgbm.prediction.questions import MOST_VALUES_IN_BATCH, values_in_batch
from oocgbm.prediction.value_scores import OpenTable
from oocgbm.readers.objects.tables import is_instance, is_sparse
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.part import TypedPart
from oocgbm.runtime.resources import host_budget
from oocgbm_kernels.cpu.threads import run_parts

# Below this, a share's work in Python, which threads cannot do together, outweighs its copying.
_LEAST_ROWS_PER_THREAD = 256
_MOST_READING_BYTES_PER_THREAD = 32 << 20
# A value and its index, in the copy and on the way to it.
_BYTES_PER_COPIED_ENTRY = 32
_FLOATS = (np.float32, np.float64)


def is_ready_to_walk(data: Any, features: int) -> bool:
    """Such an array is read in place. Subclasses may mask values, or be mapped from a file."""
    return (
        type(data) is np.ndarray
        and data.shape[1:] == (features,)
        and data.dtype in _FLOATS
        and data.flags.forc
        and data.flags.aligned
    )


def as_csr(data: Any, features: int, params: Params) -> Any:
    """A sparse matrix as `SparseForest` takes it. None for other data, or if that needs a copy that is too large."""
    if not is_sparse(data) or data.shape[1:] != (features,) or data.dtype.kind not in "biuf":
        return None
    if data.format == "csr" and data.dtype in _FLOATS:
        return data
    if (data.nnz + data.shape[0]) * _BYTES_PER_COPIED_ENTRY > host_budget(params) // 2:
        return None
    return data.tocsr() if data.dtype in _FLOATS else data.tocsr().astype(np.float64)


def is_worth_sharing(data: Any, threads: int) -> bool:
    """Whether any range of its rows is cheap to read, and there are enough for each thread to read its own."""
    has_ranges = (
        type(data) is np.ndarray
        or is_instance(data, "pandas", "DataFrame")
        or is_instance(data, "polars", "DataFrame")
        or is_instance(data, "pyarrow", "Table", "RecordBatch")
        or (is_sparse(data) and data.format == "csr")
    )
    return has_ranges and data.shape[0] >= threads * _LEAST_ROWS_PER_THREAD


def answer_side_by_side(table: OpenTable, limits: ReadLimits) -> Iterator[ValueBatch]:
    """Raw answers in row order, each thread reading and walking rows of its own."""
    threads = limits.threads
    own_memory = min(limits.memory // threads, max(_MOST_READING_BYTES_PER_THREAD, table.source.schema.width << 13))
    reader, scorer = table.tools(dataclasses.replace(limits, memory=own_memory, threads=1))
    most_rows = max(values_in_batch(scorer.memory, MOST_VALUES_IN_BATCH) // max(table.question.lines, 1), 1)
    tally = reader.new_tally()

    def answer(part: TypedPart, first: int, rows: int, share: int) -> tuple[list[ValueBatch], ReadTally]:
        start, stop = (first + rows * cut // threads for cut in (share, share + 1))
        own, parts = reader.new_tally(is_quiet=True), [dataclasses.replace(part, start=start, stop=stop)]
        return list(scorer.scores(reader.read((each for each in parts), own))), own

    with contextlib.closing(table.source.parts()) as parts:
        for part in parts:
            assert isinstance(part, TypedPart)
            for first in range(part.start, part.stop, most_rows):
                work = functools.partial(answer, part, first, min(most_rows, part.stop - first))
                for batches, own in run_parts(threads, threads, work):
                    tally.add(own)
                    yield from batches
    reader.sum_up(tally)


def is_matrix_of_numbers(data: Any) -> bool:
    """Without names for its columns, and as far as its first row shows without text."""
    if isinstance(data, list) or (isinstance(data, np.ndarray) and data.dtype == object):
        first = data[0] if len(data) else None
        return isinstance(first, list | tuple | np.ndarray) and not any(isinstance(cell, str) for cell in first)
    return is_sparse(data) or (isinstance(data, np.ndarray) and data.dtype.kind in "biuf")
