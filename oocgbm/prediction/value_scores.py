"""Makes raw predictions for tables of values (not bins), in batches within a memory budget."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.columns.model_categories import category_names, value_lists, with_codes
from oocgbm.columns.model_input import ModelInput, ModelReader, ReadTally, ValueBatch
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.pandas_categories import has_pandas_lists, lists_by_feature
from oocgbm.params import Params
from oocgbm.prediction.absent_features import stand_ins
from oocgbm.prediction.gpu_choice import GpuChoice
from oocgbm.prediction.kinds import MOST_VALUES_IN_BATCH, USUAL_VALUES_IN_BATCH, PredictionKind, values_in_batch
from oocgbm.prediction.sparse_tables import SparseLayout, SparseTable
from oocgbm.prediction.walker import Fetch, GpuWalker, LacksRoom, Walker, as_they_arrive
from oocgbm.readers.objects.batched import is_dask
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ReadLimits, is_on_gpu
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.typed.part import TypedPart
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.cpu.threads import run_parts

_LEAST_ROWS_PER_THREAD = 128
_MOST_READING_BYTES_PER_THREAD = 32 << 20
# A batch for a GPU has the usual bytes, or as many more, up to the most, as give it the rows that fill a large card.
_USUAL_GPU_BATCH_BYTES, _MOST_GPU_BATCH_BYTES, _ROWS_THAT_FILL_A_GPU = 64 << 20, 512 << 20, 1 << 17
# A GPU's batch may take this share of `host_memory`. It lies there twice, beside the readers' batches and the results.
_GPU_BATCH_SHARE = 1 / 8
_BYTES_PER_ENTRY = 12


@dataclasses.dataclass(frozen=True)
class ValueScorer:
    """Applies a forest to dense or sparse tables of values, a batch of rows at a time."""

    forest: Forest
    kind: PredictionKind
    memory: int | None
    threads: int
    is_given: np.ndarray | None = None  # which of the forest's columns the tables have
    stand_ins: np.ndarray | float = 0.0  # the values of the others
    columns: np.ndarray | None = None  # for a GPU: the tables' columns that are the forest's, if not all

    def scores(self, tables: Iterable[ValueBatch], choice: GpuChoice | None = None) -> Iterator[ValueBatch]:
        """Yield the raw predictions for `tables`, whose columns must be numbered as the forest's splits number them.

        They are made on the CPU, until `choice` opens a GPU.
        """
        for raw, (ids, is_skipped) in as_they_arrive(self._start(tables, choice)):
            if is_skipped is not None:
                self.kind.mark_skipped(raw, is_skipped)
            yield ValueBatch(raw, ids)

    def gpu_batch_rows(self, table: Any, walker: GpuWalker) -> int:
        """Return how many rows of `table`, or of a longer one like it, `walker` takes at a time."""
        cell_bytes, width = 8, table.shape[1] if self.is_given is None else len(self.is_given)
        if is_on_gpu(table):
            width = 0
        elif isinstance(table, np.ndarray) and self.is_given is None:
            cell_bytes, width = table.itemsize, width if self.columns is None else len(self.columns)
        row_bytes = 8 * self.kind.lines + cell_bytes * width
        if isinstance(table, SparseTable):
            # There is also room for a row's start, and for the entries and the values that fill the other cells.
            row_bytes = 2 * row_bytes + 8
        if walker.room < (needed := 2 * row_bytes):
            raise LacksRoom(needed)
        wanted = min(max(_USUAL_GPU_BATCH_BYTES, row_bytes * _ROWS_THAT_FILL_A_GPU), _MOST_GPU_BATCH_BYTES)
        # The buffers last, and those of a dense table and of a sparse one may both be among them.
        return max(min(wanted, walker.room // 2, int(walker.host_bytes * _GPU_BATCH_SHARE)) // row_bytes, 1)

    def _start(self, tables: Iterable[ValueBatch], choice: GpuChoice | None) -> Iterator[tuple[Fetch, Any]]:
        kind, trees, on_host = self.kind, range(len(self.forest.roots)), Walker(self.threads)
        for table, ids, is_skipped in tables:
            if isinstance(table, SparseRows):
                table = self._sparse_table(table)
            gpu = choice and choice.consider(table.shape[0], functools.partial(self.gpu_batch_rows, table))
            walker, step = (gpu, self.gpu_batch_rows(table, gpu)) if gpu else (on_host, self._cpu_batch_rows(table))
            start = 0
            while start < table.shape[0]:
                some = self._take_rows(table, start, min(start + step, table.shape[0]), walker, step)
                raw, stop = kind.blank(some.shape[0], walker.zeros), start + some.shape[0]
                kind.add(walker, self.forest, some, trees, raw)
                del some
                note = ids and ids.slice(start, stop - start), None if is_skipped is None else is_skipped[start:stop]
                fetch, start = walker.fetch(raw), stop
                del raw
                yield fetch, note

    def _cpu_batch_rows(self, table: Any) -> int:
        padded = 0 if self.is_given is None or isinstance(table, SparseTable) else len(self.is_given)
        row_values = max(self.kind.lines + padded, 1)
        wanted = max(USUAL_VALUES_IN_BATCH, row_values * self.threads * _LEAST_ROWS_PER_THREAD)
        return max(values_in_batch(self.memory, min(wanted, MOST_VALUES_IN_BATCH)) // row_values, 1)

    def _take_rows(self, table: Any, start: int, stop: int, walker: Walker, batch_rows: int) -> Any:
        """Return the rows [start, stop) of `table` for `walker`, or fewer if they have too many entries to copy."""
        if isinstance(table, SparseTable):
            if self.kind.shap is not None or not walker.device.is_host:
                most_entries = batch_rows * 8 * (table.shape[1] + self.kind.lines) // _BYTES_PER_ENTRY
                counts = table.starts[start + 1 : stop + 1] - table.starts[start]
                stop = start + max(int(counts.searchsorted(most_entries, "right")), 1)
            return table.rows(start, stop)
        if self.is_given is None:
            return walker.bring(table[start:stop], self.columns)
        padded = np.empty((stop - start, len(self.is_given)))
        padded[:, self.is_given], padded[:, ~self.is_given] = table[start:stop], self.stand_ins
        return walker.bring(padded)

    def _sparse_table(self, rows: SparseRows) -> SparseTable:
        is_given = np.ones(rows.width, bool) if self.is_given is None else self.is_given
        slots, fill = np.flatnonzero(is_given).astype(np.int32), np.zeros(len(is_given))
        fill[~is_given] = self.stand_ins
        if rows.nan_fill is not None:
            fill[slots[rows.nan_fill]] = np.nan
        return SparseTable(SparseLayout(self.forest, slots, fill), rows.starts, rows.columns, rows.values)


class OpenTable:
    """Data to predict, with its columns matched to a model's features.

    As in LightGBM, a matrix without column names must hold the model's category codes. Other data holds the categories.
    """

    def __init__(
        self,
        model: Model,
        narrow: tuple[Forest, list[np.ndarray]],
        kind: PredictionKind,
        data: Any,
        params: Params,
        with_ids: bool,
    ) -> None:
        """Open `data`. `narrow` is a forest that reads only the used features, with those features' numbers."""
        self._forest, (self._used,) = narrow
        self.kind, self._params, self._with_ids = kind, params, with_ids
        precedent = dataclasses.replace(Precedent.of_model(model), needed=self._used)
        self._input = table = ModelInput(data, params, precedent, model.label_index)
        self._names: Mapping[int, Sequence[str]] = {} if table.source.is_bare_matrix else model.categories
        lists = {} if table.source.holds_codes else value_lists(model, table.text_features)
        if has_pandas_lists(model) and _is_pandas(data):
            lists = lists_by_feature(model, table.text_features())
        if lists and _is_pandas(data):
            columns = table.columns()
            by_column = {columns[feature]: lists[feature] for feature in lists.keys() & columns.keys()}
            caseless = {columns[feature] for feature in model.column_record.caseless.tolist() if feature in columns}
            # A model that LightGBM trained is not checked, so that it predicts as it does there.
            is_checked = model.pandas_features and params.bad_rows != "missing"
            checked = {columns[feature] for feature in lists.keys() & columns.keys() & {*self._used} if is_checked}
            encode = functools.partial(with_codes, lists_by_column=by_column, caseless=caseless, checked=checked)
            coded = data.map_partitions(encode, meta=encode(data._meta)) if is_dask(data) else encode(data)
            self._input = ModelInput(coded, params, precedent, model.label_index)
        elif lists:
            self._names = category_names(model, lists, self._used.tolist())
        self.source = self._input.source
        self._coded = sorted({*model.categories, *model.pandas_features, *lists} - {*self._names})
        self._is_given: np.ndarray | None = None
        self._stand_ins: np.ndarray | float = 0.0
        if params.predict_disable_shape_check or params.absent_columns == "missing":
            self._leave_out_absent(model)

    def _leave_out_absent(self, model: Model) -> None:
        """Read only the used features that the table has. Without any, `absent_columns` leaves the usual error."""
        is_given, is_zero = np.isin(self._used, list(self._input.columns())), self._params.absent_columns == "error"
        if is_given.all() or not (is_zero or is_given.any()):
            return
        absent, self._used, self._is_given = self._used[~is_given], self._used[is_given], is_given
        name, origin = quote(model.feature_names[absent[0]]), self.source.schema.origin
        lack = f"{origin} lacks {len(absent):,} of the features that the trees use, such as {name}"
        if is_zero:
            log.warning("predict_disable_shape_check: %s; they count as zero", lack)
        else:
            self._stand_ins = stand_ins(model, absent)
            log.info("absent_columns=missing: %s, and has the other %s", lack, f"{len(self._used):,}")

    def reader_and_scorer(self, limits: ReadLimits) -> tuple[ModelReader, ValueScorer]:
        reader = ModelReader(self._input, self._used, self._names, limits, with_ids=self._with_ids, coded=self._coded)
        memory = self._params.host_memory
        return reader, ValueScorer(self._forest, self.kind, memory, limits.threads, self._is_given, self._stand_ins)

    def scores_in_threads(self, limits: ReadLimits, choice: GpuChoice) -> Iterator[ValueBatch]:
        """Yield the raw predictions of a table in memory. Each thread reads its own share of the rows.

        On the CPU it predicts them too.
        """
        threads, width = limits.threads, self.source.schema.width
        memory = min(limits.memory // threads, max(_MOST_READING_BYTES_PER_THREAD, width << 13))
        reader, scorer = self.reader_and_scorer(dataclasses.replace(limits, memory=memory, threads=1))
        sample = np.empty((0, len(self._used)))
        if choice.consider(self.source.rows or 0, functools.partial(scorer.gpu_batch_rows, sample)):
            most_rows = max(threads * memory // (4 * 8 * max(len(self._used), 1)), threads)
            return scorer.scores(self._read_in_threads(reader, threads, most_rows, iter), choice)
        most_rows = max(values_in_batch(scorer.memory, MOST_VALUES_IN_BATCH) // max(self.kind.lines, 1), 1)
        return self._read_in_threads(reader, threads, most_rows, scorer.scores)

    def _read_in_threads(
        self,
        reader: ModelReader,
        threads: int,
        most_rows: int,
        then: Callable[[Iterator[ValueBatch]], Iterator[ValueBatch]],
    ) -> Iterator[ValueBatch]:
        """Yield in order what `then` makes of each thread's share of the rows. They share `most_rows` at a time."""
        tally = reader.new_tally()

        def read_share(part: TypedPart, first: int, rows: int, share: int) -> tuple[list[ValueBatch], ReadTally]:
            start, stop = (first + rows * cut // threads for cut in (share, share + 1))
            share_tally, parts = reader.new_tally(is_quiet=True), [dataclasses.replace(part, start=start, stop=stop)]
            return list(then(reader.read((each for each in parts), share_tally))), share_tally

        with contextlib.closing(self.source.parts()) as parts:
            for part in parts:
                assert isinstance(part, TypedPart)
                for first in range(part.start, part.stop, most_rows):
                    work = functools.partial(read_share, part, first, min(most_rows, part.stop - first))
                    for batches, share_tally in run_parts(threads, threads, work):
                        tally.add(share_tally)
                        yield from batches
        reader.sum_up(tally)


def _is_pandas(data: Any) -> bool:
    """Return whether `data` is a pandas frame, or a dask frame whose partitions are."""
    return hasattr(getattr(data, "_meta", None) if is_dask(data) else data, "isetitem")
