"""The instructions for one scan: which nodes' histograms to build, and which nodes to search for a split."""

import itertools
from typing import NamedTuple

import numpy as np

from oocgbm.trees.nodes import Nodes
from oocgbm_kernels.rules import SplitRules


class ScanOrder(NamedTuple):
    """What one scan is to build and search, as tables on the host."""

    nodes: Nodes
    node_buckets: np.ndarray
    """The bucket that each node's rows are summed into, or -1, as int32 [trees, node numbers]."""
    buckets: np.ndarray
    searches: np.ndarray
    """The NODE_SEARCH records, level by level. Their `allowed_mask` still indexes `nodes.rules.choices`."""
    links: np.ndarray
    """The LINK record of each search's node."""
    sums: np.ndarray | None = None
    """The histograms to make by adding two others, as int32 (parent, left, right) slots, children before parents.

    The same numbers index the buckets' row counts, so each slot's number must also be its bucket's.
    """
    first_masks: tuple[int, ...] = ()
    """If the searches are of roots, the device goes on to a level for each of these. Its masks count from that one."""

    def launches(self) -> list[tuple[slice, SplitRules]]:
        """Cut `searches` into slices that one kernel launch can take: of one tree level, with the same split rules."""
        specs, lines, depths = self.nodes.batch.own_specs, self.links["line"], self.links["depth"]
        if depths[0] == depths[-1] and not self.nodes.batch.has_mixed_rules:
            return [(slice(None), specs[0].settings.rules)]
        kinds: dict[SplitRules, int] = {}
        kind = np.take([kinds.setdefault(spec.settings.rules, len(kinds)) for spec in specs], lines)
        starts = np.flatnonzero(np.diff(depths) | np.diff(kind)) + 1
        bounds = itertools.pairwise([0, *starts.tolist(), len(lines)])
        return [(slice(start, stop), specs[lines[start]].settings.rules) for start, stop in bounds]
