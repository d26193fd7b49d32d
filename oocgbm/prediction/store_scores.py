"""Makes raw predictions for the rows of a store, a block at a time and within a memory budget."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator

import numpy as np
import pyarrow as pa

from oocgbm.binning.budget import too_small
from oocgbm.columns.model_columns import check_same_meaning, find_model_features
from oocgbm.columns.model_input import ValueBatch
from oocgbm.columns.store_forest import forest_on_bins
from oocgbm.errors import ParameterError
from oocgbm.model.ensemble import Model
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_lists
from oocgbm.prediction.block_bins import BYTES_PER_BIN, BlockBins, bytes_to_hold
from oocgbm.prediction.kinds import BYTES_PER_VALUE, MOST_VALUES_IN_BATCH, PredictionKind, values_in_batch
from oocgbm.prediction.walker import Fetch, GpuWalker, LacksRoom, Walker, as_they_arrive
from oocgbm.runtime.resources import format_bytes, memory_of_features
from oocgbm.selection import RowSelection
from oocgbm_kernels.cpu.threads import run_parts
from oocgbm_storage import Store

_READER_BYTES = 8 << 20
_MOST_IDS_IN_BATCH = 1 << 16
# Of the memory for bins, at least this share is for the rows that are unpacked. More bytes than these gain nothing.
_UNPACKED_SHARE, _MOST_UNPACKED_BYTES = 1 / 8, 32 << 20
# A GPU takes several blocks at once, up to any of these limits, so that its launches are few and fill it.
_MOST_SPAN_BLOCKS, _MOST_SPAN_ROWS, _MOST_SPAN_BYTES, _MOST_SPAN_VALUES = 1024, 1 << 20, 128 << 20, 1 << 25
_MOST_UNPACKED_BYTES_ON_A_GPU = 1 << 30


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
        self._usual_bytes = bytes_to_hold(store, range(longest := int(rows.argmax()), longest + 1), self._used)
        # Scores are made for whole blocks. Leaves and contributions may take fewer rows at a time.
        self._least_values = max(self.block_rows * model.trees_per_round, kind.lines)
        self._most_values = max(self._least_values, min(self.block_rows * kind.lines, MOST_VALUES_IN_BATCH))
        self._span_blocks = 1

    @property
    def useful_bytes(self) -> int:
        """The bytes of memory that let one thread predict a whole block with all the trees, reading the block once."""
        return self._feature_bytes + self._most_values * BYTES_PER_VALUE + _room_for(self._usual_bytes) + _READER_BYTES

    def plan(self, budget: int, threads: int) -> None:
        """Choose how many rows to take at a time, to fit `budget` bytes. Call this once, before `scores`."""
        least = self._least_values * BYTES_PER_VALUE + self._bytes_of_one_tree
        self._check_host_memory(budget, least)
        self._threads = threads
        self._divide(budget - self._feature_bytes, least, self._most_values)

    def plan_for_gpu(self, walker: GpuWalker) -> int:
        """Like `plan`, and return how many rows the GPU has at a time. The host holds two loads of bins in turn."""
        least = self._least_values * BYTES_PER_VALUE + math.ceil(self._bytes_of_one_tree / (1 - _UNPACKED_SHARE))
        self._check_host_memory(walker.host_bytes, 2 * least)
        if walker.room < least:
            raise LacksRoom(least)
        budget = min((walker.host_bytes - self._feature_bytes) // 2, walker.room)
        block_values = max(self._least_values, self.block_rows * self.kind.lines)
        limits = (
            _MOST_SPAN_BLOCKS,
            _MOST_SPAN_ROWS // self.block_rows,
            _MOST_SPAN_BYTES // math.ceil(self._usual_bytes.sum()),
            _MOST_SPAN_VALUES // block_values,
            budget // (block_values * BYTES_PER_VALUE + _room_for(self._usual_bytes)),
        )
        self._span_blocks = max(min(limits), 1)
        self._divide(budget, least, max(self._least_values, min(block_values, _MOST_SPAN_VALUES)))
        if self._span_blocks > 1:
            self._values, self._batch_rows = self._span_blocks * block_values, self._span_blocks * self.block_rows
        unpacked_bytes = self._unpacked_bytes_on_a_gpu(budget - self._values * BYTES_PER_VALUE)
        return max(min(self._batch_rows, unpacked_bytes // (BYTES_PER_BIN * len(self._used))), 1)

    @functools.cached_property
    def _bytes_of_one_tree(self) -> int:
        """The most bytes that the columns of any one tree take in a block."""
        splits, width = np.diff(self._forest.first_splits), max(len(self._used), 1)
        pairs = np.sort(np.repeat(np.arange(len(splits)) * width, splits) + self._forest.splits["column"])
        trees, columns = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], width)
        return math.ceil(np.bincount(trees, self._usual_bytes[columns]).max(initial=0))

    def _check_host_memory(self, budget: int, least: int) -> None:
        fixed = self._feature_bytes
        if budget < fixed + least and fixed > least:
            raise ParameterError(too_small("host_memory", budget, self._features, fixed + least))
        if budget < fixed + least:
            raise ParameterError(
                f"host_memory={format_bytes(budget)} is too small to predict blocks of {self.block_rows:,} rows; "
                f"give it at least {format_bytes((fixed + least) * 1.01)}, or bin with a smaller chunk_rows"
            )

    def _divide(self, budget: int, least: int, most_values: int) -> None:
        self._budget = budget
        # Holding all the columns comes before large batches, since each batch would otherwise read them again.
        beside_all = self._budget - self._least_values * BYTES_PER_VALUE - _room_for(self._usual_bytes)
        spare = beside_all if beside_all >= 0 else self._budget - least
        self._values = min(self._least_values + spare // (2 * BYTES_PER_VALUE), most_values)
        self._batch_rows = min(self._values // max(self.kind.lines, 1), self.block_rows)

    def scores(self, rows: RowSelection, gpu: GpuWalker | None = None) -> Iterator[ValueBatch]:
        """Yield the raw predictions of `rows` in order, with their ids if the scorer was given an `id_name`."""
        store, id_name = self.store, self._id_name
        blocks = np.flatnonzero(rows.live_blocks(store.block_starts)).tolist()
        store.expect_reading(len(blocks) * len(self._used), len(blocks) * int(self._usual_bytes.sum()))
        for raw, first_row in as_they_arrive(self._predict_spans(list(self._spans(blocks, gpu)), gpu)):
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

    def _spans(self, blocks: list[int], gpu: GpuWalker | None) -> Iterator[range]:
        """Cut `blocks` into the runs of consecutive blocks of one kind that are predicted together."""
        kinds, most = self.store.block_kinds, self._span_blocks if gpu else 1
        for _, alike in itertools.groupby(enumerate(blocks), lambda pair: (pair[1] - pair[0], kinds[pair[1]])):
            run = [block for _, block in alike]
            yield from (range(first, min(first + most, run[-1] + 1)) for first in run[::most])

    def _predict_spans(self, spans: list[range], gpu: GpuWalker | None) -> Iterator[tuple[Fetch, int]]:
        walker, value_bytes = gpu or Walker(self._threads), self._values * BYTES_PER_VALUE
        threads = 1 if gpu else self._threads
        room_each = self._budget // threads - value_bytes - _READER_BYTES

        def predict_whole(some: list[tuple[range, np.ndarray]], index: int) -> tuple[Fetch, int]:
            (batch,) = self._predict_span(*some[index], room_each, Walker(1))
            return batch

        for first in range(0, len(spans), threads):
            some = [(span, bytes_to_hold(self.store, span, self._used)) for span in spans[first : first + threads]]
            # With room for a block each, the threads share the reading too. Otherwise they walk one block together.
            has_room = self._batch_rows == self.block_rows and all(_room_for(held) <= room_each for _, held in some)
            if has_room and len(some) == threads and not gpu:
                yield from run_parts(threads, threads, functools.partial(predict_whole, some))
            else:
                for span, held in some:
                    yield from self._predict_span(span, held, self._budget - value_bytes, walker)

    def _predict_span(self, span: range, held: np.ndarray, room: int, walker: Walker) -> Iterator[tuple[Fetch, int]]:
        """Yield (raw predictions, first row) for each batch of the blocks `span`, with `room` bytes for bins.

        `held` has the bytes of each used column. If they do not fit at once, each batch reads them again, run by run.
        """
        forest, runs = self._forest, [(range(len(self._forest.roots)), np.arange(len(held)))]
        if _room_for(held) > room:
            tree_starts = _plan_tree_runs(self._columns_by_tree(), held, room * (1 - _UNPACKED_SHARE))
            forest, columns_by_run = forest.narrowed(tree_starts)
            bounds = map(range, tree_starts, [*tree_starts[1:], len(forest.roots)])
            runs = list(zip(bounds, columns_by_run, strict=True))
        start, stop = self.store.block_starts[[span.start, span.stop]].tolist()
        bins, may_stay_sparse = None, walker.device.is_host and self.kind.shap is None
        for first_row in range(start, stop, self._batch_rows):
            raw = self.kind.blank(min(self._batch_rows, stop - first_row), walker.zeros)
            for trees, columns in runs:
                bins = bins or BlockBins(walker, self.store, span, self._used[columns], forest, trees, may_stay_sparse)
                if walker.device.is_host:
                    unpacked_bytes = min(room - int(held[columns].sum()), walker.threads * _MOST_UNPACKED_BYTES)
                else:
                    unpacked_bytes = self._unpacked_bytes_on_a_gpu(room)
                for table, some in bins.tables(first_row - start, raw.shape[1], unpacked_bytes):
                    self.kind.add(walker, forest, table, trees, raw[:, some])
                    del table
                if len(runs) > 1:
                    bins = None
            yield walker.fetch(raw), first_row

    @staticmethod
    def _unpacked_bytes_on_a_gpu(room: int) -> int:
        """A GPU's buffers last, so the one for unpacked rows cannot take what small columns leave."""
        return min(int(room * _UNPACKED_SHARE), _MOST_UNPACKED_BYTES_ON_A_GPU)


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
