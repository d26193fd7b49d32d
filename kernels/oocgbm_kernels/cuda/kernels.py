"""Launches the `.cu` kernels. `protocol.Kernels` says what each one does."""

import functools

import numpy as np

from oocgbm_kernels.cuda.launcher import PLAIN_SHARED_BYTES, THREADS, WARP, Launcher, ceil_divide
from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.protocol import Device
from oocgbm_kernels.records import (
    GROUP_WORDS,
    LANES,
    Bag,
    BestSplits,
    BucketedRows,
    Buffer,
    EntryFilter,
    LeafTotals,
    LossRules,
    Moves,
    Opening,
    Packing,
    Page,
    Panel,
    PositionBias,
    Quantising,
    RankRules,
    Routes,
    RowDraw,
    RowInputs,
    RowLists,
    Searches,
    Thinning,
    TreeTables,
    Weighing,
    empty_key_buckets,
)
from oocgbm_kernels.rules import rule_records

i32, i64 = np.int32, np.int64

# These mirror constants in the kernels.
_PACKED_ROWS_PER_THREAD = 16
_HISTOGRAM_THREADS = 512
_SEARCH_THREADS = 256
_MOST_BINS = 1 << 16
_LISTED_ROWS_PER_BLOCK = 8 * THREADS

_RESIDENT_HISTOGRAM_BLOCKS = 2
# A histogram block needs enough rows to pay for its flush, and few enough that its 32-bit sums rarely wrap. These are
# the least and the most.
_ROWS_PER_BLOCK, _WIDE_ROWS_PER_BLOCK = (2048, 32768), (8192, 131072)
# Many small buckets are shared among blocks until the card has this many waves of them.
_MOST_WAVES_FOR_BUCKETS = 6
# A block of 16-bit features takes at least this many, so that it uses a fair part of each row's bytes that it loads.
_LEAST_PAIRS = 4
_LEAST_SLOTS = 512
_SHARED_CELL_BYTES = 8

# The search gives a thread fewer bins than the first, if it can. A warp takes categorical features up to the second.
_SEGMENT_BINS, _MOST_WARP_BINS = 32, 512

# A table of keys has as many copies as fit in this many buckets, up to the second limit.
_KEY_BUCKETS, _MOST_KEY_TABLE_COPIES = 1 << 14, 32

_LEAF_TOTAL_BYTES = 20
_BLOCK_SUM_BYTES = 8 * WARP


def histogram_shared_bytes(columns: int) -> int:
    """Returns the shared memory that the histogram kernel needs to sum `columns` bytes of a group at a time."""
    return 256 * columns * _SHARED_CELL_BYTES


def _columns(inputs: RowInputs) -> tuple[Buffer, ...]:
    """Returns (scores, step, labels, weights) for a kernel. The step is 0 if all rows share one score, or else 1."""
    return inputs.scores, i32(inputs.scores.shape[1] > 1), inputs.labels, inputs.weights


def _numbering(row_numbers: Buffer | int) -> tuple[np.int64, Buffer | None]:
    return (i64(row_numbers), None) if isinstance(row_numbers, int) else (i64(0), row_numbers)


def _by_value(structure: np.ndarray) -> np.ndarray:
    """Returns a record as one field of bytes, since CuPy has NumPy describe each field at each launch."""
    return structure.view([("bytes", f"V{structure.itemsize}")])


