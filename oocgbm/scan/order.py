"""The instructions for one scan: whose histograms to build, and which nodes to search."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import Node
from oocgbm_kernels.records import NODE_SEARCH
from oocgbm_kernels.rules import SplitRules


class NodeSearch(NamedTuple):
    """Asks for a node's best split. The fields after `node` are those of the same names in `records.NODE_SEARCH`."""

    node: Node
    slot: int
    bucket: int
    parent_mask: int
    mask: int
    gain_line: int = 0
    sibling_slot: int = -1
    parent_rows: int = 0


class ScanOrder:
    """Collects what one scan is to build and search, and turns that into the kernels' tables."""

    def __init__(self, batch: TreeBatch, node_count: int) -> None:
        self._batch = batch
        self.node_buckets = np.full((len(batch.trees), node_count), -1, np.int32)
        self.buckets: list[tuple[float, ...]] = []
        self.sums: list[tuple[int, int, int]] = []
        """The (parent, left, right) slots to add up, children first. Each slot's number must also be its bucket's."""
        self.searches: list[NodeSearch] = []
        self.level_starts: set[int] = set()
        """The searches that need the masks which the searches before them leave, and so must wait for those."""
        self.allowed: dict[frozenset[int], int] = {}
        """For each choice of interaction sets, its line in the masks of allowed features. `search_table` fills it."""

    def build(self, nodes: Sequence[Node], slot: int) -> int:
        """Have the rows of these nodes, all of one tree, summed into the histogram `slot`. Returns their bucket."""
        tree = nodes[0].tree
        for node in nodes:
            self.node_buckets[tree - self._batch.trees.start, node.number] = len(self.buckets)
        self.buckets.append((slot, *(scale.histogram for scale in self._batch.specs[tree].scales)))
        return len(self.buckets) - 1

    def search_table(self) -> np.ndarray:
        """Return the searches as one array of `NODE_SEARCH`."""
        table, (nodes, *columns) = np.zeros(len(self.searches), NODE_SEARCH), zip(*self.searches, strict=True)
        for name, column in zip(NodeSearch._fields[1:], columns, strict=True):
            table[name] = column
        table["gradient"], table["hessian"] = zip(*(node.totals for node in nodes), strict=True)
        table["output"] = [node.output for node in nodes]
        table["is_root"] = [node.depth == 0 for node in nodes]
        table["lower"] = [node.limits.lower for node in nodes]
        table["upper"] = [node.limits.upper for node in nodes]
        table["allowed_mask"] = [self._allowed_line(node.limits.sets) for node in nodes]
        pairs = [(node, self._batch.specs[node.tree]) for node in nodes]
        table["gradient_unit"] = [1 / spec.scales.gradient.histogram for _, spec in pairs]
        table["hessian_unit"] = [1 / spec.scales.hessian.histogram for _, spec in pairs]
        table["monotone_factor"] = [spec.node_rules.monotone_factor(node.depth) for node, spec in pairs]
        draws = np.array([spec.node_rules.draws_of(node.limits, spec.features) for node, spec in pairs], np.uint64)
        table["feature_key"], table["feature_limit"], table["threshold_key"] = draws.T
        return table

    def launches(self) -> list[tuple[slice, SplitRules]]:
        """Cut the searches into runs that one launch can take: within a level, and under the same split rules."""
        rules = [self._batch.specs[search.node.tree].settings.rules for search in self.searches]
        changes = (index for index in range(1, len(rules)) if rules[index] != rules[index - 1])
        starts = sorted({0, *self.level_starts, *changes})
        return [(slice(start, stop), rules[start]) for start, stop in zip(starts, [*starts[1:], None], strict=True)]

    def _allowed_line(self, sets: frozenset[int] | None) -> int:
        return -1 if sets is None else self.allowed.setdefault(sets, len(self.allowed))
