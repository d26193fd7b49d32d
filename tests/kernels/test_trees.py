"""The kernels that send rows down trees, and total and add the leaves."""

import itertools

import numpy as np
import pytest

from kernel_samples import Table, assert_sums, sums_of
from oocgbm_kernels.records import (
    ROUTE,
    LeafTotals,
    Routes,
    TreeTables,
)


def random_routes(table, trees, random):
    """Trees of five splits, by threshold, with and without a missing bin, and by set. Also who goes left at each."""
    routes, sets, goes_left = np.zeros((trees, 15), ROUTE), [0], {}
    features = itertools.cycle([0, 37, 33, 31, 1, 35, 36, 5, 32, 34, 2])
    for tree, node in itertools.product(range(trees), (0, 1, 3, 4, 6)):
        feature = next(features)
        bins, last_bin, group = table.bins[feature], table.num_bins[feature] - 1, table.places[feature] // 256
        place = (group, table.strips[group].shape[1], table.places[feature] % 256, table.bits[feature])
        if (tree + node) % 3 == 0:
            chosen = np.unique(random.integers(0, last_bin + 1, last_bin // 2 + 1))
            routes[tree, node] = (2 * node + 1, *place, 7, -1, len(sets))
            goes_left[tree, node], sets = np.isin(bins, chosen), [*sets, len(chosen), *chosen]
        else:
            flipped_bin = last_bin if node % 2 else 0 if node == 4 else -1
            routes[tree, node] = (2 * node + 1, *place, last_bin // 2, flipped_bin, 0)
            goes_left[tree, node] = (bins <= last_bin // 2) ^ (bins == flipped_bin)
    return routes, np.array(sets, np.int32), goes_left


def descend(nodes, goes_left):
    for (tree, node), left in goes_left.items():
        nodes[tree] = np.where(nodes[tree] == node, 2 * node + 2 - left, nodes[tree])
    return nodes


ROUTED_BINS = [1000, 300] + [200] * 30 + [16, 9, 4, 3, 2, 2]


def test_rows_go_down_as_far_as_the_routes_reach(device):
    table, random = Table(ROUTED_BINS, 70_001), np.random.default_rng(2)
    routes, sets, goes_left = random_routes(table, 2, random)
    nodes = random.integers(0, 6, (2, table.rows)).astype(np.int32)
    expected = 2 * descend(nodes >> 1, goes_left) + (nodes & 1)
    moved, sums = device.put(nodes), sums_of(device, nodes)
    device.kernels.route_rows(table.page(device), Routes(device.put(routes), device.put(sets)), moved, sums)
    assert_sums(device, sums, moved)
    np.testing.assert_array_equal(device.get(moved), expected)


def test_finished_trees_add_their_leaves_in_order(device):
    table, random = Table(ROUTED_BINS, 9_001), np.random.default_rng(12)
    routes, sets, goes_left = random_routes(table, 6, random)
    values, before = (
        random.normal(size=(6, 15)) * 10.0 ** random.integers(-9, 9, (6, 1)),
        random.normal(size=(2, 9_010)),
    )
    expected, leaves = before.copy(), descend(np.zeros((6, table.rows), int), goes_left)
    for tree in range(6):
        expected[tree % 2, 4:-5] += values[tree, leaves[tree]]
    roots = 15 * np.arange(6, dtype=np.int32)
    routes["left_child"] += roots[:, None] * (routes["left_child"] > 0)
    scores, tables = device.put(before), Routes(device.put(routes.reshape(-1)), device.put(sets))
    sums = sums_of(device, before)
    trees = TreeTables(tables, device.put(roots.reshape(3, 2)), device.put(values.reshape(-1)))
    device.kernels.add_trees(table.page(device), trees, scores, 4, sums)
    assert_sums(device, sums, scores)
    np.testing.assert_array_equal(device.get(scores), expected)


@pytest.mark.parametrize("leaves", [1, 31, 2444, 2457, 5000])
def test_leaf_totals_and_score_updates(device, leaves):
    random, rows = np.random.default_rng(8), 100_001
    nodes = random.integers(0, 4 * leaves, (2, rows)).astype(np.int32)
    gradients = random.normal(size=(2, rows, 2)).astype(np.float32)
    node_leaves = random.integers(0, leaves, (2, 2 * leaves)).astype(np.int32)
    scales = np.array([[2.0**40, 2.0**10], [2.0**31, 2.0**42]], np.float32)
    totals = device.put(np.ones((2, leaves, 3), np.int64))
    spent = sums_of(device, gradients) if leaves > 1 else None
    by_leaf = LeafTotals(device.put(node_leaves), device.put(scales), totals)
    device.kernels.sum_leaves(device.put(nodes), device.put(gradients), by_leaf, spent)
    assert spent is None or not device.get(spent).any()
    expected = np.ones((2, leaves, 3), np.int64)
    for tree in range(2):
        terms = np.column_stack([np.rint(gradients[tree].astype(float) * scales[tree]), np.ones(rows)]).astype(np.int64)
        in_bag = nodes[tree] % 2 == 0
        np.add.at(expected[tree], node_leaves[tree, nodes[tree, in_bag] // 2], terms[in_bag])
    np.testing.assert_array_equal(device.get(totals), expected)

    values, before = random.normal(size=(2, 2 * leaves)), random.normal(size=(2, rows))
    scores, spent, sums = device.put(before.copy()), sums_of(device, nodes), sums_of(device, before)
    device.kernels.add_leaf_values(device.put(nodes), device.put(values), scores, spent, sums)
    assert not device.get(spent).any()
    assert_sums(device, sums, scores)
    np.testing.assert_array_equal(device.get(scores), before + np.take_along_axis(values, nodes // 2, axis=1))
