"""Makes raw predictions for tables of values (not bins), in batches within a memory budget."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.columns.model_categories import category_names, value_lists, with_codes
from oocgbm.columns.model_input import ModelInput, ModelReader, ReadTally, ValueBatch
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.pandas_categories import has_pandas_lists, lists_by_feature
from oocgbm.params import Params
from oocgbm.prediction.absent_features import stand_ins
from oocgbm.prediction.kinds import MOST_VALUES_IN_BATCH, USUAL_VALUES_IN_BATCH, PredictionKind, values_in_batch
from oocgbm.prediction.sparse_tables import SparseLayout, SparseTable
from oocgbm.readers.objects.batched import is_dask
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.typed.part import TypedPart
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.cpu.threads import run_parts

_LEAST_ROWS_PER_THREAD = 128
_MOST_READING_BYTES_PER_THREAD = 32 << 20


@dataclasses.dataclass(frozen=True)
class ValueScorer:
    """Applies a forest to dense or sparse tables of values, a batch of rows at a time."""

    forest: Forest
    kind: PredictionKind
    memory: int | None
    threads: int
    is_given: np.ndarray | None = None  # which of the forest's columns the tables have
    stand_ins: np.ndarray | float = 0.0  # the values of the others

    def scores(self, tables: Iterable[ValueBatch]) -> Iterator[ValueBatch]:
        """Yield the raw predictions for `tables`, whose columns must be numbered as the forest's splits number them."""
        kind = self.kind
        for table, ids, is_skipped in tables:
            is_given = self.is_given
            if isinstance(table, SparseRows):
                table, is_given = self._sparse_table(table), None
            row_values = max(kind.lines + (0 if is_given is None else len(is_given)), 1)
            wanted = max(USUAL_VALUES_IN_BATCH, row_values * self.threads * _LEAST_ROWS_PER_THREAD)
            step = max(values_in_batch(self.memory, min(wanted, MOST_VALUES_IN_BATCH)) // row_values, 1)
            for start in range(0, table.shape[0], step):
                rows = min(step, table.shape[0] - start)
                raw = kind.blank(rows)
                if is_given is None:
                    kind.add(self.forest, table, start, raw, self.threads, slice(None))
                else:
                    padded = np.empty((rows, len(is_given)))
                    padded[:, is_given], padded[:, ~is_given] = table[start : start + rows], self.stand_ins
                    kind.add(self.forest, padded, 0, raw, self.threads, slice(None))
                if is_skipped is not None:
                    kind.mark_skipped(raw, is_skipped[start : start + step])
                yield ValueBatch(raw, ids and ids.slice(start, step))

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

    def scores_in_threads(self, limits: ReadLimits) -> Iterator[ValueBatch]:
        """Yield the raw predictions of a table in memory. Each thread reads and predicts its own share of the rows."""
        threads = limits.threads
        memory = min(limits.memory // threads, max(_MOST_READING_BYTES_PER_THREAD, self.source.schema.width << 13))
        reader, scorer = self.reader_and_scorer(dataclasses.replace(limits, memory=memory, threads=1))
        most_rows = max(values_in_batch(scorer.memory, MOST_VALUES_IN_BATCH) // max(self.kind.lines, 1), 1)
        tally = reader.new_tally()

        def predict_share(part: TypedPart, first: int, rows: int, share: int) -> tuple[list[ValueBatch], ReadTally]:
            start, stop = (first + rows * cut // threads for cut in (share, share + 1))
            share_tally, parts = reader.new_tally(is_quiet=True), [dataclasses.replace(part, start=start, stop=stop)]
            return list(scorer.scores(reader.read((each for each in parts), share_tally))), share_tally

        with contextlib.closing(self.source.parts()) as parts:
            for part in parts:
                assert isinstance(part, TypedPart)
                for first in range(part.start, part.stop, most_rows):
                    work = functools.partial(predict_share, part, first, min(most_rows, part.stop - first))
                    for batches, share_tally in run_parts(threads, threads, work):
                        tally.add(share_tally)
                        yield from batches
        reader.sum_up(tally)


def _is_pandas(data: Any) -> bool:
    """Return whether `data` is a pandas frame, or a dask frame whose partitions are."""
    return hasattr(getattr(data, "_meta", None) if is_dask(data) else data, "isetitem")
