"""Makes raw predictions for the rows of a store, a block at a time and within a memory budget."""

import contextlib
import functools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.binning.budget import too_small
from oocgbm.columns.model_columns import check_same_meaning, find_model_features
from oocgbm.columns.model_input import ValueBatch
from oocgbm.columns.store_forest import forest_on_bins
from oocgbm.errors import ParameterError
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_lists
from oocgbm.prediction.block_bins import BlockBins, bytes_to_hold
from oocgbm.prediction.kinds import BYTES_PER_VALUE, MOST_VALUES_IN_BATCH, PredictionKind, values_in_batch
from oocgbm.runtime.resources import format_bytes, memory_of_features
from oocgbm.selection import RowSelection
from oocgbm_kernels.cpu.threads import run_parts
from oocgbm_storage import Store

_READER_BYTES = 8 << 20
_MOST_IDS_IN_BATCH = 1 << 16
# Of the memory for bins, at least this share is for the rows that are unpacked. More bytes than these gain nothing.
_UNPACKED_SHARE, _MOST_UNPACKED_BYTES = 1 / 8, 32 << 20


class StoreScorer:
    """Applies a model to the bins of a store. When it is unpickled, the other process opens the store for itself.

    Each block's used columns are read once. Only if they outgrow the budget are the trees cut into runs that each read
    their own.
    """

    def __init__(self, model: Model, kind: PredictionKind, store: Store, id_name: str | None, params: Params) -> None:
        self.store, self.kind, self._id_name = store, kind, id_name
        name, used = f"store {store.path}", np.unique(model.join_trees("split_feature", np.int64))
        features = store.outline(with_edges=find_model_features(model, name, store.outline().names, used))
        forest = forest_on_bins(model, features, name, recorded_lists(store))
        check_same_meaning(model, store, name, params)
        self._forest, (self._used,) = forest.narrowed([0])
        self._features = len(features)
        self._feature_bytes = memory_of_features([features], models=1)
        rows = np.diff(store.block_starts)
        self.block_rows = int(rows.max(initial=1))
        self._usual_bytes = bytes_to_hold(store, int(rows.argmax()), self._used)
        # Scores are made for whole blocks. Leaves and contributions may take fewer rows at a time.
        self._least_values = max(self.block_rows * model.trees_per_round, kind.lines)
        self._most_values = max(self._least_values, min(self.block_rows * kind.lines, MOST_VALUES_IN_BATCH))

    @property
    def useful_bytes(self) -> int:
        """The bytes of memory that let one thread predict a whole block with all the trees, reading the block once."""
        return self._feature_bytes + self._most_values * BYTES_PER_VALUE + _room_for(self._usual_bytes) + _READER_BYTES

    def plan(self, budget: int, threads: int) -> None:
        """Choose how many rows to take at a time, to fit `budget` bytes. Call this once, before `scores`."""
        one_tree = max((math.ceil(self._usual_bytes[columns].sum()) for columns in self._columns_by_tree()), default=0)
        least, fixed = self._least_values * BYTES_PER_VALUE + one_tree, self._feature_bytes
        if budget < fixed + least and fixed > least:
            raise ParameterError(too_small("host_memory", budget, self._features, fixed + least))
        if budget < fixed + least:
            raise ParameterError(
                f"host_memory={format_bytes(budget)} is too small to predict blocks of {self.block_rows:,} rows; "
                f"give it at least {format_bytes((fixed + least) * 1.01)}, or bin with a smaller chunk_rows"
            )
        self._budget, self._threads = budget - fixed, threads
        # Holding all the columns comes before large batches, since each batch would otherwise read them again.
        beside_all = self._budget - self._least_values * BYTES_PER_VALUE - _room_for(self._usual_bytes)
        spare = beside_all if beside_all >= 0 else self._budget - least
        self._values = min(self._least_values + spare // (2 * BYTES_PER_VALUE), self._most_values)
        self._batch_rows = min(self._values // max(self.kind.lines, 1), self.block_rows)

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

    def _columns_by_tree(self) -> Iterator[np.ndarray]:
        return (np.unique(self._forest.columns_of(tree, tree + 1)) for tree in range(len(self._forest.roots)))

    def _predict_blocks(self, blocks: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        threads, value_bytes = self._threads, self._values * BYTES_PER_VALUE
        room_each = self._budget // threads - value_bytes - _READER_BYTES

        def predict_whole(some: list[tuple[int, np.ndarray]], index: int) -> tuple[int, np.ndarray]:
            (batch,) = self._predict_block(*some[index], room_each, 1)
            return batch

        for first in range(0, len(blocks), threads):
            some = [(block, bytes_to_hold(self.store, block, self._used)) for block in blocks[first : first + threads]]
            # With room for a block each, the threads share the reading too. Otherwise they walk one block together.
            has_room = self._batch_rows == self.block_rows and all(_room_for(held) <= room_each for _, held in some)
            if has_room and len(some) == threads:
                yield from run_parts(threads, threads, functools.partial(predict_whole, some))
            else:
                for block, held in some:
                    yield from self._predict_block(block, held, self._budget - value_bytes, threads)

    def _predict_block(self, block: int, held: np.ndarray, room: int, threads: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (first row, raw predictions) for each batch of `block`, with `room` bytes for bins.

        `held` has the bytes of each used column. If they do not fit at once, each batch reads them again, run by run.
        """
        forest, runs = self._forest, [(slice(None), np.arange(len(held)))]
        if _room_for(held) > room:
            tree_starts = _plan_tree_runs(self._columns_by_tree(), held, room * (1 - _UNPACKED_SHARE))
            forest, columns_by_run = forest.narrowed(tree_starts)
            runs = list(zip(map(slice, tree_starts, [*tree_starts[1:], None]), columns_by_run, strict=True))
        start, stop = self.store.block_starts[block : block + 2].tolist()
        bins = None
        for first_row in range(start, stop, self._batch_rows):
            raw = self.kind.blank(min(self._batch_rows, stop - first_row))
            for trees, columns in runs:
                bins = bins or BlockBins(self.store, block, self._used[columns], forest, trees)
                unpacked_bytes = min(room - int(held[columns].sum()), threads * _MOST_UNPACKED_BYTES)
                for table, row, some in bins.tables(first_row - start, raw.shape[1], unpacked_bytes):
                    self._add(forest, table, row, raw[:, some], threads, trees)
                    del table
                if len(runs) > 1:
                    bins = None
            yield first_row, raw

    def _add(self, forest: Forest, table: Any, row: int, raw: np.ndarray, threads: int, trees: slice) -> None:
        # The kernels are compiled for contiguous arrays, and a few rows of several lines are not.
        whole = raw if raw.flags.forc else raw.copy()
        self.kind.add(forest, table, row, whole, threads, trees)
        if whole is not raw:
            raw[:] = whole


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


def _room_for(held: np.ndarray) -> int:
    """Return the least memory for bins that holds columns of these sizes, and some unpacked rows."""
    return math.ceil(held.sum() / (1 - _UNPACKED_SHARE))


def _plan_tree_runs(columns_by_tree: Iterable[np.ndarray], held: np.ndarray, most_bytes: float) -> list[int]:
    """Cut the trees into consecutive runs whose columns each take at most `most_bytes`. Return their first trees."""
    starts, bytes_in_run = [0], 0.0
    last_used_by = np.full(len(held), -1)
    for tree, columns in enumerate(columns_by_tree):
        bytes_in_run += held[columns[last_used_by[columns] < starts[-1]]].sum()
        if bytes_in_run > most_bytes and tree:
            starts.append(tree)
            bytes_in_run = held[columns].sum()
        last_used_by[columns] = tree
    return starts
