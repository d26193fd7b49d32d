"""The nodes of a batch's trees, as tables with a line for each node, so that no Python runs for each of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.node_rules import ANY_HASH, NodeRules
from oocgbm_kernels.cpu.gains import clipped, plain_output, smoothed_output
from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import (
    HIGHEST_CATEGORIES,
    LOWEST_CATEGORIES,
    NO_SPLIT,
    NODE_SEARCH,
    ONE_CATEGORY,
    SPLIT,
    record,
    repeated,
)
from oocgbm_kernels.rules import EPSILON

# A LINK is one node's place in its tree.
LINK = record(
    line="i4",  # The node's tree has this index in the batch.
    number="i4",  # Row state knows the node by this index in its tree. The root is 0.
    depth="i4",
    parent="i4",  # A root has -1.
    left="i4",  # The right child is the next node. This is 0 until the rows are about to be sent to the children.
    left_set="i4",  # A split on categories sends left the bins at this index of `Nodes.sets`. Other splits have 0.
    is_searched="i4",
    place="i4",  # In the finished tree, inner node i has i here. Leaf i and the nodes below it have ~i.
    threshold_seed="u8",  # With `feature_key`, this is a hash of the path to the node.
)

NO_SETS = np.zeros(1, np.int32)

_BLANK_SEARCH = np.zeros(1, NODE_SEARCH)
_BLANK_SEARCH[["lower", "upper", "monotone_factor"]] = (-np.inf, np.inf, 1)
_BLANK_SEARCH[["sibling_slot", "allowed_mask", "feature_limit"]] = (-1, -1, ANY_HASH)
_BLANKS = (np.zeros(1, LINK), _BLANK_SEARCH, NO_SPLIT)

# Trees with many leaves start with less room than they may need, since few of them fill it.
_MOST_FIRST_NODES = 1 << 12


class Found(NamedTuple):
    """The best splits of some nodes."""

    splits: np.ndarray
    """A SPLIT record for each node. Its sums of gradients and hessians are scaled by `Scale.histogram`."""
    categories: np.ndarray | None = None
    """The bins sent left by each split on several categories, in any order, as int32 [nodes, bins]."""

    @classmethod
    def joined(cls, parts: Sequence["Found"]) -> "Found":
        if len(parts) == 1:
            return parts[0]
        splits = np.concatenate([part.splits.view(np.uint8) for part in parts]).view(SPLIT)
        width = max(0 if part.categories is None else part.categories.shape[1] for part in parts)
        categories, first = np.zeros((len(splits), width), np.int32), 0
        for part in parts:
            if part.categories is not None:
                categories[first : first + len(part.splits), : part.categories.shape[1]] = part.categories
            first += len(part.splits)
        return cls(splits, categories if width else None)

    def take(self, chosen: np.ndarray) -> "Found":
        return Found(self.splits.take(chosen), None if self.categories is None else self.categories[chosen])


class Nodes:
    """The nodes of a batch's trees. A node is an index into `links`, `searches` and `splits`.

    Node i is the root of the batch's tree i, and children come after their parents. The tables have spare room beyond
    `count`, and are replaced when they grow.
    """

    def __init__(self, batch: TreeBatch, draws: bool = True) -> None:
        """Make the roots. Without `draws`, no node's features or thresholds are drawn at random."""
        self.batch, self.count = batch, len(batch.trees)
        room = self.count + min(3 * batch.total_leaves, _MOST_FIRST_NODES)
        self.links, self.searches, self.splits = (repeated(blank, room) for blank in _BLANKS)
        self.sizes = np.ones(self.count, np.int32)
        """How many node numbers each tree has taken."""
        self.widest = 1
        """The largest of `sizes`."""
        self.full_levels = 1
        """In this many levels from the roots down, the children of number n have the numbers 2n + 1 and 2n + 2."""
        self.sets = NO_SETS
        """The bins that splits on categories send left, in the form of `Routes.sets`."""
        self.newest = range(self.count)
        """The nodes that were added last."""
        self.forced_gains: dict[int, float] = {}
        """The true gain of each node whose split is forced. Until its tree is grown, `splits` has a far higher one."""
        _make_roots(self.links, self.searches, batch.table)
        self.rules = NodeRules(batch, draws)
        self.rules.of_roots(self.searches[: self.count], self.links[: self.count])

    def number_fully(self, levels: int) -> None:
        """Set `full_levels`, before any children are added. The numbers of the nodes that those lack stay unused."""
        self.full_levels, self.widest = levels, 2**levels - 1
        self.sizes.fill(self.widest)

    def add_children(self, parents: np.ndarray, outputs: np.ndarray | None = None, are_searched: bool = True) -> None:
        """Add two children to each of `parents`, which have splits. `outputs` gives the children's values, if known.

        Children that `are_searched` get the limits of `NodeRules`, and must all be of one depth.
        """
        self.newest = new = range(self.count, self.count + 2 * len(parents))
        if new.stop > len(self.links):
            self.links, self.searches, self.splits = (
                np.concatenate([table.view(np.uint8), repeated(blank, new.stop).view(np.uint8)]).view(blank.dtype)
                for table, blank in zip((self.links, self.searches, self.splits), _BLANKS, strict=True)
            )
        batch, self.count = self.batch, new.stop
        self.widest = _link_children(
            self.links, self.searches, self.splits, self.sizes, parents, new.start, self.full_levels
        )
        if outputs is not None:
            self.searches["output"][new.start : new.stop] = outputs
        if batch.needs_outputs:
            tables = (self.links, self.searches, self.splits, batch.rule_table, batch.constraints.directions)
            _value_children(*tables, parents, outputs is None)
        if are_searched and self.rules.is_needed:
            children = (self.searches[new.start : new.stop], self.links[new.start : new.stop])
            self.rules.of_children(*children, self.splits["feature"][parents])

    def record(self, found: Found) -> None:
        """Take `found` as the best splits of the `newest` nodes."""
        _record(self.links, self.splits, found.splits, self.newest.start)
        if found.categories is not None:
            self.set_categories(np.asarray(self.newest), *_left_bins(found.splits, found.categories))

    def set_categories(self, nodes: np.ndarray, counts: np.ndarray, bins: np.ndarray) -> None:
        """Have the split of `nodes[i]` send left the next `counts[i]` of `bins`, which ascend. 0 means a threshold."""
        has_set = counts > 0
        starts = (counts.cumsum() - counts)[has_set]
        self.links["left_set"][nodes[has_set]] = len(self.sets) + starts + np.arange(len(starts))
        self.sets = np.concatenate([self.sets, np.insert(bins, starts, counts[has_set])], dtype=np.int32)

    def categories_of(self, node: int) -> np.ndarray:
        """Return the ascending bins that the split of `node` sends left, or none if it has a threshold."""
        start = self.links["left_set"][node]
        return self.sets[start + 1 :][: self.sets[start]]

    def levels(self) -> list[np.ndarray]:
        """Return the nodes of each depth, from the roots down."""
        depths = self.links["depth"][: self.count]
        return np.split(depths.argsort(kind="stable"), np.bincount(depths).cumsum()[:-1])


