"""The grower against a finder that answers from a table, so that each expected tree can be worked out by hand."""

import itertools

import numpy as np
import pytest

from oocgbm.params import Params
from oocgbm.trees.batch import TreeBatch, TreeSpec
from oocgbm.trees.constraints import Constraints
from oocgbm.trees.fixed_point import Scale, TreeScales
from oocgbm.trees.grower import grow_trees
from oocgbm.trees.nodes import Found
from oocgbm.trees.settings import TreeSettings
from oocgbm_kernels.records import Bag, no_splits

# The gain of each node's best split, by its path from the root. The other nodes have no split.
GAINS = {"": 100, "L": 10, "R": 50, "LL": 9, "LR": 70, "RL": 20, "RR": 5, "RLL": 30}


class TableFinder:
    """Every split is on the feature that `features` gives, or on 0. It sends 30 of 40 rows left, with gradient -60."""

    def __init__(self, gains, features=None):
        self._gains, self._features = gains, features or {}
        self.scans = []

    def search_roots(self, nodes):
        nodes.searches[["gradient", "hessian"]][: nodes.count] = (-40, 40)
        return self.search_children(nodes, None)

    def search_children(self, nodes, parents):
        paths, splits = paths_of(nodes.newest, nodes), no_splits(len(nodes.newest))
        self.scans.append(paths)
        sums = {"left_gradient": -60, "left_hessian": 30, "left_rows": 30, "gradient": -40, "hessian": 40, "rows": 40}
        for split, path in zip(splits, paths, strict=True):
            if path in self._gains:
                for name, value in (sums | {"gain": self._gains[path], "feature": self._features.get(path, 0)}).items():
                    split[name] = value
        return Found(splits)


def grow(finder, *settings, directions=(0, 0)):
    constraints, scales = Constraints(np.array(directions, np.int8)), TreeScales(Scale(1, 1), Scale(1, 1))
    settings = [TreeSettings.from_params(Params.parse(own), rows=1000) for own in settings]
    specs = [TreeSpec(own, scales, np.arange(2), Bag(), 0) for own in settings]
    return grow_trees(finder, TreeBatch(range(len(specs)), specs, constraints))


def paths_of(chosen, nodes):
    paths = []
    for node, parent in enumerate(nodes.links["parent"][: nodes.count]):
        paths.append("" if parent < 0 else paths[parent] + "LR"[node - nodes.links["left"][parent]])
    return [paths[node] for node in chosen]


def shape_of(grown, tree=0):
    return paths_of(grown.inner[tree], grown.nodes), paths_of(grown.leaves[tree], grown.nodes)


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
    assert shape_of(grow(TableFinder(GAINS), settings)) == (splits, leaves)


def test_one_scan_searches_a_whole_level_and_skips_nodes_that_cannot_be_split_in_turn():
    grown = grow(finder := TableFinder(GAINS), {"num_leaves": 5})
    # After the third scan, the order is the root, R, RL and L. The fourth finds that RLL beats L, for the last split.
    assert finder.scans == [[""], ["L", "R"], ["LL", "LR", "RL", "RR"], ["RLL", "RLR"]]
    assert paths_of(grown.unapplied, grown.nodes) == ["RLL"]
    # The rows of L were sent on to LL and LR, which lost. They still belong to leaf 0.
    leaf_of = dict(zip(paths_of(range(grown.nodes.count), grown.nodes), grown.node_leaves[0], strict=True))
    assert [leaf_of[path] for path in ("LL", "LR", "RLLL", "RR", "RLR", "RLLR")] == [0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize(("features", "second"), [({"L": 1}, "R"), ({"R": 1}, "L"), ({}, "L")])
def test_a_tie_goes_to_the_lower_feature_and_then_to_the_lower_leaf(features, second):
    grown = grow(TableFinder({"": 9, "L": 4, "R": 4}, features), {"num_leaves": 3})
    assert shape_of(grown)[0] == ["", second]


def test_a_root_without_a_split_is_the_only_leaf():
    grown = grow(finder := TableFinder({}), {"num_leaves": 31})
    assert (shape_of(grown), finder.scans) == (([], [""]), [[""]])


def test_trees_with_their_own_limits_share_the_scans():
    grown = grow(finder := TableFinder(GAINS), {"num_leaves": 3}, {"num_leaves": 5})
    assert (shape_of(grown, 0)[0], shape_of(grown, 1)[0]) == (["", "R"], ["", "R", "RL", "RLL"])
    assert list(map(len, finder.scans)) == [2, 4, 4, 2]


@pytest.mark.parametrize("leaves", [3, 10, 100, 700])
def test_random_gains_with_ties_give_the_tree_of_splitting_one_leaf_at_a_time(leaves, monkeypatch):
    monkeypatch.setattr("oocgbm.trees.nodes._MOST_FIRST_NODES", 4)
    random = np.random.default_rng(leaves)
    paths = ["".join(sides) for depth in range(11) for sides in itertools.product("LR", repeat=depth)]
    gains = {path: int(random.integers(1, 30)) for path in paths if len(path) < 3 or random.random() < 0.95}
    features = {path: int(random.integers(2)) for path in paths}
    inner, ends = [], [""]
    while len(ends) < leaves and (open_ends := [leaf for leaf, path in enumerate(ends) if path in gains]):
        leaf = min(open_ends, key=lambda leaf: (-gains[ends[leaf]], features[ends[leaf]], leaf))
        inner.append(path := ends[leaf])
        ends[leaf] = path + "L"
        ends.append(path + "R")
    assert len(ends) == leaves
    assert shape_of(grow(TableFinder(gains, features), {"num_leaves": leaves})) == (inner, ends)


def test_children_get_their_totals_and_smoothed_values():
    searches = grow(TableFinder({"": 1}), {"num_leaves": 2, "path_smooth": 10}).nodes.searches
    assert searches[["gradient", "hessian"]][1:3].tolist() == [(-60, 30), (20, 10)]
    # Unsmoothed, the values are 1, 2 and -2. The left child weighs 30 / 10 against its parent's 1, and the right 1.
    assert searches["output"][:3] == pytest.approx([1, (3 * 2 + 1) / 4, (-2 + 1) / 2])


def test_a_monotone_split_bounds_each_side_at_the_middle_of_their_values():
    grown = grow(
        TableFinder({"": 1}), {"num_leaves": 2, "monotone_constraints": [-1, 0], "lambda_l2": 10}, directions=(-1, 0)
    )
    # The values are 60 / 40 and -20 / 20, and the feature must not raise the prediction.
    bounds = grown.nodes.searches[["lower", "upper"]][grown.leaves[0]].tolist()
    assert bounds == [pytest.approx((0.25, np.inf)), pytest.approx((-np.inf, 0.25))]
