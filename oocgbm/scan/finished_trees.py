"""Finished trees in terms of a store's bins, to add to the scores of rows that they were not grown on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.model import Model, Tree
from oocgbm.model.forest import Forest
from oocgbm.model.on_bins import own_forest_on_bins
from oocgbm.model.tree import members_of
from oocgbm.scan.routing import JUNCTION, Junctions, RouteStep
from oocgbm.streaming.bins import BinPage
from oocgbm.trees.nodes import NO_SETS, Round
from oocgbm_kernels import Device
from oocgbm_kernels.forest_records import CATEGORY_RULE, LEFT, MISSING, RIGHT, ZERO_RULE
from oocgbm_kernels.records import Buffer, TreeTables
from oocgbm_storage import MISSING_NAN, FeatureTable

# A table of this many nodes is small beside any budget.
_NODES_AT_ONCE = 4096


class FinishedTrees(NamedTuple):
    """The finished trees of some rounds, with thresholds as bins and all their nodes numbered in one sequence."""

    junctions: Junctions
    roots: np.ndarray
    """The node at the root of each tree, as int32 [rounds, trees of a round]."""
    values: np.ndarray
    """For each node, the float64 that a row which ends there adds to its score."""

    @classmethod
    def of_round(cls, done: Round) -> "FinishedTrees":
        (trees, nodes), tables, sets = done.node_values.shape, [], NO_SETS
        for grown in done.batches:
            table, own_sets = Junctions.of(grown.nodes, np.concatenate(grown.inner))
            first_nodes = (table["line"] + grown.nodes.batch.trees.start) * nodes
            table["number"] += first_nodes
            table["left_child"] += first_nodes
            table["left_set"][table["left_set"] > 0] += len(sets) - 1
            table["line"], sets = 0, np.concatenate([sets, own_sets[1:]])
            tables.append(table.view(np.int32))
        junctions = Junctions(np.concatenate(tables).view(JUNCTION), sets)
        return cls(junctions, nodes * np.arange(trees, dtype=np.int32)[None], done.node_values.reshape(-1))

    def add_to(
        self, scores: Buffer, sums: Buffer, page: BinPage, first_row: int, step: RouteStep, device: Device
    ) -> None:
        """Add the trees to the scores of `page`'s rows, which start at `first_row` in `scores`.

        `sums` are the word sums of `scores`, and are updated. `step` holds the trees' splits, laid out for `page`.
        """
        tables = TreeTables(step.placed(device), device.put(self.roots), device.put(self.values))
        page.add_trees(tables, scores, first_row, sums)


def features_of(trees: Sequence[FinishedTrees]) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0, np.int64), *(some.junctions.features for some in trees)]))


def trees_of_rounds(rounds: Sequence[Sequence[Tree]], features: FeatureTable) -> list[FinishedTrees]:
    """Convert a model's trees, listed by round, to split on the bins of `features`, on which they were trained."""
    if not rounds:
        return []
    lines = len(rounds[0])
    model = Model([tree for trees in rounds for tree in trees], trees_per_round=lines)
    forest = own_forest_on_bins(model, features)
    return [_of_forest(forest, trees, lines, features) for trees in _cut_rounds(forest, lines)]


def _cut_rounds(forest: Forest, lines: int) -> Iterator[range]:
    first, trees = 0, len(forest.roots)
    for stop in range(lines, trees + 1, lines):
        if stop == trees or 2 * (forest.first_splits[stop] - forest.first_splits[first]) >= _NODES_AT_ONCE:
            yield range(first, stop)
            first = stop


def _of_forest(forest: Forest, trees: range, lines: int, features: FeatureTable) -> FinishedTrees:
    """Convert `forest`'s `trees`; a round has `lines` of them. Roots are numbered first, then children in pairs."""
    first, stop = forest.first_splits[trees.start], forest.first_splits[trees.stop]
    splits = forest.splits[first:stop]
    children, feature = splits["children"], splits["column"].astype(np.int64)
    contents = np.concatenate([forest.roots[trees.start : trees.stop], children[:, [LEFT, RIGHT]].reshape(-1)])
    is_leaf = contents < 0
    values, parents = np.zeros(len(contents)), np.empty(len(splits), np.int64)
    values[is_leaf] = forest.leaf_values[~contents[is_leaf]]
    parents[contents[~is_leaf] - first] = np.flatnonzero(~is_leaf)

    thresholds, missing_left = splits["threshold"].astype(np.int64), children[:, MISSING] == children[:, LEFT]
    table, sets = np.zeros(len(splits), JUNCTION), [0]
    for index in np.flatnonzero(np.isin(splits["rule"], (CATEGORY_RULE, ZERO_RULE))).tolist():
        if splits["rule"][index] == CATEGORY_RULE:
            bins = members_of(forest.set_starts, forest.set_words, thresholds[index])
        else:
            goes_left = np.arange(features.num_bins[feature[index]]) <= thresholds[index]
            goes_left[splits["zero"][index]] = missing_left[index]
            goes_left[-1] |= missing_left[index] and features.missing[feature[index]] == MISSING_NAN
            bins = np.flatnonzero(goes_left)
        table["left_set"][index], members = len(sets), sorted(bins.tolist()) or [-1]
        sets += [len(members), *members]
    table["number"], table["left_child"] = parents, len(trees) + 2 * np.arange(len(splits))
    table["feature"], table["threshold"], table["missing_left"] = feature, thresholds, missing_left
    junctions = Junctions(table, np.array(sets, np.int32))
    return FinishedTrees(junctions, np.arange(len(trees), dtype=np.int32).reshape(-1, lines), values)
