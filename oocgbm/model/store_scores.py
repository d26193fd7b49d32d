"""Raw scores for the rows of a store, a row block at a time and within a budget."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from oocgbm.errors import ParameterError
from oocgbm.ingest.prediction import Rows
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.store_forest import forest_on_bins
from oocgbm.resources import format_bytes
from oocgbm.selection import RowSelection
from oocgbm_kernels.cpu.threads import run_parts
from oocgbm_storage import Store

# The raw score, its prediction, and the previous batch, which the caller may still hold.
BYTES_PER_SCORE = 32
_BYTES_PER_BIN = 2
_READER_BYTES = 8 << 20
_MOST_IDS_IN_BATCH = 1 << 16


class StoreScorer:
    """A model in the bins of a store. It pickles, and another process then opens the store for itself."""

    def __init__(self, model: Model, store: Store, id_name: str | None) -> None:
        self.store, self.classes, self._id_name = store, model.trees_per_round, id_name
        self._forest = forest_on_bins(model, store.features, f"store {store.path}")
        self._features = len(store.features)
        self.block_rows = int(np.diff(store.block_starts).max(initial=1))

    @property
    def useful_bytes(self) -> int:
        """The budget in which one thread reads each block once."""
        return self._block_bytes(len(np.unique(self._forest.splits["column"])))

    def plan(self, budget: int, threads: int) -> None:
        """Call it once, before `scores`."""
        tree_starts = _plan_tree_runs(self._forest, self._features, self.block_rows, self.classes, budget)
        self._forest, used_by_run = self._forest.narrowed(tree_starts)
        self._runs = list(zip(map(slice, tree_starts, [*tree_starts[1:], None]), used_by_run, strict=True))
        self._threads = threads
        self._has_room = threads * self._block_bytes(max(map(len, used_by_run))) <= budget

    def scores(self, rows: RowSelection) -> Iterator[Rows]:
        """In row order: scores [classes, rows], with the kept column `id_name`."""
        store, id_name = self.store, self._id_name
        blocks = np.flatnonzero(rows.live_blocks(store.block_starts)).tolist()
        for block, scores in zip(blocks, self._score_blocks(blocks), strict=True):
            first_row = int(store.block_starts[block])
            step = scores.shape[1] if id_name is None else _MOST_IDS_IN_BATCH
            for offset in range(0, scores.shape[1], step):
                part = scores[:, offset : offset + step]
                bounds = first_row + offset, first_row + offset + part.shape[1]
                mask = rows.mask(*bounds)
                ids = None if id_name is None else pa.table({id_name: store.read_kept(id_name, *bounds)})
                yield Rows(part, ids) if mask.all() else Rows(part.compress(mask, axis=1), ids and ids.filter(mask))

    def _block_bytes(self, columns: int) -> int:
        return self.block_rows * (self.classes * BYTES_PER_SCORE + columns * _BYTES_PER_BIN) + _READER_BYTES

    def _score_blocks(self, blocks: list[int]) -> Iterator[np.ndarray]:
        store, threads = self.store, self._threads

        def score_block(first: int, walkers: int, offset: int) -> np.ndarray:
            block = blocks[first + offset]
            scores = np.zeros((self.classes, store.block_starts[block + 1] - store.block_starts[block]))
            for trees, used in self._runs:
                self._forest.add_scores(store.read_feature_bins(block, used).T, 0, scores, walkers, trees)
            return scores

        # With room for a block each, the threads share the reading too. Otherwise they walk one block together.
        side_by_side = len(blocks) // threads * threads if self._has_room else 0
        for first in range(0, side_by_side, threads):
            yield from run_parts(threads, threads, functools.partial(score_block, first, 1))
        for first in range(side_by_side, len(blocks)):
            yield score_block(first, threads, 0)


def _plan_tree_runs(forest: Forest, features: int, block_rows: int, classes: int, budget: int) -> list[int]:
    """The first tree of each run of trees whose columns of one row block fit the budget together."""
    score_bytes, column_bytes = block_rows * classes * BYTES_PER_SCORE, block_rows * _BYTES_PER_BIN
    columns_by_tree = [np.unique(forest.columns_of(tree, tree + 1)) for tree in range(len(forest.roots))]
    least = score_bytes + column_bytes * max(map(len, columns_by_tree), default=0)
    if budget < least:
        raise ParameterError(
            f"host_memory={format_bytes(budget)} is too small to predict row blocks of {block_rows:,} rows; "
            f"give it at least {format_bytes(least * 1.01)}, or bin with a smaller chunk_rows"
        )
    most_columns = (budget - score_bytes) // column_bytes
    starts, columns_in_run = [0], 0
    last_used_by = np.full(features, -1)
    for tree, columns in enumerate(columns_by_tree):
        columns_in_run += int(np.count_nonzero(last_used_by[columns] < starts[-1]))
        if columns_in_run > most_columns:
            starts.append(tree)
            columns_in_run = len(columns)
        last_used_by[columns] = tree
    return starts
