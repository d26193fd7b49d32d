"""Raw answers for the rows of a store, a row block at a time and within a budget."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from oocgbm.binning.budget import too_small
from oocgbm.columns.model_columns import check_same_meaning
from oocgbm.columns.model_input import ValueBatch
from oocgbm.columns.store_forest import forest_on_bins
from oocgbm.errors import ParameterError
from oocgbm.model.ensemble import Model
from oocgbm.params.recorded import recorded_lists
from oocgbm.prediction.questions import BYTES_PER_VALUE, MOST_VALUES_IN_BATCH, Question
from oocgbm.runtime.feature_memory import memory_of_features
from oocgbm.runtime.resources import format_bytes
from oocgbm.selection import RowSelection
from oocgbm_kernels.cpu.threads import run_parts
from oocgbm_storage import Store

_BYTES_PER_BIN = 2
_READER_BYTES = 8 << 20
_MOST_IDS_IN_BATCH = 1 << 16


class StoreScorer:
    """A model in the bins of a store. It pickles, and another process then opens the store for itself."""

    def __init__(self, model: Model, question: Question, store: Store, id_name: str | None) -> None:
        self.store, self.question, self._id_name = store, question, id_name
        self._forest = forest_on_bins(model, store.features, f"store {store.path}", recorded_lists(store))
        check_same_meaning(model, store, f"store {store.path}")
        self._features = len(store.features)
        self._feature_bytes = memory_of_features([store.features], models=1)
        self.block_rows = int(np.diff(store.block_starts).max(initial=1))
        # Scores are made for whole blocks. Longer answers may take less at a time.
        self._least_values = max(self.block_rows * model.trees_per_round, question.lines)
        self._most_values = max(self._least_values, min(self.block_rows * question.lines, MOST_VALUES_IN_BATCH))

    @property
    def useful_bytes(self) -> int:
        """The budget in which one thread reads each block once."""
        return self._feature_bytes + self._block_bytes(self._most_values, len(np.unique(self._forest.splits["column"])))

    def plan(self, budget: int, threads: int) -> None:
        """Call it once, before `scores`."""
        forest, column_bytes = self._forest, self.block_rows * _BYTES_PER_BIN
        columns_by_tree = [np.unique(forest.columns_of(tree, tree + 1)) for tree in range(len(forest.roots))]
        least = self._least_values * BYTES_PER_VALUE + column_bytes * max(map(len, columns_by_tree), default=0)
        held = self._feature_bytes
        if budget < held + least and held > least:
            raise ParameterError(too_small("host_memory", budget, self._features, held + least))
        if budget < held + least:
            raise ParameterError(
                f"host_memory={format_bytes(budget)} is too small to predict row blocks of {self.block_rows:,} rows; "
                f"give it at least {format_bytes((held + least) * 1.01)}, or bin with a smaller chunk_rows"
            )
        budget -= held
        values = min(self._least_values + (budget - least) // (2 * BYTES_PER_VALUE), self._most_values)
        self._batch_rows = min(values // max(self.question.lines, 1), self.block_rows)
        tree_starts = _plan_tree_runs(
            columns_by_tree, self._features, (budget - values * BYTES_PER_VALUE) // column_bytes
        )
        self._forest, used_by_run = forest.narrowed(tree_starts)
        self._runs = list(zip(map(slice, tree_starts, [*tree_starts[1:], None]), used_by_run, strict=True))
        self._threads = threads
        block_bytes = self._block_bytes(values, max(map(len, used_by_run)))
        self._has_room = self._batch_rows == self.block_rows and threads * block_bytes <= budget

    def scores(self, rows: RowSelection) -> Iterator[ValueBatch]:
        """In row order: answers [lines, rows], with the kept column `id_name`."""
        store, id_name = self.store, self._id_name
        for first_row, raw in self._answer_blocks(np.flatnonzero(rows.live_blocks(store.block_starts)).tolist()):
            step = raw.shape[1] if id_name is None else _MOST_IDS_IN_BATCH
            for offset in range(0, raw.shape[1], step):
                part = raw[:, offset : offset + step]
                bounds = first_row + offset, first_row + offset + part.shape[1]
                mask = rows.mask(*bounds)
                ids = None if id_name is None else pa.table({id_name: store.read_kept(id_name, *bounds)})
                yield (
                    ValueBatch(part, ids)
                    if mask.all()
                    else ValueBatch(part.compress(mask, axis=1), ids and ids.filter(mask))
                )

    def _block_bytes(self, values: int, columns: int) -> int:
        return values * BYTES_PER_VALUE + self.block_rows * columns * _BYTES_PER_BIN + _READER_BYTES

    def _answer_blocks(self, blocks: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        threads = self._threads

        def answer_whole(first: int, offset: int) -> tuple[int, np.ndarray]:
            (answer,) = self._answer_block(blocks[first + offset], 1)
            return answer

        # With room for a block each, the threads share the reading too. Otherwise they walk one block together.
        side_by_side = len(blocks) // threads * threads if self._has_room else 0
        for first in range(0, side_by_side, threads):
            yield from run_parts(threads, threads, functools.partial(answer_whole, first))
        for block in blocks[side_by_side:]:
            yield from self._answer_block(block, threads)

    def _answer_block(self, block: int, threads: int) -> Iterator[tuple[int, np.ndarray]]:
        """Batches, each with its first row. Unless the trees are one run, each batch reads the block anew."""
        start, stop = self.store.block_starts[block : block + 2].tolist()
        bins = None
        for first_row in range(start, stop, self._batch_rows):
            raw = self.question.blank(min(self._batch_rows, stop - first_row))
            for trees, used in self._runs:
                if bins is None:
                    bins = self.store.read_feature_bins(block, used).T
                self.question.add(self._forest, bins, first_row - start, raw, threads, trees)
                if len(self._runs) > 1:
                    bins = None
            yield first_row, raw


def _plan_tree_runs(columns_by_tree: list[np.ndarray], features: int, most_columns: int) -> list[int]:
    """The first tree of each run of trees that use at most so many columns together."""
    starts, columns_in_run = [0], 0
    last_used_by = np.full(features, -1)
    for tree, columns in enumerate(columns_by_tree):
        columns_in_run += int(np.count_nonzero(last_used_by[columns] < starts[-1]))
        if columns_in_run > most_columns:
            starts.append(tree)
            columns_in_run = len(columns)
        last_used_by[columns] = tree
    return starts
