"""Makes raw predictions for the rows of a store, a block at a time and within a memory budget."""

import contextlib
import functools
from collections.abc import Generator, Iterator

import numpy as np
import pyarrow as pa

from oocgbm.binning.budget import too_small
from oocgbm.columns.model_columns import check_same_meaning
from oocgbm.columns.model_input import ValueBatch
from oocgbm.columns.store_forest import forest_on_bins
from oocgbm.errors import ParameterError
from oocgbm.model.ensemble import Model
from oocgbm.params.recorded import recorded_lists
from oocgbm.prediction.kinds import BYTES_PER_VALUE, MOST_VALUES_IN_BATCH, PredictionKind, values_in_batch
from oocgbm.runtime.resources import format_bytes, memory_of_features
from oocgbm.selection import RowSelection
from oocgbm_kernels.cpu.threads import run_parts
from oocgbm_storage import Store

_BYTES_PER_BIN = 2
_READER_BYTES = 8 << 20
_MOST_IDS_IN_BATCH = 1 << 16


class StoreScorer:
    """Applies a model to the bins of a store. When it is unpickled, the other process opens the store for itself."""

    def __init__(self, model: Model, kind: PredictionKind, store: Store, id_name: str | None) -> None:
        self.store, self.kind, self._id_name = store, kind, id_name
        self._forest = forest_on_bins(model, store.features, f"store {store.path}", recorded_lists(store))
        check_same_meaning(model, store, f"store {store.path}")
        self._features = len(store.features)
        self._feature_bytes = memory_of_features([store.features], models=1)
        self.block_rows = int(np.diff(store.block_starts).max(initial=1))
        # Scores are made for whole blocks. Leaves and contributions may take fewer rows at a time.
        self._least_values = max(self.block_rows * model.trees_per_round, kind.lines)
        self._most_values = max(self._least_values, min(self.block_rows * kind.lines, MOST_VALUES_IN_BATCH))

    @property
    def useful_bytes(self) -> int:
        """The bytes of memory that let one thread predict a whole block with all the trees, reading the block once."""
        return self._feature_bytes + self._block_bytes(self._most_values, len(np.unique(self._forest.splits["column"])))

    def plan(self, budget: int, threads: int) -> None:
        """Choose how many rows and trees to take at a time, to fit `budget` bytes. Call this once, before `scores`."""
        forest, column_bytes = self._forest, self.block_rows * _BYTES_PER_BIN
        columns_by_tree = [np.unique(forest.columns_of(tree, tree + 1)) for tree in range(len(forest.roots))]
        least = self._least_values * BYTES_PER_VALUE + column_bytes * max(map(len, columns_by_tree), default=0)
        fixed = self._feature_bytes
        if budget < fixed + least and fixed > least:
            raise ParameterError(too_small("host_memory", budget, self._features, fixed + least))
        if budget < fixed + least:
            raise ParameterError(
                f"host_memory={format_bytes(budget)} is too small to predict blocks of {self.block_rows:,} rows; "
                f"give it at least {format_bytes((fixed + least) * 1.01)}, or bin with a smaller chunk_rows"
            )
        budget -= fixed
        values = min(self._least_values + (budget - least) // (2 * BYTES_PER_VALUE), self._most_values)
        self._batch_rows = min(values // max(self.kind.lines, 1), self.block_rows)
        most_columns = (budget - values * BYTES_PER_VALUE) // column_bytes
        tree_starts = _plan_tree_runs(columns_by_tree, self._features, most_columns)
        self._forest, used_by_run = forest.narrowed(tree_starts)
        self._runs = list(zip(map(slice, tree_starts, [*tree_starts[1:], None]), used_by_run, strict=True))
        self._threads = threads
        block_bytes = self._block_bytes(values, max(map(len, used_by_run)))
        self._has_room = self._batch_rows == self.block_rows and threads * block_bytes <= budget

    def scores(self, rows: RowSelection) -> Iterator[ValueBatch]:
        """Yield the raw predictions of `rows` in order, with their ids if the scorer was given an `id_name`."""
        store, id_name = self.store, self._id_name
        for first_row, raw in self._predict_blocks(np.flatnonzero(rows.live_blocks(store.block_starts)).tolist()):
            step = raw.shape[1] if id_name is None else _MOST_IDS_IN_BATCH
            for offset in range(0, raw.shape[1], step):
                part = raw[:, offset : offset + step]
                bounds = first_row + offset, first_row + offset + part.shape[1]
                mask = rows.mask(*bounds)
                ids = None if id_name is None else pa.table({id_name: store.read_kept(id_name, *bounds)})
                if not mask.all():
                    part, ids = part.compress(mask, axis=1), ids and ids.filter(mask)
                yield ValueBatch(part, ids)

    def _block_bytes(self, values: int, columns: int) -> int:
        return values * BYTES_PER_VALUE + self.block_rows * columns * _BYTES_PER_BIN + _READER_BYTES

    def _predict_blocks(self, blocks: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        threads = self._threads

        def predict_whole(first: int, offset: int) -> tuple[int, np.ndarray]:
            (batch,) = self._predict_block(blocks[first + offset], 1)
            return batch

        # With room for a block each, the threads share the reading too. Otherwise they walk one block together.
        side_by_side = len(blocks) // threads * threads if self._has_room else 0
        for first in range(0, side_by_side, threads):
            yield from run_parts(threads, threads, functools.partial(predict_whole, first))
        for block in blocks[side_by_side:]:
            yield from self._predict_block(block, threads)

    def _predict_block(self, block: int, threads: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (first row, raw predictions) for each batch of `block`, rereading bins if they do not fit at once."""
        start, stop = self.store.block_starts[block : block + 2].tolist()
        bins = None
        for first_row in range(start, stop, self._batch_rows):
            raw = self.kind.blank(min(self._batch_rows, stop - first_row))
            for trees, used in self._runs:
                if bins is None:
                    bins = self.store.read_feature_bins(block, used).T
                self.kind.add(self._forest, bins, first_row - start, raw, threads, trees)
                if len(self._runs) > 1:
                    bins = None
            yield first_row, raw


def with_skipped_rows(
    batches: Generator[ValueBatch], staying: RowSelection, kind: PredictionKind, memory: int | None
) -> Generator[ValueBatch]:
    """Yield the raw predictions in `batches`, with a row of NaN (-1 for leaves) for each row that binning skipped.

    `staying` holds the input rows that were not skipped, which are those that `batches` cover.
    """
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


def _plan_tree_runs(columns_by_tree: list[np.ndarray], features: int, most_columns: int) -> list[int]:
    """Cut the trees into consecutive runs that each use at most `most_columns` columns. Return their first trees."""
    starts, columns_in_run = [0], 0
    last_used_by = np.full(features, -1)
    for tree, columns in enumerate(columns_by_tree):
        columns_in_run += int(np.count_nonzero(last_used_by[columns] < starts[-1]))
        if columns_in_run > most_columns:
            starts.append(tree)
            columns_in_run = len(columns)
        last_used_by[columns] = tree
    return starts
