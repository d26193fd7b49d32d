"""A model's splits restated in a store's bins, worked by hand."""

import numpy as np
import pytest

from oocgbm import InputError
from oocgbm.model import Model, Tree
from oocgbm.model.on_bins import own_forest_on_bins
from oocgbm.model.tree import CATEGORICAL, DEFAULT_LEFT, MISSING_SHIFT, join_sets, members_of
from oocgbm.prediction.walker import Walker
from oocgbm_storage import MISSING_NAN, MISSING_NONE, FeatureTable

X, SHOP, COLOUR, Z = range(4)
# The bins of x are up to -1, up to 2.5, above, and NaN. Those of z are up to 2.5 and above, and z has no NaN bin.
# Categories start at bin 1. A shop's code is its number, and a colour's is its place in the list.
FEATURES = FeatureTable.create(
    ["x", "shop", "colour", "z"],
    edges=[-1, 2.5, np.inf, 2.5, np.inf],
    edge_offsets=[0, 3, 3, 3, 5],
    missing=[MISSING_NAN, MISSING_NAN, MISSING_NAN, MISSING_NONE],
    minimum=[-5, 0, 0, 0],
    maximum=[5, 0, 0, 5],
    most_frequent_bin=[0] * 4,
    split_support=[1] * 4,
    categories={SHOP: [40, 7, 33], COLOUR: ["red", "blue"]},
)
NAN_LEFT, NAN_RIGHT = MISSING_NAN << MISSING_SHIFT | DEFAULT_LEFT, MISSING_NAN << MISSING_SHIFT


def stump(feature, threshold=0.0, decision=CATEGORICAL, codes=None):
    """A tree of one split, which gives 0 on the left and 1 on the right."""
    splits = [np.array([value]) for value in (feature, 1.0, threshold, decision, ~0, ~1)]
    tree = Tree(*splits, np.arange(2.0), np.ones(2), np.ones(2, int), np.zeros(1), np.ones(1), np.array([2]))
    if codes is not None:
        tree.cat_boundaries, tree.cat_threshold = join_sets([np.array(codes)])
    return tree


def on_bins(*trees):
    model = Model.for_features(FEATURES, objective="regression")
    model.trees = list(trees)
    return own_forest_on_bins(model, FEATURES)


def sides(forest, tree, bins):
    """The side that the tree sends each of the first `bins` bins to: 0 for left and 1 for right."""
    table, leaves = np.arange(bins, dtype=np.uint16).repeat(4).reshape(-1, 4), np.empty((bins, len(forest.roots)), "i4")
    Walker(1).walk(forest, table, range(len(forest.roots)), leaves.T)
    return leaves[:, tree].tolist()


def test_a_threshold_becomes_the_bin_that_it_ends_and_the_nan_bin_takes_the_default_side():
    forest = on_bins(stump(X, -1.0, NAN_LEFT), stump(X, 2.5, NAN_RIGHT), stump(Z, 2.5, 0))
    assert forest.splits[["threshold", "largest", "zero"]].tolist() == [(0, 2, 1), (1, 2, 1), (0, 1, 0)]
    assert [sides(forest, 0, 4), sides(forest, 1, 4), sides(forest, 2, 2)] == [[0, 1, 1, 0], [0, 0, 1, 1], [0, 1]]


def test_the_codes_of_categories_become_their_bins():
    forest = on_bins(stump(SHOP, codes=[33, 40]), stump(X, 2.5, NAN_LEFT), stump(COLOUR, codes=[1]))
    assert forest.splits["threshold"].tolist() == [0, 1, 1]  # the first set, a bin, and the second set
    assert [members_of(forest.set_starts, forest.set_words, index).tolist() for index in (0, 1)] == [[1, 3], [2]]
    assert [sides(forest, 0, 4), sides(forest, 2, 3)] == [[1, 0, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (stump(X, 2.0, NAN_LEFT), "feature 0, its threshold 2.0 is not a bin edge"),
        (stump(SHOP, 2.5, 0), "feature 1, it has a threshold, but the store has categories"),
        (stump(Z, 2.5, NAN_RIGHT), "feature 3, it parts missing values from zero"),
    ],
)
def test_a_split_that_the_bins_cannot_make_is_refused(tree, message):
    with pytest.raises(InputError, match=message):
        on_bins(tree)