class CudaKernels(Launcher):
    """The `Kernels` of an NVIDIA GPU. Each method queues its launches on the current stream."""

    row_list_bytes = 12

    def __init__(self, device: Device, multiprocessors: int, histogram_columns: int) -> None:
        super().__init__(device, multiprocessors, {"histogram.cu": (f"COLUMNS={histogram_columns}",)})
        self._columns = histogram_columns

    def compute_gradients(
        self, rules: LossRules, inputs: RowInputs, selected: Buffer | None, gradients: Buffer, gradient_sums: Buffer
    ) -> None:
        trees, rows, _ = gradients.shape
        loss = (i32(rules.loss), np.float64(rules.shape), rules.class_weights, i32(rules.takes_root))
        columns = (inputs.scores, inputs.scores.shape[1], inputs.labels, inputs.weights, selected)
        arguments = (*loss, *columns, trees, rows, gradients, gradient_sums)
        self._launch("gradients.cu", "compute_gradients", self._grid(rows), *arguments)

    def rank_gradients(
        self,
        rules: RankRules,
        inputs: RowInputs,
        selected: Buffer | None,
        starts: Buffer,
        gradients: Buffer,
        bias: PositionBias | None = None,
    ) -> None:
        settings = (rules.gains, rules.discounts, i32(rules.top), np.float64(rules.sigmoid), i32(rules.is_normalised))
        arguments = (*settings, *_columns(inputs), *(bias or (None, None)), selected, starts, gradients)
        self._launch("ranking.cu", "rank_gradients", (len(starts) - 1,), *arguments, threads=WARP)

    def xendcg_gradients(
        self, states: Buffer, inputs: RowInputs, selected: Buffer | None, starts: Buffer, gradients: Buffer
    ) -> None:
        arguments = (states, *_columns(inputs), selected, starts, gradients)
        self._launch("xendcg.cu", "xendcg_gradients", (len(starts) - 1,), *arguments, threads=WARP)

    def count_exponents(self, gradients: Buffer, counts: Buffer) -> None:
        trees, rows, _ = gradients.shape
        self._launch("gradients.cu", "count_exponents", self._grid(rows, trees), gradients, rows, counts)

    def quantise(self, gradients: Buffer, row_numbers: Buffer | int, rule: Quantising, target: Buffer) -> None:
        settings = (*map(np.float32, (*rule.largest, *rule.steps)), np.uint64(rule.key))
        arguments = (gradients, len(gradients), *_numbering(row_numbers), *settings, target)
        self._launch("quantising.cu", "quantise", self._grid(len(gradients)), *arguments)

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
        rows = (nodes, len(nodes), node_leaves, *_columns(inputs), *_numbering(row_numbers))
        rules = (i32(weighing.is_relative), np.float64(weighing.scale), i32(weighing.takes_root))
        counting = (*rules, ranges, table, *table.shape[:3])
        self._launch("selection.cu", "count_residuals", self._grid(len(nodes)), *rows, *counting)

    def count_sizes(self, gradients: Buffer, selected: Buffer | None, ranges: Buffer, table: Buffer) -> None:
        (classes, rows, _), (copies, _, buckets, _) = gradients.shape, table.shape
        arguments = (gradients, classes, rows, selected, ranges, table, copies, buckets)
        self._launch("selection.cu", "count_sizes", self._grid(rows), *arguments)

    def thin_rows(self, gradients: Buffer, labels: Buffer, row_numbers: Buffer | int, key: int, rule: Thinning) -> None:
        classes, rows, _ = gradients.shape
        drawing = (*_numbering(row_numbers), *map(np.uint64, (key, *rule[:2])), *map(np.float64, rule[2:]))
        self._launch("selection.cu", "thin_rows", self._grid(rows), gradients, classes, rows, labels, *drawing)

    def thin_queries(self, gradients: Buffer, first_row: int, starts: Buffer, rows: range, bag: Bag) -> None:
        place = (*gradients.shape[:2], i64(first_row), i32(rows.start - first_row), len(rows))
        arguments = (gradients, *place, starts, len(starts), *map(np.uint64, bag))
        self._launch("selection.cu", "thin_queries", self._grid(len(rows)), *arguments)

    def start_trees(
        self, nodes: Buffer, draw: RowDraw, gradients: Buffer, scales: Buffer, totals: Buffer, node_sums: Buffer
    ) -> None:
        trees, rows = nodes.shape
        drawing = (*_numbering(draw.row_numbers), draw.selected, *map(np.uint64, draw.bag))
        grid = self._grid(rows, trees, 4 * THREADS)
        self._launch("partition.cu", "start_trees", grid, nodes, rows, *drawing, gradients, scales, totals, node_sums)

    def route_rows(self, page: Page, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        trees, rows = nodes.shape
        arguments = (page.strips, *routes, routes.table.shape[1], nodes, rows, node_sums)
        self._launch("partition.cu", "route_rows", self._grid(rows, trees), *arguments)

    def add_trees(self, page: Page, trees: TreeTables, scores: Buffer, first_row: int, score_sums: Buffer) -> None:
        tables = (*trees.routes, trees.roots, len(trees.roots), trees.node_values)
        target = (scores, scores.shape[1], i32(first_row), i32(page.rows), score_sums)
        self._launch("partition.cu", "add_trees", self._grid(page.rows, len(scores)), page.strips, *tables, *target)

    def new_row_lists(self, capacity: int, buckets: int) -> RowLists:
        empty = self._device.empty
        by_bucket = empty(buckets + 1, i32), empty(buckets, i32), self._device.zeros(buckets, i32)
        return RowLists(empty(capacity, i32), empty((capacity, 2), np.float32), *by_bucket)

    def list_rows(self, bucketed: BucketedRows, lists: RowLists, bucket_rows: Buffer) -> None:
        nodes, gradients, node_buckets, buckets = bucketed
        (trees, rows), count = nodes.shape, len(buckets)
        launch = functools.partial(self._launch, "partition.cu")
        lookup, shared = (rows, node_buckets, node_buckets.shape[1], count), 4 * count
        grid = self._grid(rows, trees, _LISTED_ROWS_PER_BLOCK)
        launch("count_buckets", grid, nodes, *lookup, lists.counts, shared=shared)
        launch("place_buckets", (1,), lists.counts, count, lists.cursors, lists.bucket_starts, bucket_rows)
        grid = (ceil_divide(rows, _LISTED_ROWS_PER_BLOCK), trees)
        launch("scatter_rows", grid, nodes, gradients, *lookup, lists.cursors, *lists[:2], shared=shared)

    def clear_histograms(self, buckets: Buffer, panel: Panel, histograms: Buffer) -> None:
        arguments = (buckets, histograms, i64(histograms.shape[1]), i64(len(panel.cells)))
        self._launch("histogram.cu", "clear_histograms", self._grid(len(panel.cells), len(buckets)), *arguments)

    def build_histograms(
        self, page: Page, layout: LayoutTables, lists: RowLists, buckets: Buffer, panel: Panel, histograms: Buffer
    ) -> None:
        shared = histogram_shared_bytes(self._columns)
        arguments = (
            *(page.strips, page.groups, layout.groups, layout.column_bits),
            *(lists.rows, lists.gradients, lists.bucket_starts, buckets, i32(len(buckets))),
            *(histograms, i64(histograms.shape[1]), i64(panel.cells.start)),
        )

        def launch(kernel: tuple[str, str], parts: int, rows_per_block: tuple[int, int], *more: np.int32) -> None:
            resident = _RESIDENT_HISTOGRAM_BLOCKS * self._multiprocessors
            most_shares, least_shares = (ceil_divide(page.rows, rows) for rows in rows_per_block)
            waves = max(ceil_divide(least_shares * parts, resident), min(len(buckets), _MOST_WAVES_FOR_BUCKETS))
            grid, sharing = (parts, min(waves * resident // parts, most_shares)), (resident, *rows_per_block)
            self._launch(*kernel, grid, *arguments, *sharing, *more, threads=_HISTOGRAM_THREADS, shared=shared)

        launch(("histogram.cu", "build_histograms"), len(page.groups) * (LANES // self._columns), _ROWS_PER_BLOCK)
        if panel.most_wide_bins:
            cells = shared // _SHARED_CELL_BYTES
            slots = min(max(1 << (panel.most_wide_bins - 1).bit_length(), _LEAST_SLOTS), cells // _LEAST_PAIRS)
            pairs = cells // slots
            parts = len(page.groups) * (LANES // 2 // pairs)
            launch(("wide_histogram.cu", "build_wide_histograms"), parts, _WIDE_ROWS_PER_BLOCK, i32(pairs), i32(slots))

    def add_entries(
        self, chunks: Buffer, layout: LayoutTables, bucketed: BucketedRows, panel: Panel, histograms: Buffer
    ) -> None:
        (trees, rows), (nodes, gradients, node_buckets, buckets) = bucketed.nodes.shape, bucketed
        features = (i32(panel.sparse.start), i32(panel.sparse.stop), layout.sparse_cells)
        lookup = (nodes, gradients, rows, node_buckets, node_buckets.shape[1], buckets)
        cells = (histograms, i64(histograms.shape[1]), i64(panel.cells.start), i64(len(panel.cells)))
        self._launch("entries.cu", "add_entries", (len(chunks), trees), chunks, *features, *lookup, *cells)

    def add_histograms(self, sums: Buffer, panel: Panel, histograms: Buffer, bucket_rows: Buffer) -> None:
        arguments = (sums, len(sums), histograms, i64(histograms.shape[1]), i64(len(panel.cells)), bucket_rows)
        self._launch("histogram.cu", "add_histograms", self._grid(len(panel.cells)), *arguments)

    def find_splits(
        self, layout: LayoutTables, panel: Panel, histograms: Buffer, searches: Searches, best: BestSplits
    ) -> None:
        launch, nodes = functools.partial(self._launch, threads=_SEARCH_THREADS), len(searches.table)
        inputs = (
            *(layout.lanes, layout.band_cells, i32(panel.bands.start), i32(panel.bands.stop)),
            *(histograms, i64(histograms.shape[1]), i64(panel.cells.start)),
            *(searches.table, searches.bucket_rows, _by_value(rule_records(searches.rules))),
        )
        masks = (searches.splittable, searches.allowed, i64(searches.splittable.shape[1]))

        def search(file_name: str, name: str, blocks: int, setting: int) -> None:
            grid = (min(blocks, len(best.candidates) // nodes), nodes)
            launch(file_name, name, grid, *inputs, *masks, best.candidates, best.feature_gains, setting)
            launch("split_search.cu", "merge_candidates", (nodes,), best.candidates, grid[0], best.splits)

        bands, warps = len(panel.bands), _SEARCH_THREADS // WARP
        segments = min(1 << (len(panel.cells) // (bands * LANES * _SEGMENT_BINS)).bit_length(), warps)
        search("split_search.cu", "search_bands", ceil_divide(bands * segments, warps), segments)
        if best.categories is not None:
            most_warp_bins = _MOST_WARP_BINS if panel.most_wide_bins > _MOST_WARP_BINS else _MOST_BINS
            search("category_search.cu", "search_categories", bands * LANES, most_warp_bins)
            outputs = (best.splits, best.categories, best.categories.shape[1])
            launch("category_search.cu", "list_categories", self._grid(bands * LANES, nodes), *inputs, *outputs)

    def open_level(self, tables: Opening, depth: int, first_mask: int) -> None:
        trees, node_count = tables.node_buckets.shape
        arguments = (*tables, len(tables.features), trees, node_count, depth, first_mask)
        self._launch("opening.cu", "open_level", self._grid(trees << depth - 1), *arguments)

    def sum_leaves(self, nodes: Buffer, gradients: Buffer, by_leaf: LeafTotals, gradient_sums: Buffer | None) -> None:
        node_leaves, scales, totals = by_leaf
        (trees, rows), leaves = nodes.shape, totals.shape[1]
        in_shared = leaves * _LEAF_TOTAL_BYTES + _BLOCK_SUM_BYTES <= PLAIN_SHARED_BYTES
        grid, shared = self._grid(rows, trees, 8 * THREADS), leaves * _LEAF_TOTAL_BYTES if in_shared else 0
        inputs = (nodes, gradients, rows, node_leaves, node_leaves.shape[1], scales, leaves, i32(in_shared))
        self._launch("leaves.cu", "sum_leaves", grid, *inputs, totals, gradient_sums, shared=shared)

    def add_leaf_values(
        self, nodes: Buffer, node_values: Buffer, scores: Buffer, node_sums: Buffer, score_sums: Buffer
    ) -> None:
        trees, rows = nodes.shape
        arguments = (nodes, rows, node_values, node_values.shape[1], scores, node_sums, score_sums)
        self._launch("leaves.cu", "add_leaf_values", self._grid(rows, trees), *arguments)

    def pack_columns(self, packing: Packing, target: Page) -> None:
        (ranges, features), strips = packing.columns.shape[:2], len(packing.widths)
        per_block = THREADS // GROUP_WORDS * _PACKED_ROWS_PER_THREAD
        grid = (strips, self._grid(packing.most_rows, strips * ranges, per_block)[0], ranges)
        tables = (packing.columns, features, packing.word_starts, packing.widths, packing.row_ranges)
        self._launch("packing.cu", "pack_columns", grid, *tables, i32(packing.adds), target.strips)

    def select_entries(self, chunks: Buffer, kept: EntryFilter, targets: Buffer | None) -> Buffer:
        counts, rule = self._device.empty(len(chunks), i32), (kept.is_kept, len(kept.is_kept))
        arguments = (chunks, *rule, kept.new_rows, len(kept.new_rows), targets, counts)
        self._launch("entries.cu", "select_entries", (len(chunks),), *arguments, threads=WARP)
        return counts

    def copy_bits(
        self, source: Page, source_rows: Buffer | int, moves: Moves, target: Page, first_target_row: int
    ) -> None:
        listed, rows = (None, source_rows) if isinstance(source_rows, int) else (source_rows, len(source_rows))
        words = len(moves.word_starts) - 1
        arguments = (source.strips, listed, rows, *moves, words, target.strips, i32(first_target_row))
        self._launch("copy_bits.cu", "copy_bits", self._grid(rows, min(words, 4096)), *arguments)

    def add_word_sums(self, words: Buffer, sign: int, expected: Buffer | None, totals: Buffer) -> None:
        lines, items = words.shape
        grid = self._grid(items, min(lines, 4096), 8 * THREADS)
        self._launch("word_sums.cu", "add_word_sums", grid, words, lines, items, words.itemsize, sign, expected, totals)

    def checksum_ranges(self, extents: Buffer, total: Buffer | None = None) -> Buffer:
        checksums = self._device.empty(len(extents), np.uint64)
        self._launch("checksum.cu", "checksum_ranges", (len(extents),), extents, checksums, total)
        return checksums
