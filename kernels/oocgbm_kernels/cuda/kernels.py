"""Launches the `.cu` kernels. `protocol.Kernels` says what each one does."""

import functools
from typing import Any

import numpy as np

from oocgbm_kernels.cuda.compiler import load_kernel
from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.protocol import Device
from oocgbm_kernels.records import (
    LANES,
    SPLIT,
    Bag,
    BestSplits,
    Buffer,
    LossRules,
    Masks,
    Moves,
    Page,
    Panel,
    RankRules,
    Routes,
    RowInputs,
    RowLists,
    Thinning,
    Weighing,
    empty_key_buckets,
)
from oocgbm_kernels.rules import SplitRules

i32, i64 = np.int32, np.int64

_NULL = i64(0)

_WARP, _THREADS = 32, 256
_BLOCKS_PER_MULTIPROCESSOR = 16

# These mirror constants in the kernels.
_CHECKSUM_THREADS = 1024
_HISTOGRAM_THREADS = 512
_SEARCH_THREADS = 128
_LISTED_ROWS_PER_BLOCK = 8 * _THREADS

# There should be so many histogram blocks that the last ones to finish leave little of the card idle. But each needs
# enough rows to pay for its flush, and few enough that its 32-bit sums rarely wrap.
_HISTOGRAM_BLOCKS_PER_MULTIPROCESSOR = 12
_LEAST_ROWS_PER_BLOCK = 4096
_MOST_ROWS_PER_BLOCK = 32768

# A table of keys has as many copies as fit in this many buckets, up to the second limit.
_KEY_BUCKETS, _MOST_KEY_TABLE_COPIES = 1 << 14, 32

_LEAF_TOTAL_BYTES = 20
_PLAIN_SHARED_BYTES = 48 * 1024
_BLOCK_SUM_BYTES = 8 * _WARP

_RULES = np.dtype([(name, "i8" if kind is int else "f8") for name, kind in SplitRules.__annotations__.items()])


def histogram_shared_bytes(columns: int) -> int:
    """Returns the shared memory that the histogram kernel needs to sum `columns` bytes of a group at a time."""
    return 256 * 2 * columns * 4


def _ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


def _or_null(buffer: Buffer | None) -> Buffer:
    return _NULL if buffer is None else buffer


def _columns(inputs: RowInputs) -> tuple[Buffer, ...]:
    """Returns the kernels' arguments for `inputs`. The second is the step between scores: 0 if all rows share one."""
    return inputs.scores, i32(inputs.scores.shape[1] > 1), inputs.labels, _or_null(inputs.weights)


def _numbering(row_numbers: Buffer | int) -> tuple[np.int64, Buffer]:
    return (i64(row_numbers), _NULL) if isinstance(row_numbers, int) else (i64(0), row_numbers)


