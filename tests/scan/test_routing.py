"""The router: which pages it asks for, and where a handful of rows end up."""

from types import SimpleNamespace

import numpy as np
import pytest

from oocgbm.scan.routing import JUNCTION, Junctions, Router
from oocgbm.streaming.places import Places
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_storage import MISSING_NONE
from tiny_engine import nodes_of_rows, scanner_and_batch

NAN = np.nan


def split(number, left_child, feature, threshold=0, missing_left=0, left_set=0, stage=0):
    return 0, number, left_child, stage, feature, threshold, missing_left, left_set


def junctions(*splits, sets=(0,)):
    return Junctions(np.array(list(splits), JUNCTION), np.array(sets, np.int32))


def route(columns, parents, device_type, **settings):
    with scanner_and_batch(columns, range(len(columns[0])), device_type=device_type, **settings) as (scanner, batch):
        rows, router = scanner.rows, scanner.router
        rows.start_trees(batch)
        steps = router.steps(parents(rows.features), (1, 7))
        with router.pages(steps, [0]) as pages:
            router.apply(steps, pages, rows.state["nodes"].load(0), rows.state["nodes"].sums(0))
        rows.verify()
        return nodes_of_rows(scanner)


@pytest.mark.parametrize(("missing_left", "expected"), [(0, [1, 1, 2, 2, 2]), (1, [1, 1, 2, 2, 1])])
def test_bins_up_to_the_threshold_go_left_and_missing_values_where_the_split_says(device_type, missing_left, expected):
    def parents(features):
        return junctions(split(0, 1, feature=0, threshold=1, missing_left=missing_left))

    assert route([[0, 1, 2, 3, NAN]], parents, device_type) == expected


def test_only_the_listed_categories_go_left(device_type):
    def parents(features):
        bins = sorted(1 + features.categories[0].index(category) for category in (3, 9))
        return junctions(split(0, 1, feature=0, left_set=1), sets=[0, 2, *bins])

    assert route([[3, 5, 9, 7, NAN, 3]], parents, device_type, categorical_feature="0") == [1, 2, 1, 2, 2, 1]


def test_rows_pass_through_nested_splits_and_stay_in_a_node_without_one(device_type):
    def parents(features):
        return junctions(split(3, 5, feature=2, stage=2), split(2, 3, feature=1, stage=1), split(0, 1, feature=0))

    columns = [[0, 0, 1, 1, 1, 1], [0, 1, 0, 0, 1, 1], [1, 0, 0, 1, 0, 1]]
    assert route(columns, parents, device_type) == [1, 1, 5, 6, 4, 4]


def router_with_a_feature_in_each_group(page_groups):
    """Feature f has 4 bits, from bit 8 f of group f on."""
    features = SimpleNamespace(bits=np.full(4, 4), nan_bins=np.zeros(4, int), missing=np.full(4, MISSING_NONE))
    places = Places(np.arange(4), np.array([0, 256 + 8, 512 + 16, 768 + 24]), np.array([32, 32, 32, 4]))
    pages = SimpleNamespace(places=places, page_groups=page_groups)
    return Router(None, features, SimpleNamespace(places=places, narrowed=lambda _: pages), spans=2)


def routes_of(step):
    table = step.placed(CpuDevice()).table[0][["left_child", "strip", "width", "bit_offset", "bits", "threshold"]]
    return {node: route for node, route in enumerate(table.tolist()) if route[0]}


def test_the_splits_of_one_level_share_pages_in_the_order_of_their_groups():
    level = junctions(*(split(3 + index, 7 + 2 * index, feature, 5) for index, feature in enumerate([3, 0, 2, 0])))
    first, second = router_with_a_feature_in_each_group(2).steps(level, (1, 15))
    assert (first.groups.tolist(), second.groups.tolist()) == ([0, 2], [3])
    assert routes_of(first) == {4: (9, 0, 32, 0, 4, 5), 5: (11, 1, 32, 16, 4, 5), 6: (13, 0, 32, 0, 4, 5)}
    assert routes_of(second) == {3: (7, 0, 4, 24, 4, 5)}


def test_a_parents_page_comes_before_its_childs_even_if_a_group_is_then_read_twice():
    nested = junctions(split(3, 5, feature=2, stage=2), split(1, 3, feature=0, stage=1), split(0, 1, feature=2))
    steps = router_with_a_feature_in_each_group(1).steps(nested, (1, 7))
    assert [(step.groups.tolist(), list(routes_of(step))) for step in steps] == [([2], [0]), ([0], [1]), ([2], [3])]
