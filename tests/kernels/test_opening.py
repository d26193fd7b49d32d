"""`Kernels.open_level`, on hand-worked tables of two trees."""

import numpy as np
import pytest

from oocgbm_kernels.records import BUCKET, NODE_SEARCH, ROUTE, WRONG_SUMS, Opening, no_splits

TREES, NUMBERS, FEATURES = 2, 8, [3, 8, 20]
SPLIT_FIELDS = ["feature", "threshold", "missing_left", "left_gradient", "left_hessian", "left_rows"]
SPLIT_FIELDS += ["gradient", "hessian", "rows"]
SEARCH_FIELDS = ["gradient", "hessian", "slot", "sibling_slot", "parent_rows", "bucket"]
SEARCH_FIELDS += ["parent_mask", "mask", "is_root"]


def tables_with_roots():
    searches, buckets = np.zeros(7 * TREES, NODE_SEARCH), np.zeros(4 * TREES, BUCKET)
    searches[SEARCH_FIELDS][:TREES] = [(10, 100, 0, -1, 0, 0, 0, 50, 1), (-7, 90, 1, -1, 0, 1, 1, 51, 1)]
    searches["gradient_unit"][:TREES] = 0.5, 0.25
    buckets[:TREES] = [(0, 2, 4, 0), (1, 8, 16, 3)]
    node_buckets = np.full((TREES, NUMBERS), -1, np.int32)
    node_buckets[:, 0] = 0, 1
    feature_routes = np.array([(0, 0, 32, 8, 8, 0, -1, 0), (0, 1, 4, 4, 4, 0, 9, 0), (0, 1, 4, 16, 2, 0, 1, 0)], ROUTE)
    routes = np.zeros((TREES, NUMBERS), ROUTE)
    return Opening(searches, no_splits(7 * TREES), buckets, node_buckets, routes, np.array(FEATURES), feature_routes)


def opened(device, tables, depth, first_mask):
    on_device = Opening(*map(device.put, tables))
    device.kernels.open_level(on_device, depth, first_mask)
    pairs = zip(on_device, tables, strict=True)
    return Opening(*(np.frombuffer(bytearray(device.get(new)), old.dtype).reshape(old.shape) for new, old in pairs))


def test_the_smaller_child_is_built_and_the_larger_subtracts_it(device):
    tables = tables_with_roots()
    tables.splits[SPLIT_FIELDS][:2] = [(3, 5, 0, 4, 30, 3, 10, 100, 10), (8, 2, 1, -9, 80, 8, -7, 90, 9)]
    tables = opened(device, tables, 1, 20)
    assert tables.searches[SEARCH_FIELDS][2:6].tolist() == [
        (4, 30, 2, -1, 0, 0, 50, 20, 0),
        (6, 70, 0, 2, 10, 0, 50, 21, 0),
        (-9, 80, 1, 3, 9, 1, 51, 22, 0),
        (2, 10, 3, -1, 0, 1, 51, 23, 0),
    ]
    assert tables.searches["gradient_unit"][2:6].tolist() == [0.5, 0.5, 0.25, 0.25]
    assert tables.buckets[2:4].tolist() == [(2, 2, 4, 0), (3, 8, 16, 3)]
    assert tables.node_buckets[:, :3].tolist() == [[-1, 0, -1], [-1, -1, 1]]
    assert tables.routes[:, 0].tolist() == [(1, 0, 32, 8, 8, 5, -1, 0), (1, 1, 4, 4, 4, 2, 9, 0)]

    tables.splits[SPLIT_FIELDS][5] = (20, 0, 0, 1, 5, 2, 2, 10, 4)
    tables = opened(device, tables, 2, 40)
    assert tables.searches[SEARCH_FIELDS][12:].tolist() == [
        (1, 5, 7, -1, 0, 3, 23, 46, 0),
        (1, 5, 3, 7, 4, 3, 23, 47, 0),
    ]
    assert tables.buckets[4:].tolist() == [(4, 2, 4, 0), (5, 2, 4, 0), (6, 8, 16, 3), (7, 8, 16, 3)]
    assert np.argwhere(tables.node_buckets >= 0).tolist() == [[1, 5]]
    assert tables.node_buckets[1, 5] == 3
    assert tables.routes["left_child"][:, :3].tolist() == [[1, 0, 0], [1, 0, 5]]


@pytest.mark.parametrize(("threshold", "missing_left", "flipped"), [(8, 0, -1), (8, 1, 9), (9, 0, 9), (9, 1, -1)])
def test_the_bin_of_missing_values_is_flipped_if_the_threshold_would_misplace_it(
    device, threshold, missing_left, flipped
):
    tables = tables_with_roots()
    tables.splits[SPLIT_FIELDS][0] = (8, threshold, missing_left, 4, 30, 3, 10, 100, 10)
    assert opened(device, tables, 1, 20).routes["flipped_bin"][0, 0] == flipped


def test_no_rows_leave_a_node_without_a_split_or_with_a_faulty_histogram(device):
    tables = tables_with_roots()
    tables.splits[["feature", "kind"]][1] = (8, WRONG_SUMS)
    tables = opened(device, tables, 1, 20)
    assert not tables.routes["left_child"].any()
    assert (tables.node_buckets == -1).all()
    assert tables.searches[["slot", "sibling_slot"]][2:6].tolist() == [(0, -1), (0, -1), (1, -1), (1, -1)]