class CudaKernels:
    """The `Kernels` of an NVIDIA GPU. Each method queues its launches on the current stream."""

    row_list_bytes = 12

    def __init__(self, device: Device, multiprocessors: int, histogram_columns: int) -> None:
        self._device = device
        self._multiprocessors = multiprocessors
        self._columns = histogram_columns
        self._defines = (f"COLUMNS={histogram_columns}",)
        self._kernel = functools.cache(load_kernel)

    @functools.cached_property
    def _histogram_kernel(self) -> Any:
        kernel = load_kernel("histogram.cu", "build_histograms", self._defines)
        if histogram_shared_bytes(self._columns) > _PLAIN_SHARED_BYTES:
            kernel.max_dynamic_shared_size_bytes = histogram_shared_bytes(self._columns)
        return kernel

    def _grid(self, items: int, lines: int = 1, per_block: int = _THREADS) -> tuple[int, int]:
        """Returns a grid that fills the card, for a kernel that strides over `items` in each of `lines`."""
        filling = _ceil_divide(_BLOCKS_PER_MULTIPROCESSOR * self._multiprocessors, lines)
        return max(1, min(_ceil_divide(items, per_block), filling)), lines

    def compute_gradients(
        self, rules: LossRules, inputs: RowInputs, selected: Buffer | None, gradients: Buffer, gradient_sums: Buffer
    ) -> None:
        trees, rows, _ = gradients.shape
        loss = (i32(rules.loss), np.float64(rules.shape), rules.class_weights)
        columns = (inputs.scores, i32(inputs.scores.shape[1]), inputs.labels, _or_null(inputs.weights))
        self._kernel("gradients.cu", "compute_gradients")(
            self._grid(rows),
            (_THREADS,),
            (*loss, *columns, _or_null(selected), i32(trees), i32(rows), gradients, gradient_sums),
        )

    def rank_gradients(
        self, rules: RankRules, inputs: RowInputs, selected: Buffer | None, starts: Buffer, gradients: Buffer
    ) -> None:
        settings = (rules.gains, rules.discounts, i32(rules.top), np.float64(rules.sigmoid), i32(rules.is_normalised))
        self._kernel("ranking.cu", "rank_gradients")(
            (len(starts) - 1,), (_WARP,), (*settings, *_columns(inputs), _or_null(selected), starts, gradients)
        )

    def count_exponents(self, gradients: Buffer, counts: Buffer) -> None:
        trees, rows, _ = gradients.shape
        self._kernel("gradients.cu", "count_exponents")(
            self._grid(rows, trees), (_THREADS,), (gradients, i32(rows), counts)
        )

    def new_key_table(self, groups: int, buckets: int) -> Buffer:
        copies = min(max(_KEY_BUCKETS // (groups * buckets), 1), _MOST_KEY_TABLE_COPIES)
        return self._device.put(empty_key_buckets(copies, groups, buckets)[..., None].view(i64))

    def count_residuals(
        self,
        nodes: Buffer,
        node_leaves: Buffer,
        inputs: RowInputs,
        row_numbers: Buffer | int,
        weighing: Weighing,
        ranges: Buffer,
        table: Buffer,
    ) -> None:
        counting = (i32(weighing.is_relative), np.float64(weighing.scale), ranges, table, *map(i32, table.shape[:3]))
        self._kernel("selection.cu", "count_residuals")(
            self._grid(len(nodes)),
            (_THREADS,),
            (nodes, i32(len(nodes)), node_leaves, *_columns(inputs), *_numbering(row_numbers), *counting),
        )

    def count_sizes(self, gradients: Buffer, selected: Buffer | None, ranges: Buffer, table: Buffer) -> None:
        (classes, rows, _), (copies, _, buckets, _) = gradients.shape, table.shape
        self._kernel("selection.cu", "count_sizes")(
            self._grid(rows),
            (_THREADS,),
            (gradients, i32(classes), i32(rows), _or_null(selected), ranges, table, i32(copies), i32(buckets)),
        )

    def thin_rows(self, gradients: Buffer, labels: Buffer, row_numbers: Buffer | int, key: int, rule: Thinning) -> None:
        classes, rows, _ = gradients.shape
        drawing = (*map(np.uint64, (key, *rule[:2])), *map(np.float64, rule[2:]))
        self._kernel("selection.cu", "thin_rows")(
            self._grid(rows),
            (_THREADS,),
            (gradients, i32(classes), i32(rows), labels, *_numbering(row_numbers), *drawing),
        )

    def start_trees(
        self,
        nodes: Buffer,
        row_numbers: Buffer | int,
        selected: Buffer | None,
        bag: Bag,
        gradients: Buffer,
        scales: Buffer,
        totals: Buffer,
        node_sums: Buffer,
    ) -> None:
        trees, rows = nodes.shape
        drawing = (*_numbering(row_numbers), _or_null(selected), *map(np.uint64, bag))
        self._kernel("partition.cu", "start_trees")(
            self._grid(rows, trees, 4 * _THREADS),
            (_THREADS,),
            (nodes, i32(rows), *drawing, gradients, scales, totals, node_sums),
        )

    def route_rows(self, page: Page, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        trees, rows = nodes.shape
        self._kernel("partition.cu", "route_rows")(
            self._grid(rows, trees),
            (_THREADS,),
            (page.strips, *routes, i32(routes.table.shape[1]), nodes, i32(rows), node_sums),
        )

    def add_trees(
        self,
        page: Page,
        routes: Routes,
        roots: Buffer,
        node_values: Buffer,
        scores: Buffer,
        first_row: int,
        score_sums: Buffer,
    ) -> None:
        place = (i32(scores.shape[1]), i32(first_row), i32(page.rows))
        self._kernel("partition.cu", "add_trees")(
            self._grid(page.rows, len(scores)),
            (_THREADS,),
            (page.strips, *routes, roots, i32(len(roots)), node_values, scores, *place, score_sums),
        )

    def new_row_lists(self, capacity: int, buckets: int) -> RowLists:
        empty = self._device.empty
        return RowLists(
            empty(capacity, i32), empty((capacity, 2), np.float32), empty(buckets + 1, i32), empty(buckets, i32)
        )

    def list_rows(
        self,
        nodes: Buffer,
        gradients: Buffer,
        node_buckets: Buffer,
        buckets: Buffer,
        lists: RowLists,
        bucket_rows: Buffer,
    ) -> None:
        trees, rows = nodes.shape
        count = len(buckets)
        lookup = (i32(rows), node_buckets, i32(node_buckets.shape[1]), i32(count), lists.cursors)
        lists.cursors.data.memset_async(0, 4 * count)
        self._kernel("partition.cu", "count_buckets")(
            self._grid(rows, trees, _LISTED_ROWS_PER_BLOCK), (_THREADS,), (nodes, *lookup), shared_mem=4 * count
        )
        self._kernel("partition.cu", "place_buckets")(
            (1,), (_WARP,), (lists.cursors, i32(count), lists.bucket_starts, bucket_rows)
        )
        self._kernel("partition.cu", "scatter_rows")(
            (_ceil_divide(rows, _LISTED_ROWS_PER_BLOCK), trees),
            (_THREADS,),
            (nodes, gradients, *lookup, lists.rows, lists.gradients),
            shared_mem=4 * count,
        )

    def clear_histograms(self, buckets: Buffer, panel: Panel, histograms: Buffer) -> None:
        self._kernel("histogram.cu", "clear_histograms", self._defines)(
            self._grid(len(panel.cells), len(buckets)),
            (_THREADS,),
            (buckets, histograms, i64(histograms.shape[1]), i64(len(panel.cells))),
        )

    def build_histograms(
        self, page: Page, layout: LayoutTables, lists: RowLists, buckets: Buffer, panel: Panel, histograms: Buffer
    ) -> None:
        parts = len(page.groups) * (LANES // self._columns)
        filling = _ceil_divide(_HISTOGRAM_BLOCKS_PER_MULTIPROCESSOR * self._multiprocessors, parts)
        shares = min(filling, _ceil_divide(page.rows, _LEAST_ROWS_PER_BLOCK))
        shares = max(shares, _ceil_divide(page.rows, _MOST_ROWS_PER_BLOCK))
        self._histogram_kernel(
            (parts, shares),
            (_HISTOGRAM_THREADS,),
            (
                *(page.strips, page.groups, layout.groups, layout.column_bits),
                *(lists.rows, lists.gradients, lists.bucket_starts, buckets, i32(len(buckets))),
                *(histograms, i64(histograms.shape[1]), i64(panel.cells.start)),
            ),
            shared_mem=histogram_shared_bytes(self._columns),
        )

    def add_histograms(self, sums: Buffer, panel: Panel, histograms: Buffer, bucket_rows: Buffer) -> None:
        self._kernel("histogram.cu", "add_histograms", self._defines)(
            self._grid(len(panel.cells)),
            (_THREADS,),
            (sums, i32(len(sums)), histograms, i64(histograms.shape[1]), i64(len(panel.cells)), bucket_rows),
        )

    def find_splits(
        self,
        layout: LayoutTables,
        panel: Panel,
        histograms: Buffer,
        searches: Buffer,
        bucket_rows: Buffer,
        rules: SplitRules,
        masks: Masks,
        best: BestSplits,
        feature_gains: Buffer | None,
    ) -> None:
        inputs = (
            *(layout.lanes, layout.band_cells, i32(panel.bands.start), i32(panel.bands.stop)),
            *(histograms, i64(histograms.shape[1]), i64(panel.cells.start)),
            *(searches, bucket_rows, np.array([tuple(rules)], _RULES)),
        )

        def search(kernel: Any, grid: tuple[int, int]) -> None:
            candidates = self._device.empty(grid[0] * grid[1], SPLIT)
            mask_arrays = (masks.splittable, _or_null(masks.allowed), i64(masks.splittable.shape[1]))
            outputs = (*mask_arrays, candidates, _or_null(feature_gains))
            kernel(grid, (_SEARCH_THREADS,), (*inputs, *outputs))
            self._kernel("split_search.cu", "merge_candidates")(
                (len(searches),), (_SEARCH_THREADS,), (candidates, i32(grid[0]), best.splits)
            )

        features = len(panel.bands) * LANES
        search(self._kernel("split_search.cu", "search_bands"), self._grid(features, len(searches), _SEARCH_THREADS))
        if best.categories is not None:
            warp_each = self._grid(features * LANES, len(searches), _SEARCH_THREADS)
            search(self._kernel("category_search.cu", "search_categories"), warp_each)
            self._kernel("category_search.cu", "list_categories")(
                warp_each, (_SEARCH_THREADS,), (*inputs, *best, i32(best.categories.shape[1]))
            )

    def sum_leaves(
        self,
        nodes: Buffer,
        gradients: Buffer,
        node_leaves: Buffer,
        scales: Buffer,
        totals: Buffer,
        gradient_sums: Buffer | None,
    ) -> None:
        trees, rows = nodes.shape
        leaves = totals.shape[1]
        in_shared = leaves * _LEAF_TOTAL_BYTES + _BLOCK_SUM_BYTES <= _PLAIN_SHARED_BYTES
        self._kernel("leaves.cu", "sum_leaves")(
            self._grid(rows, trees, 8 * _THREADS),
            (_THREADS,),
            (
                *(nodes, gradients, i32(rows), node_leaves, i32(node_leaves.shape[1]), scales),
                *(i32(leaves), i32(in_shared), totals, _or_null(gradient_sums)),
            ),
            shared_mem=leaves * _LEAF_TOTAL_BYTES if in_shared else 0,
        )

    def add_leaf_values(
        self, nodes: Buffer, node_values: Buffer, scores: Buffer, node_sums: Buffer, score_sums: Buffer
    ) -> None:
        trees, rows = nodes.shape
        self._kernel("leaves.cu", "add_leaf_values")(
            self._grid(rows, trees),
            (_THREADS,),
            (nodes, i32(rows), node_values, i32(node_values.shape[1]), scores, node_sums, score_sums),
        )

    def copy_bits(
        self, source: Page, source_rows: Buffer | int, moves: Moves, target: Page, first_target_row: int
    ) -> None:
        listed, rows = (_NULL, source_rows) if isinstance(source_rows, int) else (source_rows, len(source_rows))
        words = len(moves.word_starts) - 1
        self._kernel("copy_bits.cu", "copy_bits")(
            self._grid(rows, min(words, 4096)),
            (_THREADS,),
            (source.strips, listed, i32(rows), *moves, i32(words), target.strips, i32(first_target_row)),
        )

    def add_word_sums(self, words: Buffer, sign: int, expected: Buffer | None, totals: Buffer) -> None:
        lines, items = words.shape
        self._kernel("word_sums.cu", "add_word_sums")(
            self._grid(items, min(lines, 4096), 8 * _THREADS),
            (_THREADS,),
            (words, i32(lines), i32(items), i32(words.itemsize), i32(sign), _or_null(expected), totals),
        )

    def checksum_strips(self, buffer: Buffer, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        device = self._device
        extents = device.put(np.stack([device.locate(buffer, starts), sizes], axis=1))
        checksums = device.empty(len(sizes), np.uint64)
        self._kernel("checksum.cu", "checksum_strips")((len(sizes),), (_CHECKSUM_THREADS,), (extents, checksums))
        return device.get(checksums)
