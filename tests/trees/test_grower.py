"""The grower against a finder that answers from a table, so that each expected tree can be worked out by hand."""

import numpy as np
import pytest

from oocgbm.params import Params
from oocgbm.trees.batch import TreeBatch, TreeSpec
from oocgbm.trees.fixed_point import Scale, TreeScales
from oocgbm.trees.grower import grow_trees
from oocgbm.trees.node_rules import Constraints, NodeRules
from oocgbm.trees.nodes import UNSEARCHED
from oocgbm.trees.settings import TreeSettings
from oocgbm_kernels.records import Bag

# The gain of each node's best split, by its path from the root. The other nodes have no split.
GAINS = {"": 100, "L": 10, "R": 50, "LL": 9, "LR": 70, "RL": 20, "RR": 5, "RLL": 30}


class TableFinder:
    """Every split is on the feature that `features` gives, or on 0. It sends 30 of 40 rows left, with gradient -60."""

    def __init__(self, gains, features=None):
        self._gains, self._features = gains, features or {}
        self.paths, self.scans = {}, []

    def search_roots(self, roots):
        for root in roots:
            root.totals, self.paths[root] = (-40, 40), ""
        return self._search(roots)

    def search_children(self, parents):
        for parent in parents:
            self.paths |= {child: self.paths[parent] + side for child, side in zip(parent.children, "LR", strict=True)}
        return self._search([child for parent in parents for child in parent.children])

    def _search(self, nodes):
        paths = [self.paths[node] for node in nodes]
        self.scans.append(paths)
        sums = {"left_gradient": -60, "left_hessian": 30, "left_rows": 30, "gradient": -40, "hessian": 40, "rows": 40}
        return [
            UNSEARCHED._replace(gain=self._gains[path], feature=self._features.get(path, 0), **sums)
            if path in self._gains
            else UNSEARCHED
            for path in paths
        ]


def grow(finder, *settings, directions=(0, 0)):
    constraints, scales = Constraints(np.array(directions, np.int8)), TreeScales(Scale(1, 1), Scale(1, 1))
    settings = [TreeSettings.from_params(Params.parse(own), rows=1000) for own in settings]
    specs = [TreeSpec(own, scales, np.arange(2), Bag(), NodeRules(own, constraints, 0)) for own in settings]
    return grow_trees(finder, TreeBatch(range(len(specs)), specs, constraints))


def paths_of(nodes, tree):
    paths = {tree.nodes[0]: ""}
    for node in tree.nodes:
        paths |= {child: paths[node] + side for child, side in zip(node.children, "LR", strict=False)}
    return [paths[node] for node in nodes]


@pytest.mark.parametrize(
    ("settings", "splits", "leaves"),
    [
        ({"num_leaves": 2}, [""], ["L", "R"]),
        # LR has the second highest gain, but lies below L, which has not been split yet.
        ({"num_leaves": 5}, ["", "R", "RL", "RLL"], ["L", "RLLL", "RR", "RLR", "RLLR"]),
        ({"num_leaves": 7}, ["", "R", "RL", "RLL", "L", "LR"], ["LL", "RLLL", "RR", "RLR", "RLLR", "LRL", "LRR"]),
        ({"num_leaves": 7, "max_depth": 2}, ["", "R", "L"], ["LL", "RL", "RR", "LR"]),
    ],
)
def test_the_best_leaf_is_split_first_and_a_left_child_keeps_its_parents_number(settings, splits, leaves):
    (tree,) = grow(TableFinder(GAINS), settings)
    assert (paths_of(tree.splits, tree), paths_of(tree.leaves, tree)) == (splits, leaves)


def test_one_scan_searches_a_whole_level_and_skips_nodes_that_cannot_be_split_in_turn():
    (tree,) = grow(finder := TableFinder(GAINS), {"num_leaves": 5})
    # After the third scan, the order is the root, R, RL and L. The fourth finds that RLL beats L, for the last split.
    assert finder.scans == [[""], ["L", "R"], ["RL", "RR", "LL", "LR"], ["RLL", "RLR"]]
    assert paths_of(tree.unapplied, tree) == ["RLL"]
    # The rows of L were sent on to LL and LR, which lost. They still belong to leaf 0.
    leaf_of = dict(zip(paths_of(tree.nodes, tree), tree.leaf_of_each_node, strict=True))
    assert [leaf_of[path] for path in ("LL", "LR", "RLLL", "RR", "RLR", "RLLR")] == [0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize(("features", "second"), [({"L": 1}, "R"), ({"R": 1}, "L"), ({}, "L")])
def test_a_tie_goes_to_the_lower_feature_and_then_to_the_lower_leaf(features, second):
    (tree,) = grow(TableFinder({"": 9, "L": 4, "R": 4}, features), {"num_leaves": 3})
    assert paths_of(tree.splits, tree) == ["", second]


def test_a_root_without_a_split_is_the_only_leaf():
    (tree,) = grow(finder := TableFinder({}), {"num_leaves": 31})
    assert (tree.splits, tree.leaves, finder.scans) == ([], tree.nodes, [[""]])


def test_trees_with_their_own_limits_share_the_scans():
    small, large = grow(finder := TableFinder(GAINS), {"num_leaves": 3}, {"num_leaves": 5})
    assert (paths_of(small.splits, small), paths_of(large.splits, large)) == (["", "R"], ["", "R", "RL", "RLL"])
    assert list(map(len, finder.scans)) == [2, 4, 4, 2]


def test_children_get_their_totals_and_smoothed_values():
    (tree,) = grow(TableFinder({"": 1}), {"num_leaves": 2, "path_smooth": 10})
    root, left, right = tree.nodes
    assert (left.totals, right.totals) == ((-60, 30), (20, 10))
    # Unsmoothed, the values are 1, 2 and -2. The left child weighs 30 / 10 against its parent's 1, and the right 1.
    assert [root.output, left.output, right.output] == pytest.approx([1, (3 * 2 + 1) / 4, (-2 + 1) / 2])


def test_a_monotone_split_bounds_each_side_at_the_middle_of_their_values():
    (tree,) = grow(
        TableFinder({"": 1}), {"num_leaves": 2, "monotone_constraints": [-1, 0], "lambda_l2": 10}, directions=(-1, 0)
    )
    # The values are 60 / 40 and -20 / 20, and the feature must not raise the prediction.
    assert [leaf.limits[:2] for leaf in tree.leaves] == [pytest.approx((0.25, np.inf)), pytest.approx((-np.inf, 0.25))]
