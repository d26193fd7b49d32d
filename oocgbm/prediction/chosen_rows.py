"""The parameter `rows` in prediction: a range, a file of row numbers or a condition, on a store or any other table."""

import contextlib
import mmap
import tempfile
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import without_missing
from oocgbm.columns.model_input import ModelInput, ValueBatch
from oocgbm.datasets.conditions import columns_named_by, matching_rows, names_condition
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.row_choice import parse_rows
from oocgbm.datasets.subset import subset_to_predict
from oocgbm.datasets.tested_columns import TestedColumn, TestedTable
from oocgbm.errors import InputError
from oocgbm.files.locations import names_a_store
from oocgbm.model.ensemble import Model
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME
from oocgbm.prediction.kinds import PredictionKind
from oocgbm.prediction.store_scores import with_skipped_rows
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import Batch, ReadLimits, ReadRules, Source
from oocgbm.readers.values.arrow_columns import as_names
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import scratch_folder
from oocgbm.selection import RowSelection
from oocgbm_storage import Store

Predicted = tuple[Generator[ValueBatch], int | None]
"""Batches of raw predictions, and their number of rows if that is known."""


def score_chosen_rows(
    score: Callable[[Any], Predicted], model: Model, kind: PredictionKind, data: Any, params: Params
) -> Predicted:
    """Return the raw predictions of the rows of `data` that `params.rows` selects. `score` gives those of all rows."""
    if isinstance(data, Dataset | Store) or names_a_store(data, params):
        is_dataset = isinstance(data, Dataset)
        whole = data if is_dataset else Dataset(data.path if isinstance(data, Store) else data)
        subset, staying = subset_to_predict(whole, params)
        if staying is None or (is_dataset and params.row_numbers != "input"):
            return score(subset)
        return with_skipped_rows(score(subset)[0], staying, kind, params.host_memory), staying.stop
    rows = _rows_of_table(model, data, params)
    return _only(score(data)[0], rows), rows.count


def _rows_of_table(model: Model, data: Any, params: Params) -> RowSelection:
    """Read the table once to count its rows, and to copy the columns that a condition tests."""
    text, subject = params.rows or "", f"rows={params.rows}"
    names = columns_named_by(text) if (is_condition := names_condition(text)) else []
    asking = params.updated({"keep_columns": BY_NAME + ",".join(names)}) if any(names) else params
    opened = ModelInput(data, asking, Precedent.of_model(model), model.label_index)
    found = zip(names, match_names(names, opened.source.schema.names or ()).tolist(), strict=True)
    columns = {name: column for name, column in found if column != ABSENT}
    rows, copies = _copy_as_text(opened.source, tuple(columns.values()), params)
    if not is_condition:
        return parse_rows(text, rows, subject, params)
    missing = [*opened.record.missing_values, *params.missing_values]

    def read(copy: pa.ChunkedArray, start: int, stop: int) -> pa.ChunkedArray:
        return without_missing(copy[start:stop], missing)

    openers = {
        name: partial(TestedColumn, partial(read, copy), missing) for name, copy in zip(columns, copies, strict=True)
    }
    origin, date_order = opened.source.schema.origin, params.date_order or opened.source.text_options.get("date_order")
    table = TestedTable(rows, openers, missing, lambda name: f"is not a column of {origin}", date_order)
    if not (chosen := matching_rows(table, text, subject)).count:
        raise InputError(f"{subject} selects no rows")
    return chosen


def _copy_as_text(source: Source, columns: tuple[int, ...], params: Params) -> tuple[int, list[pa.ChunkedArray]]:
    """Return the number of rows, skipped ones included, and `columns` in a mapped file of `scratch_dir`."""
    schema = pa.schema([(str(index), pa.large_string()) for index in range(len(columns))])
    rules, limits, rows = ReadRules(verbatim=columns, bad_rows=params.bad_rows), ReadLimits.for_opening(params), 0
    with tempfile.TemporaryFile(dir=scratch_folder(params)) as file:
        with (
            pa.ipc.new_stream(file, schema) as writer,
            contextlib.closing(source.parts()) as parts,
            task("Choosing rows", source.rows) as bar,
        ):
            for batch in (batch for part in parts for batch in part.batches(np.empty(0, np.int64), limits, rules)):
                gaps = [row.rows_before or 0 for row in batch.bad_rows if row.is_skipped]
                writer.write_batch(pa.record_batch(list(_texts(batch, gaps, len(columns))), schema))
                rows += batch.rows + len(gaps)
                bar.advance(batch.rows)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return rows, pa.ipc.open_stream(pa.py_buffer(mapped)).read_all().columns


def _texts(batch: Batch, gaps: list[int], columns: int) -> Iterator[pa.Array]:
    """Yield the batch's verbatim columns as text, with a null before each of the rows `gaps`."""
    for index in range(columns):
        codes, names = as_names(batch.verbatim[index] if batch.rows else pa.nulls(0))
        codes = pa.array(np.insert(codes, gaps, np.nan), from_pandas=True).cast(pa.int64())
        yield names.cast(pa.large_string()).take(codes)


def _only(batches: Generator[ValueBatch], rows: RowSelection) -> Generator[ValueBatch]:
    stop = 0
    with contextlib.closing(batches):
        for raw, ids, _ in batches:
            if (mask := rows.mask(stop, stop := stop + raw.shape[1])).any():
                yield ValueBatch(raw[:, np.flatnonzero(mask)], ids and ids.filter(mask))
