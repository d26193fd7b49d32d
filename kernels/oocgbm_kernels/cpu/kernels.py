"""The CPU's `Kernels`, which run this folder's numba functions in threads. `protocol.Kernels` describes each."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import xxhash

from oocgbm_kernels.cpu import (
    category_search,
    copy_bits,
    entries,
    histogram,
    leaves,
    opening,
    partition,
    ranking,
    selection,
    split_search,
    word_sums,
    xendcg,
)
from oocgbm_kernels.cpu import gradients as losses
from oocgbm_kernels.cpu.memory import FLAGS
from oocgbm_kernels.cpu.packing import ROWS_AT_ONCE, pack_columns
from oocgbm_kernels.cpu.quantising import quantise
from oocgbm_kernels.cpu.threads import count_parts, run_parts, run_queries, run_ranges, run_uneven
from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.protocol import call_each
from oocgbm_kernels.records import (
    LANES,
    Bag,
    BestSplits,
    BucketedRows,
    Buffer,
    EntryFilter,
    LeafTotals,
    Loss,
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
    no_splits,
)
from oocgbm_kernels.rules import rule_records

Result = TypeVar("Result")

# A table of keys has one copy for each thread, as long as all the copies together have at most this many buckets.
_BUCKETS_OF_ALL_THREADS = 1 << 17

_OWN_GRADIENTS = {
    Loss.LOGISTIC: losses.logistic_gradients,
    Loss.SOFTMAX: losses.softmax_gradients,
    Loss.INTENSITY: losses.intensity_gradients,
}


def _or_empty(array: np.ndarray | int | None, dtype: type, dimensions: int = 1) -> np.ndarray:
    """Replaces an absent array by an empty one, so that numba compiles one function for both cases."""
    return array if isinstance(array, np.ndarray) else np.empty((0,) * dimensions, dtype)


def _columns(inputs: RowInputs, selected: np.ndarray | None) -> losses.Inputs:
    return inputs.scores, inputs.labels, _or_empty(inputs.weights, np.float64), _or_empty(selected, np.uint8)


def _numbering(row_numbers: np.ndarray | int) -> tuple[int, np.ndarray]:
    """Returns (first number, empty array) for an int, which means consecutive rows, or else (0, `row_numbers`)."""
    return row_numbers if isinstance(row_numbers, int) else 0, _or_empty(row_numbers, np.int64)


def _word_buckets(node_buckets: np.ndarray) -> np.ndarray:
    """Returns the bucket for each value that a row can have in `nodes`. Rows out of the bag have none."""
    word_buckets = np.repeat(node_buckets, 2, axis=1)
    word_buckets[:, 1::2] = -1
    return word_buckets


class CpuKernels:
    """The `Kernels` of the CPU. Each method shares its work among up to `threads` threads."""

    row_list_bytes = 20

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def _over_rows(self, state: np.ndarray, work: Callable[[int, int], Result]) -> list[Result]:
        trees, rows = state.shape[:2]
        return run_ranges(self._threads, rows, trees, work)

    def prepare(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        return partial(call_each, calls)

    def compute_gradients(
        self, rules: LossRules, inputs: RowInputs, selected: Buffer | None, gradients: Buffer, gradient_sums: Buffer
    ) -> None:
        compute = _OWN_GRADIENTS.get(rules.loss, losses.regression_gradients)
        plain_rules = (int(rules.loss), float(rules.shape), rules.class_weights, bool(rules.takes_root))
        work = partial(compute, plain_rules, _columns(inputs, selected), gradients)
        gradient_sums += sum(self._over_rows(gradients, work))

    def rank_gradients(
        self,
        rules: RankRules,
        inputs: RowInputs,
        selected: Buffer | None,
        starts: Buffer,
        gradients: Buffer,
        bias: PositionBias | None = None,
    ) -> None:
        longest = np.diff(starts).max()
        bias = bias or PositionBias(np.empty(0, np.int32), np.empty(0))
        work = partial(ranking.rank_queries, rules, _columns(inputs, selected), bias, starts, longest, gradients)
        run_queries(self._threads, starts, 4 * rules.top, work)

    def xendcg_gradients(
        self, states: Buffer, inputs: RowInputs, selected: Buffer | None, starts: Buffer, gradients: Buffer
    ) -> None:
        longest = np.diff(starts).max()
        work = partial(xendcg.xendcg_gradients, states, _columns(inputs, selected), starts, longest, gradients)
        run_queries(self._threads, starts, 30, work)

    def count_exponents(self, gradients: Buffer, counts: Buffer) -> None:
        for part in self._over_rows(gradients, partial(losses.count_exponents, gradients.view(np.uint32))):
            losses.merge_exponents(part, counts)

    def quantise(self, gradients: Buffer, row_numbers: Buffer | int, rule: Quantising, target: Buffer) -> None:
        settings = (*np.array(rule[:2], np.float32), np.uint64(rule.key))
        work = partial(quantise, gradients, *_numbering(row_numbers), *settings, target)
        run_ranges(self._threads, len(gradients), 4, work)

    def new_key_table(self, groups: int, buckets: int) -> Buffer:
        copies = min(self._threads, max(_BUCKETS_OF_ALL_THREADS // (groups * buckets), 1))
        return empty_key_buckets(copies, groups, buckets)

    def _count_keys(self, count: Callable[[np.ndarray, int, int], None], rows: int, table: np.ndarray) -> None:
        parts = count_parts(len(table), rows)
        run_parts(
            self._threads, parts, lambda part: count(table[part], rows * part // parts, rows * (part + 1) // parts)
        )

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
        arguments = (nodes, node_leaves, _columns(inputs, None)[:3], *_numbering(row_numbers), weighing, ranges)
        self._count_keys(partial(selection.count_residuals, *arguments), len(nodes), table)

    def count_sizes(self, gradients: Buffer, selected: Buffer | None, ranges: Buffer, table: Buffer) -> None:
        count = partial(selection.count_sizes, gradients, _or_empty(selected, np.uint8), ranges)
        self._count_keys(count, gradients.shape[1], table)

    def thin_rows(self, gradients: Buffer, labels: Buffer, row_numbers: Buffer | int, key: int, rule: Thinning) -> None:
        arguments = (gradients, labels, *_numbering(row_numbers), np.uint64(key), rule)
        self._over_rows(gradients, partial(selection.thin_rows, *arguments))

    def thin_queries(self, gradients: Buffer, first_row: int, starts: Buffer, rows: range, bag: Bag) -> None:
        selection.thin_queries(gradients, first_row, starts, rows.start, rows.stop, *map(np.uint64, bag))

    def start_trees(
        self, nodes: Buffer, draw: RowDraw, gradients: Buffer, scales: Buffer, totals: Buffer, node_sums: Buffer
    ) -> None:
        drawing = (*_numbering(draw.row_numbers), _or_empty(draw.selected, np.uint8), *map(np.uint64, draw.bag))
        for part in self._over_rows(nodes, partial(partition.start_trees, nodes, *drawing, gradients, scales)):
            totals += part[:, :2]
            node_sums += part[:, 2]

    def route_rows(self, page: Page, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        node_sums += sum(self._over_rows(nodes, partial(partition.route_rows, page.strips, *routes, nodes)))

    def add_trees(self, page: Page, trees: TreeTables, scores: Buffer, first_row: int, score_sums: Buffer) -> None:
        (table, sets), roots, node_values = trees
        work = partial(partition.add_trees, page.strips, table.reshape(-1), sets, roots, node_values, scores, first_row)
        score_sums += sum(run_ranges(self._threads, page.rows, 8 * roots.size, work))

    def new_row_lists(self, capacity: int, buckets: int) -> RowLists:
        return RowLists(
            np.empty(capacity, np.int32), np.empty((capacity, 2), np.int64), np.empty(buckets + 1, np.int64)
        )

    def list_rows(self, bucketed: BucketedRows, lists: RowLists, bucket_rows: Buffer) -> None:
        (nodes, gradients, node_buckets, buckets), (trees, rows) = bucketed, bucketed.nodes.shape
        parts, listed = count_parts(self._threads, nodes.size), np.empty((trees, -(-rows // FLAGS)), np.int64)
        bounds = [min(listed.shape[1] * part // parts * FLAGS, rows) for part in range(parts + 1)]
        counts = np.empty((parts, len(buckets)), np.int64)

        def run(work: Callable[..., None], *arguments: Buffer) -> None:
            run_parts(self._threads, parts, lambda part: work(*arguments, counts[part], bounds[part], bounds[part + 1]))

        run(partition.count_buckets, nodes, node_buckets, listed)
        partition.place_buckets(counts, lists.bucket_starts, bucket_rows)
        run(partition.scatter_rows, nodes, gradients, node_buckets, buckets, listed, lists.rows, lists.gradients)

    def clear_histograms(self, buckets: Buffer, panel: Panel, histograms: Buffer) -> None:
        clear = partial(histogram.clear_buckets, buckets, histograms, len(panel.cells))
        run_ranges(self._threads, len(buckets), len(panel.cells) // 2, clear)

    def build_histograms(
        self, page: Page, layout: LayoutTables, lists: RowLists, buckets: Buffer, panel: Panel, histograms: Buffer
    ) -> None:
        work_items = len(page.groups) * int(lists.bucket_starts[len(buckets)])
        if work_items == 0:
            return
        addresses = histogram.locate_buckets(buckets, histograms, panel.cells.start)

        def build(start: int, stop: int) -> tuple[np.ndarray, int, int]:
            cells = layout.groups["cells"][page.groups[start * len(page.groups) // work_items]] if start else 0
            aside = np.zeros((cells, 2), np.int64)
            strip, bucket = histogram.build_part(
                *(page.strips, page.groups, layout.groups, layout.column_bits),
                *(lists.rows, lists.gradients, lists.bucket_starts, addresses, aside, start, stop),
            )
            return aside, strip, bucket

        for aside, strip, bucket in run_ranges(self._threads, work_items, LANES // 2, build):
            if strip >= 0:
                first = layout.groups["first_cell"][page.groups[strip]] - panel.cells.start
                histograms[buckets["slot"][bucket], first : first + len(aside)] += aside

    def add_entries(
        self, chunks: Buffer, layout: LayoutTables, bucketed: BucketedRows, panel: Panel, histograms: Buffer
    ) -> None:
        nodes, gradients, node_buckets, buckets = bucketed
        rows = (
            nodes,
            gradients,
            _word_buckets(node_buckets),
            buckets,
            histogram.locate_buckets(buckets, histograms, panel.cells.start),
        )
        add = partial(entries.add_entries, chunks, layout.sparse_cells, *rows, panel.cells.stop)
        # Threads take different features, so that no two add to one cell.
        parts = count_parts(self._threads, int(chunks["entries"].sum()) * len(nodes))
        bounds = entries.cut_features(chunks, panel.sparse.start, panel.sparse.stop, parts).tolist()
        run_parts(self._threads, parts, lambda part: add(bounds[part], bounds[part + 1], *entries.new_scratch()))

    def add_histograms(self, sums: Buffer, panel: Panel, histograms: Buffer, bucket_rows: Buffer) -> None:
        run_ranges(self._threads, len(panel.cells), len(sums), partial(histogram.add_slots, sums, histograms))
        for parent, left, right in sums.tolist():
            bucket_rows[parent] = bucket_rows[left] + bucket_rows[right]

    def find_splits(
        self, layout: LayoutTables, panel: Panel, histograms: Buffer, searches: Searches, best: BestSplits
    ) -> None:
        table, bucket_rows, named_rules, splittable, allowed = searches
        # numba finds the type of a record far sooner than that of a named tuple.
        rules = rule_records(named_rules)[0]
        gains, allowed = _or_empty(best.feature_gains, np.float32, 2), _or_empty(allowed, np.uint32, 2)
        # Searches raise the same feature gains, so all the searches of one band must then stay with one thread.
        searches_per_item = 1 if best.feature_gains is None else len(table)

        def search(start: int, stop: int) -> np.ndarray:
            candidates = no_splits(len(table) + 1)
            arguments = (
                *(layout.lanes, layout.band_cells, panel.bands.start, histograms, panel.cells.start),
                *(table, bucket_rows, rules, splittable, allowed, candidates, gains),
                *(start * searches_per_item, stop * searches_per_item),
            )
            split_search.search_bands(*arguments)
            if best.categories is not None:
                category_search.search_categories(*arguments, rule_records(named_rules.for_many_categories())[0])
            return candidates

        items = len(panel.bands) * len(table) // searches_per_item
        steps = 2 * searches_per_item * len(panel.cells) // len(panel.bands)
        # Rare sparse features have few bins, and drop out of the search in small nodes.
        for candidates in run_uneven(self._threads, items, steps, search):
            split_search.merge_candidates(candidates, best.splits)
        if best.categories is not None:
            bands = slice(panel.bands.start, panel.bands.stop)
            cells = (layout.lanes[bands], layout.band_cells[bands] - panel.cells.start, histograms)
            category_search.list_categories(*cells, table, bucket_rows, rules, best.splits, best.categories)

    def open_level(self, tables: Opening, depth: int, first_mask: int) -> None:
        opening.open_level(*tables, depth, first_mask)

    def sum_leaves(self, nodes: Buffer, gradients: Buffer, by_leaf: LeafTotals, gradient_sums: Buffer | None) -> None:
        node_leaves, scales, totals = by_leaf
        work = partial(leaves.sum_leaves, nodes, gradients, node_leaves, scales, totals.shape[1])
        for part in self._over_rows(nodes, work):
            totals += part[:, :-1]
            if gradient_sums is not None:
                gradient_sums -= part[:, -1, 0]

    def add_leaf_values(
        self, nodes: Buffer, node_values: Buffer, scores: Buffer, node_sums: Buffer, score_sums: Buffer
    ) -> None:
        for spent, change in self._over_rows(nodes, partial(leaves.add_leaf_values, nodes, node_values, scores)):
            node_sums -= spent
            score_sums += change

    def pack_columns(self, packing: Packing, target: Page) -> None:
        columns, word_starts, widths, row_ranges, most_rows, adds = packing
        runs = -(-most_rows // ROWS_AT_ONCE)
        work = partial(pack_columns, columns, word_starts, widths, row_ranges, adds, target.strips, runs)
        run_ranges(self._threads, len(columns) * len(widths) * runs, 4 * min(most_rows, ROWS_AT_ONCE), work)

    def select_entries(self, chunks: Buffer, kept: EntryFilter, targets: Buffer | None) -> Buffer:
        counts, targets = np.empty(len(chunks), np.int32), chunks[:0] if targets is None else targets
        work = partial(entries.select_entries, chunks, *kept, targets, counts)
        run_ranges(self._threads, len(chunks), int(chunks["entries"].mean()), work)
        return counts

    def copy_bits(
        self, source: Page, source_rows: Buffer | int, moves: Moves, target: Page, first_target_row: int
    ) -> None:
        rows = source_rows if isinstance(source_rows, int) else len(source_rows)
        listed = _or_empty(source_rows, np.int32)
        work = partial(copy_bits.copy_bits, source.strips, listed, moves.table, target.strips, first_target_row)
        run_ranges(self._threads, rows, len(moves.table), work)

    def add_word_sums(self, words: Buffer, sign: int, expected: Buffer | None, totals: Buffer) -> None:
        sums = run_ranges(self._threads, words.shape[1], max(len(words) // 4, 1), partial(word_sums.sum_words, words))
        totals += sign * sum(sums) - (0 if expected is None else expected)

    def checksum_ranges(self, extents: Buffer, total: Buffer | None = None) -> Buffer:
        first, ends = int(extents["location"].min()), extents["location"] + extents["size"]
        memory = memoryview((ctypes.c_char * (int(ends.max()) - first)).from_address(first))
        ranges = list(map(slice, (extents["location"] - first).tolist(), (ends - first).tolist()))

        def checksum(start: int, stop: int) -> list[int]:
            return [xxhash.xxh3_64(memory[part]).intdigest() for part in ranges[start:stop]]

        parts = run_ranges(self._threads, len(ranges), int(extents["size"].mean()) // 16, checksum)
        checksums = np.array([value for part in parts for value in part], np.uint64)
        if total is not None:
            total += checksums.sum()
        return checksums
