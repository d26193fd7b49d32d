"""Launches the `.cl` kernels. `protocol.Kernels` says what each one does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.opencl.launcher import Launcher
from oocgbm_kernels.opencl.on_host import OnHost
from oocgbm_kernels.protocol import Device, call_each
from oocgbm_kernels.records import (
    GROUP_WORDS,
    LANES,
    BestSplits,
    BucketedRows,
    Buffer,
    EntryFilter,
    LeafTotals,
    LossRules,
    Moves,
    Packing,
    Page,
    Panel,
    Quantising,
    Routes,
    RowDraw,
    RowInputs,
    RowLists,
    Searches,
    TreeTables,
    empty_key_buckets,
)
from oocgbm_kernels.rules import rule_records

# These mirror constants in the kernels.
_PACKED_ROWS, _LISTED_ROWS_PER_ITEM = 16, 8
_LEAST_SHARE_ROWS, _MOST_SHARE_ROWS = 2048, 32768
_HISTOGRAM_PARTS, _WIDE_HISTOGRAM_PARTS = 2, 4
_LEAF_TOTAL_BYTES = 20

_HISTOGRAM_GROUPS_PER_COMPUTE_UNIT = 6
_MOST_LINES = 4096
# The compiler may add a little local memory of its own.
_SPARE_LOCAL_BYTES = 1024


def _numbering(row_numbers: Buffer | int) -> tuple[int, Buffer | None]:
    return (row_numbers, None) if isinstance(row_numbers, int) else (0, row_numbers)


class OpenClKernels:
    """The `Kernels` of an OpenCL device. Those that are not defined here run on the host, through `on_host`."""

    row_list_bytes = 12

    def __init__(self, device: Device, launcher: Launcher, on_host: OnHost) -> None:
        self._device, self._on_host, self._limits = device, on_host, launcher.limits
        self._launch, self._grid, self._compute_units = launcher.launch, launcher.grid, launcher.compute_units

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(self._on_host, name)

    def prepare(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        return partial(call_each, calls)

    def compute_gradients(
        self, rules: LossRules, inputs: RowInputs, selected: Buffer | None, gradients: Buffer, gradient_sums: Buffer
    ) -> None:
        if not self._limits.has_float64:
            return self._on_host.compute_gradients(rules, inputs, selected, gradients, gradient_sums)
        (trees, rows, _), (scores, labels, weights) = gradients.shape, inputs
        columns = (scores, scores.shape[1], labels, weights, selected)
        self._launch("compute_gradients", self._grid(rows), *rules, *columns, trees, rows, gradients)
        self.add_word_sums(gradients.reshape(trees, 2 * rows).view(np.uint32), 1, None, gradient_sums)

    def count_exponents(self, gradients: Buffer, counts: Buffer) -> None:
        trees, rows, _ = gradients.shape
        self._launch("count_exponents", self._grid(rows, trees, 8), gradients, rows, counts)

    def quantise(self, gradients: Buffer, row_numbers: Buffer | int, rule: Quantising, target: Buffer) -> None:
        if not self._limits.divides_exactly:
            return self._on_host.quantise(gradients, row_numbers, rule, target)
        arguments = (gradients, len(gradients), *_numbering(row_numbers), *rule.largest, *rule.steps, rule.key, target)
        self._launch("quantise", self._grid(len(gradients)), *arguments)

    def new_key_table(self, groups: int, buckets: int) -> Buffer:
        return self._device.put(empty_key_buckets(1, groups, buckets))

    def start_trees(
        self, nodes: Buffer, draw: RowDraw, gradients: Buffer, scales: Buffer, totals: Buffer, node_sums: Buffer
    ) -> None:
        (trees, rows), drawing = nodes.shape, (*_numbering(draw.row_numbers), draw.selected, *draw.bag)
        grid = self._grid(rows, trees, 4)
        self._launch("start_trees", grid, nodes, rows, *drawing, gradients, scales, totals, node_sums)

    def route_rows(self, page: Page, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        (trees, rows), tables = nodes.shape, (page.strips, *routes, routes.table.shape[1])
        self._launch("route_rows", self._grid(rows, trees, 4), *tables, nodes, rows, node_sums)

    def add_trees(self, page: Page, trees: TreeTables, scores: Buffer, first_row: int, score_sums: Buffer) -> None:
        if not self._limits.has_float64:
            return self._on_host.add_trees(page, trees, scores, first_row, score_sums)
        tables = (page.strips, *trees.routes, trees.roots, len(trees.roots), trees.node_values)
        target = (scores, scores.shape[1], first_row, page.rows, score_sums)
        self._launch("add_trees", self._grid(page.rows, len(scores)), *tables, *target)

    def new_row_lists(self, capacity: int, buckets: int) -> RowLists:
        numbers = partial(self._device.zeros, dtype=np.int32)
        rows = self._device.empty(capacity, np.int32), self._device.empty((capacity, 2), np.float32)
        return RowLists(*rows, numbers(buckets + 1), numbers(buckets), numbers(buckets))

    def list_rows(self, bucketed: BucketedRows, lists: RowLists, bucket_rows: Buffer) -> None:
        (nodes, gradients, node_buckets, buckets), (trees, rows) = bucketed, bucketed.nodes.shape
        lookup, local = (nodes, rows, node_buckets, node_buckets.shape[1], len(buckets)), 4 * max(len(buckets), 1)
        self._launch("count_buckets", self._grid(rows, trees, _LISTED_ROWS_PER_ITEM), *lookup, lists.counts, local)
        self._launch("place_buckets", (1,), lists.counts, len(buckets), lists.cursors, lists.bucket_starts, bucket_rows)
        grid = (-(-rows // (_LISTED_ROWS_PER_ITEM * self._limits.items)), trees)
        self._launch("scatter_rows", grid, *lookup, gradients, lists.cursors, lists.rows, lists.gradients, local)

    def clear_histograms(self, buckets: Buffer, panel: Panel, histograms: Buffer) -> None:
        grid = self._grid(len(panel.cells), len(buckets))
        self._launch("clear_histograms", grid, buckets, histograms, histograms.shape[1], len(panel.cells))

    def build_histograms(
        self, page: Page, layout: LayoutTables, lists: RowLists, buckets: Buffer, panel: Panel, histograms: Buffer
    ) -> None:
        strips = (page.strips, page.groups, layout.groups, layout.column_bits)
        listed = (lists.rows, lists.gradients, lists.bucket_starts, buckets, len(buckets))

        def launch(name: str, parts: int) -> None:
            filling = -(-_HISTOGRAM_GROUPS_PER_COMPUTE_UNIT * self._compute_units // max(parts, 1))
            shares = min(max(page.rows // _MOST_SHARE_ROWS + 1, filling), page.rows // _LEAST_SHARE_ROWS + 1)
            self._launch(
                name, (parts, shares), *strips, *listed, histograms, histograms.shape[1], panel.cells.start, filling
            )

        launch("build_histograms", len(page.groups) * _HISTOGRAM_PARTS)
        if panel.most_wide_bins:
            launch("build_wide_histograms", len(page.groups) * _WIDE_HISTOGRAM_PARTS)

    def add_entries(
        self, chunks: Buffer, layout: LayoutTables, bucketed: BucketedRows, panel: Panel, histograms: Buffer
    ) -> None:
        (nodes, gradients, node_buckets, buckets), (trees, rows) = bucketed, bucketed.nodes.shape
        features = (chunks, panel.sparse.start, panel.sparse.stop, layout.sparse_cells)
        lookup = (nodes, rows, node_buckets, node_buckets.shape[1], gradients, buckets)
        cells = (histograms, histograms.shape[1], panel.cells.start, len(panel.cells))
        self._launch("add_entries", (len(chunks), trees), *features, *lookup, *cells)

    def add_histograms(self, sums: Buffer, panel: Panel, histograms: Buffer, bucket_rows: Buffer) -> None:
        cells = (histograms, histograms.shape[1], len(panel.cells))
        self._launch("add_histograms", self._grid(len(panel.cells)), sums, len(sums), *cells, bucket_rows)

    def find_splits(
        self, layout: LayoutTables, panel: Panel, histograms: Buffer, searches: Searches, best: BestSplits
    ) -> None:
        if not self._limits.has_float64 or best.categories is not None:
            return self._on_host.find_splits(layout, panel, histograms, searches, best)
        nodes = len(searches.table)
        groups = min(-(-len(panel.bands) * LANES // self._limits.items), len(best.candidates) // nodes)
        arguments = (
            *(layout.lanes, layout.band_cells, panel.bands.start, panel.bands.stop),
            *(histograms, histograms.shape[1], panel.cells.start),
            *(searches.table, searches.bucket_rows, rule_records(searches.rules).tobytes()),
            *(searches.splittable, searches.allowed, searches.splittable.shape[1]),
        )
        self._launch("search_bands", (groups, nodes), *arguments, best.candidates, best.feature_gains)
        self._launch("merge_candidates", (nodes,), best.candidates, groups, best.splits)

    def sum_leaves(self, nodes: Buffer, gradients: Buffer, by_leaf: LeafTotals, gradient_sums: Buffer | None) -> None:
        (node_leaves, scales, totals), (trees, rows) = by_leaf, nodes.shape
        room = self._limits.local_bytes - 8 * self._limits.items - _SPARE_LOCAL_BYTES
        local_leaves = min(totals.shape[1], room // _LEAF_TOTAL_BYTES)
        inputs = (nodes, rows, node_leaves, node_leaves.shape[1], gradients, scales, totals.shape[1], local_leaves)
        grid = self._grid(rows, trees, 8)
        self._launch("sum_leaves", grid, *inputs, totals, gradient_sums, local_leaves * _LEAF_TOTAL_BYTES)

    def add_leaf_values(
        self, nodes: Buffer, node_values: Buffer, scores: Buffer, node_sums: Buffer, score_sums: Buffer
    ) -> None:
        if not self._limits.has_float64:
            return self._on_host.add_leaf_values(nodes, node_values, scores, node_sums, score_sums)
        (trees, rows), values = nodes.shape, (node_values, node_values.shape[1])
        self._launch("add_leaf_values", self._grid(rows, trees, 4), nodes, rows, *values, scores, node_sums, score_sums)

    def pack_columns(self, packing: Packing, target: Page) -> None:
        (columns, word_starts, widths, row_ranges, most_rows, adds), ranges = packing, len(packing.columns)
        shares, _ = self._grid(most_rows * GROUP_WORDS, len(widths) * ranges, _PACKED_ROWS)
        tables = (columns, columns.shape[1], word_starts, widths, row_ranges)
        self._launch("pack_columns", (len(widths), shares, ranges), *tables, int(adds), target.strips)

    def select_entries(self, chunks: Buffer, kept: EntryFilter, targets: Buffer | None) -> Buffer:
        counts, (is_kept, new_rows) = self._device.empty(len(chunks), np.int32), kept
        rule = (is_kept, len(is_kept), new_rows, len(new_rows))
        self._launch("select_entries", (len(chunks),), chunks, *rule, targets, counts)
        return counts

    def copy_bits(
        self, source: Page, source_rows: Buffer | int, moves: Moves, target: Page, first_target_row: int
    ) -> None:
        rows = (None, source_rows) if isinstance(source_rows, int) else (source_rows, len(source_rows))
        words = len(moves.word_starts) - 1
        grid = self._grid(rows[1], min(words, _MOST_LINES))
        self._launch("copy_bits", grid, source.strips, *rows, *moves, words, target.strips, first_target_row)

    def add_word_sums(self, words: Buffer, sign: int, expected: Buffer | None, totals: Buffer) -> None:
        grid = self._grid(words.shape[1], min(len(words), _MOST_LINES), 8)
        self._launch("add_word_sums", grid, words, *words.shape, words.itemsize, sign, expected, totals)

    def checksum_ranges(self, extents: Buffer, total: Buffer | None = None) -> Buffer:
        checksums = self._device.empty(len(extents), np.uint64)
        self._launch("checksum_ranges", (len(extents),), extents, checksums, total)
        return checksums
