"""The kernels that build histograms from pages."""

import numpy as np
import pytest

from kernel_samples import Table
from oocgbm_kernels.records import (
    BUCKET,
    BucketedRows,
)

HISTOGRAM_CASES = {
    "whole groups": {"num_bins": [256] * 64, "rows": 30_000},
    "few bins": {"num_bins": [63] * 32 + [17] * 8, "rows": 9_000},
    "packed": {"num_bins": [200] * 5 + [15] * 71 + [4] * 61 + [2] * 77, "rows": 9_000},
    "16 bits": {"num_bins": [5000, 1023, 257] + [255] * 30 + [3] * 5, "rows": 5_000},
    "16 bits in whole groups": {"num_bins": [1023] * 20 + [300] * 17, "rows": 40_000, "nodes": 2},
    "16 bits, narrow group": {"num_bins": [257] * 3 + [200] + [15] * 3 + [2] * 5, "rows": 9_000, "outliers": True},
    "16 bits that wrap": {"num_bins": [65536, 600] + [255] * 3, "rows": 9_000, "zeros": 0.9, "size": 2.0**29},
    "16 bits, tiny nodes": {"num_bins": [400] * 17 + [4] * 9, "rows": 3_000, "nodes": 20},
    "one row": {"num_bins": [255] * 33 + [15] * 3, "rows": 1},
    "tiny nodes": {"num_bins": [255] * 32 + [15] * 9, "rows": 120},
    "sums that wrap": {"num_bins": [255] * 33 + [15] * 70, "rows": 40_000, "zeros": 0.9, "size": 2.0**29},
    "outliers": {"num_bins": [255] * 33 + [15] * 70, "rows": 9_000, "outliers": True},
    "quantised": {"num_bins": [255] * 40 + [9] * 7 + [2] * 30, "rows": 40_000, "largest": 4},
    "quantised, with sums that outgrow 16 bits": {"num_bins": [17] * 44, "rows": 60_000, "zeros": 0.9, "largest": 16},
    "quantised, with 16-bit bins": {"num_bins": [300] * 3 + [17] * 44, "rows": 9000, "largest": 4},
    "quantised too finely to pair": {"num_bins": [255] * 40, "rows": 9000, "largest": 20_000},
    "many nodes": {"num_bins": [9] * 66, "rows": 70_000, "nodes": 1500},
    **{f"narrow group of {width}": {"num_bins": [256] * width, "rows": 20_000} for width in range(4, 32, 4)},
}


@pytest.mark.parametrize("case", HISTOGRAM_CASES)
def test_histograms_are_exact(device, case):
    options = dict(HISTOGRAM_CASES[case])
    size, outliers, node_count = options.pop("size", 2.0**22), options.pop("outliers", False), options.pop("nodes", 4)
    largest = options.pop("largest", 0)
    table, random, kernels = Table(**options), np.random.default_rng(3), device.kernels
    gradients = np.stack([random.uniform(-1, 1, (2, table.rows)), random.random((2, table.rows))], -1).astype(
        np.float32
    )
    gradients[1, :, 0] = -np.abs(gradients[1, :, 0])
    if outliers:
        gradients[random.random(gradients.shape) < 0.01] *= 1e7
    if largest:
        gradients[1, :, 1] *= -1
        gradients = np.rint(gradients * largest)
    nodes = 2 * random.integers(0, node_count, (2, table.rows)) + (random.random((2, table.rows)) < 0.2)
    nodes[0, 0] = 0
    # The second node of each tree is not built, and the last bucket has no rows.
    built = [(tree, node) for tree in range(2) for node in range(node_count) if node != 1] + [(1, node_count)]
    node_buckets, buckets = np.full((2, node_count + 1), -1, np.int32), np.zeros(len(built), BUCKET)
    for index, (tree, node) in enumerate(built):
        node_buckets[tree, node] = index
        buckets[index] = (len(built) - index, *((1, 1) if largest else (size * (tree + 1), 2 * size)), largest)

    lists, on_device = kernels.new_row_lists(nodes.size, len(built)), device.put(buckets)
    bucket_rows = device.put(np.full(len(built), 7))
    histograms = device.put(np.full((len(built) + 1, len(table.panel.cells), 2), 99))
    state = device.put(nodes.astype(np.int32)), device.put(gradients)
    kernels.list_rows(BucketedRows(*state, device.put(node_buckets), on_device), lists, bucket_rows)
    kernels.clear_histograms(on_device, table.panel, histograms)
    kernels.build_histograms(
        table.page(device), table.layout.placed(device.put), lists, on_device, table.panel, histograms
    )

    histograms = device.get(histograms)
    assert (histograms[0] == 99).all()
    assert device.get(bucket_rows).tolist() == [7 + np.sum(nodes[tree] == 2 * node) for tree, node in built]
    used = np.concatenate([table.cells(feature) for feature in range(len(table.bits))])
    for (tree, node), (slot, *scales, _) in list(zip(built, buckets.tolist(), strict=True))[:: 1 + len(built) // 20]:
        values = np.rint(gradients[tree].astype(float) * scales).astype(np.int64)
        expected = table.histogram(np.flatnonzero(nodes[tree] == 2 * node), values)
        np.testing.assert_array_equal(histograms[slot, used], expected[used])


def test_inner_histograms_are_the_sums_of_their_children(device):
    panel, random = Table([200] * 300, 1).panel, np.random.default_rng(9)
    before = random.integers(-(2**50), 2**50, (5, len(panel.cells) + 7, 2))
    histograms, rows = device.put(before.copy()), device.put(np.array([1, 20, 300, -1, -1]))
    device.kernels.add_histograms(device.put(np.array([[4, 0, 2], [3, 1, 4]], np.int32)), panel, histograms, rows)
    before[4, :-7], before[3, :-7] = before[[0, 2], :-7].sum(axis=0), before[:3, :-7].sum(axis=0)
    np.testing.assert_array_equal(device.get(histograms), before)
    assert device.get(rows).tolist() == [1, 20, 300, 321, 301]