class GrownTrees(NamedTuple):
    """A batch's trees, whose shapes are final, before their leaves have values. Some nodes lie below the leaves."""

    nodes: Nodes
    inner: list[np.ndarray]
    """Each tree's inner nodes, in the order of best-first growth."""
    leaves: list[np.ndarray]
    """Each tree's leaves, in the order in which LightGBM numbers them."""
    unapplied: np.ndarray
    """The inner nodes whose training rows have not been sent to their children yet."""
    node_leaves: np.ndarray
    """By tree and node number, the leaf at or above each node, as int32. An inner node, where no row stays, has 0."""


class Round(NamedTuple):
    """The trees that one round grew, batch by batch, and what each of their nodes adds to the scores."""

    batches: list[GrownTrees]
    node_values: np.ndarray
    """What a row that ends in each node adds to its score, as float64 [trees, node numbers]."""


def _left_bins(splits: np.ndarray, categories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how many bins each of `splits` lists as going left, and then all those bins, each split's in order."""
    kinds, thresholds = splits["kind"], splits["threshold"]
    is_single = kinds == ONE_CATEGORY
    counts = np.where((kinds == LOWEST_CATEGORIES) | (kinds == HIGHEST_CATEGORIES), thresholds, is_single)
    is_listed = np.arange(categories.shape[1]) < counts[:, None]
    bins = np.where(is_listed, np.where(is_single[:, None], thresholds[:, None], categories), np.iinfo(np.int32).max)
    return counts, np.sort(bins)[is_listed]


@compiled
def is_on_many_categories(kind: int) -> int:
    """Return 1 for a `SPLIT.kind` that may send several categories left, or else 0. It indexes `rule_table`."""
    return 1 if kind in (LOWEST_CATEGORIES, HIGHEST_CATEGORIES) else 0


@compiled
def _make_roots(links: np.ndarray, searches: np.ndarray, trees: np.ndarray) -> None:
    for line in range(len(trees)):
        links[line].line, links[line].parent, searches[line].is_root = line, -1, 1
        searches[line].gradient_unit, searches[line].hessian_unit = trees[line].gradient_unit, trees[line].hessian_unit


@compiled
def _record(links: np.ndarray, splits: np.ndarray, found: np.ndarray, first: int) -> None:
    for index in range(len(found)):
        splits[first + index], links[first + index].is_searched = found[index], 1


@compiled
def _link_children(
    links: np.ndarray,
    searches: np.ndarray,
    splits: np.ndarray,
    sizes: np.ndarray,
    parents: np.ndarray,
    first: int,
    full_levels: int,
) -> int:
    """Make the nodes from `first` on the children of `parents`, with their parents' limits. Return `Nodes.widest`."""
    for index, parent in enumerate(parents):
        above, split = links[parent], splits[parent]
        above.left = first + 2 * index
        for side in range(2):
            searches[above.left + side] = searches[parent]
            link, search = links[above.left + side], searches[above.left + side]
            link.line, link.depth, link.parent = above.line, above.depth + 1, parent
            link.number = 2 * above.number + 1 + side if link.depth < full_levels else sizes[above.line]
            search.gradient = split.gradient - split.left_gradient if side else split.left_gradient
            search.hessian = split.hessian - split.left_hessian if side else split.left_hessian
            search.is_root, search.output = 0, 0.0
            search.feature_key = hash_row(search.feature_key, side)
            link.threshold_seed = hash_row(above.threshold_seed, side)
            sizes[above.line] += link.depth >= full_levels
    widest = 0
    for size in sizes:  # `sizes.max()` would take half a second to compile.
        widest = size if size > widest else widest
    return widest


@compiled
def _value_children(
    links: np.ndarray,
    searches: np.ndarray,
    splits: np.ndarray,
    rules: np.ndarray,
    directions: np.ndarray,
    parents: np.ndarray,
    computes_outputs: bool,
) -> None:
    """Give the children of `parents` their values. A monotone split bounds each by the mean of the two."""
    for parent in parents:
        above, split, left = searches[parent], splits[parent], links[parent].left
        plain = rules[links[parent].line, 0]
        if computes_outputs and (plain.path_smooth or plain.is_monotone):
            if above.is_root:
                hessian = above.hessian * above.hessian_unit + 2 * EPSILON
                above.output = plain_output(above.gradient * above.gradient_unit, hessian, plain)
            own = rules[links[parent].line, is_on_many_categories(split.kind)]
            for side in range(2):
                search, rows = searches[left + side], split.rows - split.left_rows if side else split.left_rows
                sums = (search.gradient * search.gradient_unit, search.hessian * search.hessian_unit + EPSILON, rows)
                search.output = clipped(smoothed_output(sums, above.output, own), above)
        if directions[split.feature]:
            low, middle = int(directions[split.feature] < 0), (searches[left].output + searches[left + 1].output) / 2
            searches[left + low].upper = searches[left + 1 - low].lower = middle
