"""The kernels that read the entries of sparse features."""

import itertools

import numpy as np
import pytest

from kernel_samples import Table, entries_of
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import (
    BUCKET,
    SPARSE_CHUNK,
    BucketedRows,
    EntryFilter,
)


class Chunked:
    """A table's sparse features as chunks, in bundles of `bundle` feature numbers and blocks of `block_rows`."""

    def __init__(self, device, table, block_rows, bundle):
        records, self.parts = [], []
        for row, first in itertools.product(range(0, table.rows, block_rows), range(0, len(table.bits), bundle)):
            omitted, bits = table.omitted_bins[first:][:bundle], int(table.num_bins[first] - 1).bit_length()
            bins = np.where(omitted[:, None] < 0, -1, table.bins[first:][:bundle, row : row + block_rows])
            if len(entries := entries_of(bins, omitted, bits)):
                records.append((4 * sum(map(len, self.parts)), len(entries), first, row, bits))
                self.parts.append(entries)
        self.device, self.records = device, np.array(records, SPARSE_CHUNK)

    def placed(self, entries=None):
        """The chunks' table on the device. `entries` stand in for their own."""
        self.buffer, records = (
            self.device.put(np.concatenate(self.parts) if entries is None else entries),
            self.records.copy(),
        )
        records["location"] += self.device.locate(self.buffer.view(np.uint8), np.zeros(1, np.int64))
        return self.device.put(records)


def sparse_table(num_bins, rows, zeros=0.9):
    """Every seventh feature is dense, and every fifth omits its last bin, so that it has an entry in most rows."""
    table, number = Table(num_bins, rows, zeros=zeros), np.arange(len(num_bins))
    return table.as_sparse(np.select([number % 7 == 6, number % 5 == 4], [-1, table.num_bins - 1], 0))


class Nodes:
    """Three trees of four nodes, with a fifth of the rows out of the bag. Node 1 of each is not built."""

    def __init__(self, rows):
        random = np.random.default_rng(20)
        self.gradients = random.normal(size=(3, rows, 2)).astype(np.float32)
        self.words = (2 * random.integers(0, 4, (3, rows)) + (random.random((3, rows)) < 0.2)).astype(np.int32)
        self.words[0, 0] = 0
        self.built = list(itertools.product(range(3), (0, 2, 3)))
        self.node_buckets, self.buckets = np.full((3, 4), -1, np.int32), np.zeros(9, BUCKET)
        for index, (tree, node) in enumerate(self.built):
            self.node_buckets[tree, node], self.buckets[index] = index, (9 - index, 2.0 ** (20 + tree), 2.0**40, 0)

    def add(self, device, chunks, layout, panel):
        """Adds to 11 histograms of 99s, each with 5 cells to spare. Returns what was added."""
        histograms = device.put(np.full((11, len(panel.cells) + 5, 2), 99))
        bucketed = BucketedRows(*map(device.put, (self.words, self.gradients, self.node_buckets, self.buckets)))
        device.kernels.add_entries(chunks, layout.placed(device.put), bucketed, panel, histograms)
        return device.get(histograms) - 99

    def expected(self, table):
        cells = np.zeros((11, len(table.panel.cells), 2), np.int64)
        for (tree, node), (slot, *scales, _) in zip(self.built, self.buckets.tolist(), strict=True):
            values = np.rint(self.gradients[tree].astype(float) * scales).astype(np.int64)
            cells[slot] = table.histogram(np.flatnonzero(self.words[tree] == 2 * node), values)
        cells[:, : table.layout.tables.groups["cells"].sum()] = 0
        return cells


ENTRY_CASES = {
    "bundles": ([200] * 100 + [9] * 50 + [2] * 70, 3000, 1024, 24),
    "full blocks": ([255] * 9 + [3] * 9, 70_000, 65_536, 4),
    "16 bits": ([65_536, 40_000, 300, 2], 5000, 4096, 1),
    "one row": ([4] * 40, 1, 1024, 16),
}


@pytest.mark.parametrize("case", ENTRY_CASES)
def test_entries_are_summed_exactly_into_any_panel(device, case):
    num_bins, rows, block_rows, bundle = ENTRY_CASES[case]
    table, nodes = sparse_table(num_bins, rows), Nodes(rows)
    chunked, expected = Chunked(device, table, block_rows, bundle), nodes.expected(table)
    chunks, dense = chunked.placed(), len(table.layout.tables.groups)
    assert expected.any()
    for groups in [range(table.groups), *(range(group, group + 1) for group in range(dense, table.groups))]:
        panel = table.layout.panel(groups)
        added = nodes.add(device, chunks, table.layout, panel)
        np.testing.assert_array_equal(added[:, :-5], expected[:, panel.cells.start : panel.cells.stop])
        assert not added[:, -5:].any()


