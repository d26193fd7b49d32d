"""The instructions for one scan: which nodes' histograms to build, and which nodes to search for a split."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.node_rules import ANY_HASH
from oocgbm.trees.nodes import Node
from oocgbm_kernels.records import NODE_SEARCH
from oocgbm_kernels.rules import SplitRules

# This search has no bounds on its values and no penalty, and allows every feature.
_UNCONSTRAINED = np.zeros(1, NODE_SEARCH)
_UNCONSTRAINED[["lower", "upper", "monotone_factor"]] = (-np.inf, np.inf, 1)
_UNCONSTRAINED[["allowed_mask", "feature_limit"]] = (-1, ANY_HASH)


class NodeSearch(NamedTuple):
    """A request to search `node`'s histogram, in `slot`, for a split. See `records.NODE_SEARCH` for other fields."""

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
        self._scales = batch.histogram_scales
        self.node_buckets = np.full((len(batch.trees), node_count), -1, np.int32)
        self.buckets: list[tuple[float, ...]] = []
        self.sums: list[tuple[int, int, int]] = []
        """The histograms to make by adding two others, as (parent, left, right) slots, children before parents.

        The same numbers index the buckets' row counts, so each slot's number must also be its bucket's.
        """
        self.searches: list[NodeSearch] = []
        self.level_starts: set[int] = set()
        """The indices in `searches` at which a tree level starts. A level needs the results of the one above."""
        self.allowed: dict[frozenset[int], int] = {}
        """Maps each node's `Limits.sets` to the number of a mask of the features allowed. `search_table` fills it."""

    def build(self, nodes: Sequence[Node], slot: int) -> int:
        """Ask for the rows of `nodes`, all of one tree, to be summed into histogram `slot`. Return their bucket."""
        tree = nodes[0].tree - self._batch.trees.start
        for node in nodes:
            self.node_buckets[tree, node.number] = len(self.buckets)
        self.buckets.append((slot, *self._scales[tree]))
        return len(self.buckets) - 1

    def search_table(self) -> np.ndarray:
        table = np.frombuffer(bytearray(_UNCONSTRAINED.tobytes()) * len(self.searches), NODE_SEARCH)
        nodes, *columns = zip(*self.searches, strict=True)
        for name, column in zip(NodeSearch._fields[1:], columns, strict=True):
            table[name] = column
        table["gradient"], table["hessian"] = zip(*(node.totals for node in nodes), strict=True)
        table["output"] = [node.output for node in nodes]
        table["is_root"] = [node.depth == 0 for node in nodes]
        specs, constraints = self._batch.specs, self._batch.constraints
        scales = [self._scales[node.tree - self._batch.trees.start] for node in nodes]
        table["gradient_unit"] = [1 / gradient for gradient, _ in scales]
        table["hessian_unit"] = [1 / hessian for _, hessian in scales]
        if constraints.is_monotone:
            table["lower"] = [node.limits.lower for node in nodes]
            table["upper"] = [node.limits.upper for node in nodes]
            table["monotone_factor"] = [specs[node.tree].node_rules.monotone_factor(node.depth) for node in nodes]
        if constraints.every_set:
            choices = (node.limits.sets or constraints.every_set for node in nodes)
            table["allowed_mask"] = [self.allowed.setdefault(sets, len(self.allowed)) for sets in choices]
        if self._batch.draws_by_node:
            draws = [specs[node.tree].node_rules.draws_of(node.limits, specs[node.tree].features) for node in nodes]
            table["feature_key"], table["feature_limit"], table["threshold_key"] = np.array(draws, np.uint64).T
        return table

    def launches(self) -> list[tuple[slice, SplitRules]]:
        """Cut `searches` into slices that one kernel launch can take: of one tree level, with the same split rules."""

        def rules_at(index: int) -> SplitRules:
            return self._batch.specs[self.searches[index].node.tree].settings.rules

        starts = {0, *self.level_starts}
        if self._batch.has_mixed_rules:
            starts.update(index for index in range(1, len(self.searches)) if rules_at(index) != rules_at(index - 1))
        bounds = itertools.pairwise([*sorted(starts), len(self.searches)])
        return [(slice(start, stop), rules_at(start)) for start, stop in bounds]