def test_entries_of_features_that_the_layout_lacks_are_passed_over(device):
    table, nodes = sparse_table([30] * 100, 2000), Nodes(2000)
    chunked, expected = Chunked(device, table, 512, 40), nodes.expected(table)
    chosen = np.flatnonzero((table.omitted_bins >= 0) & (np.arange(100) % 3 == 1))[2:-2]
    no_groups = HistogramLayout.create(*[np.empty(0, np.int64)] * 4)
    layout = no_groups.with_features(table.lanes[:0], table.layout.lanes_of(chosen), 100)
    added = nodes.add(device, chunked.placed(), layout, layout.panel(range(len(layout.cell_starts) - 1)))
    np.testing.assert_array_equal(added[:, :-5], expected[:, np.concatenate(list(map(table.cells, chosen)))])


def damaged(chunked):
    entries, random = np.concatenate(chunked.parts), np.random.default_rng(21)
    flips = (1 << random.integers(0, 32, len(entries))) * (random.random(len(entries)) < 0.5)
    return np.where(np.arange(len(entries)) % 50 == 0, 2**32 - 1, entries ^ flips).astype(np.uint32)


def test_damaged_entries_add_nothing_outside_the_panel_of_the_buckets(device):
    table, nodes = sparse_table([129] * 150, 3000), Nodes(3000)
    chunked = Chunked(device, table, 1024, 16)
    chunks = chunked.placed(damaged(chunked))
    for group in range(len(table.layout.tables.groups), table.groups):
        added = nodes.add(device, chunks, table.layout, table.layout.panel(range(group, group + 1)))
        assert added.any()
        assert not added[[0, 10]].any()
        assert not added[:, -5:].any()


def select(device, chunked, chunks, is_kept, new_rows, first_rows, room=None):
    """Returns the counts and the written entries, with a word that no kernel should touch after each chunk's."""
    kept = EntryFilter(device.put(is_kept.astype(np.uint8)), device.put(new_rows.astype(np.int32)))
    counts, targets = device.get(device.kernels.select_entries(chunks, kept, None)), chunked.records.copy()
    targets["entries"], targets["first_row"] = counts if room is None else np.minimum(counts, room), first_rows
    ends = np.cumsum(targets["entries"] + 1)
    buffer = device.put(np.full(4 * ends[-1], 255, np.uint8))
    targets["location"] = device.locate(buffer, 4 * (ends - targets["entries"] - 1))
    assert device.get(device.kernels.select_entries(chunks, kept, device.put(targets))).tolist() == counts.tolist()
    parts = np.split(device.get(buffer).view(np.uint32), ends[:-1])
    assert {part[-1] for part in parts} == {2**32 - 1}
    return counts.tolist(), [part[:-1].tolist() for part in parts]


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("case", ENTRY_CASES)
def test_chosen_entries_are_counted_and_copied_with_their_new_rows(device, case, share):
    num_bins, rows, block_rows, bundle = ENTRY_CASES[case]
    table, is_kept = sparse_table(num_bins, rows), np.arange(len(num_bins)) % 4 != 2
    chunked, is_chosen = Chunked(device, table, block_rows, bundle), np.random.default_rng(22).random(rows) < share
    earlier = 100_000 + np.cumsum(is_chosen) - is_chosen
    expected = []
    for _, _, first, row, bits in chunked.records.tolist():
        omitted, block = np.where(is_kept, table.omitted_bins, -1)[first:][:bundle], slice(row, row + block_rows)
        bins = np.where(omitted[:, None] < 0, -1, table.bins[first:][:bundle, block][:, is_chosen[block]])
        expected.append(entries_of(bins, omitted, bits).tolist())
    question = (is_kept, np.where(is_chosen, earlier, -1), earlier[chunked.records["first_row"]])
    assert select(device, chunked, chunked.placed(), *question) == (list(map(len, expected)), expected)


def test_selection_from_damaged_entries_stays_within_its_tables_and_its_targets(device):
    chunked = Chunked(device, sparse_table([129] * 150, 3000), 1024, 16)
    entries, records = damaged(chunked), chunked.records
    counts, _ = select(device, chunked, chunked.placed(entries), np.ones(150), np.arange(3000), 0, room=40)
    keys = np.split(entries >> 8, np.cumsum(records["entries"])[:-1])
    assert counts == [
        np.sum((record["first_feature"] + (key >> 16) < 150) & (record["first_row"] + key % 65536 < 3000))
        for record, key in zip(records, keys, strict=True)
    ]
