"""Puts forced splits in the place of the best splits of the nodes at the top of each tree.

One sweep over the forced features gives all those nodes' sums, which show how many of the splits gain. While a tree
grows, these have gains above any real one, falling in their order, so that best-first growth takes them first.
"""

import math

import numpy as np

from oocgbm.scan.routing import JUNCTION, Junctions
from oocgbm.scan.scanner import Scanner
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import NO_SETS, Found, Nodes
from oocgbm_kernels.cpu.gains import gain_at, plain_output, smoothed_output
from oocgbm_kernels.records import BY_THRESHOLD, ONE_CATEGORY, SPLIT
from oocgbm_kernels.rules import EPSILON

_FIRST_GAIN_POWER, _GAIN_STEPS = 980, 1 << 20


class Forcing:
    """The forced splits of one batch's trees. Making it moves the rows, which must then be put in the roots again."""

    def __init__(self, scanner: Scanner, batch: TreeBatch) -> None:
        self._batch, self._forced = batch, batch.constraints.forced
        self._splits = [self._gaining(line, totals) for line, totals in enumerate(self._sum_nodes(scanner))]
        self._rank_of_place = {split.node: rank for rank, split in enumerate(self._forced)}
        self._rank_of_node: dict[int, int] = {}

    def apply(self, nodes: Nodes, found: Found) -> Found:
        """Replace those of `found`, the best splits of `nodes.newest`, that are forced."""
        links = nodes.links[nodes.newest.start : nodes.newest.stop]
        for index in np.flatnonzero(np.isin(links["parent"], [-1, *self._rank_of_node])).tolist():
            node, parent, splits = nodes.newest[index], int(links["parent"][index]), self._splits[links["line"][index]]
            place = 0 if parent < 0 else 2 * self._rank_of_node[parent] + 1 + node - nodes.links["left"][parent]
            if (rank := self._rank_of_place.get(place, len(splits))) < len(splits):
                self._rank_of_node[node], found.splits[index] = rank, splits[rank]
                found.splits["gain"][index] = math.ldexp(_GAIN_STEPS - rank, _FIRST_GAIN_POWER)
                nodes.forced_gains[node] = float(splits["gain"][rank])
        return found

    def _sum_nodes(self, scanner: Scanner) -> np.ndarray:
        """Return each forced node's gradients and hessians, as in a histogram, and rows: int64 [trees, nodes, 3]."""
        batch, count, lines = self._batch, len(self._forced), len(self._batch.trees)
        table, (places, depths, features, bins, is_categorical) = (
            np.zeros((lines, count), JUNCTION),
            np.transpose(self._forced),
        )
        table["line"], table["number"], table["left_child"] = (
            np.arange(lines)[:, None],
            places,
            2 * np.arange(count) + 1,
        )
        table["stage"], table["feature"], table["threshold"] = depths, features, bins
        table["missing_left"], table["left_set"] = 1 - is_categorical, is_categorical * table["left_child"]
        sets = np.concatenate([NO_SETS, np.column_stack([np.ones(count), bins]).ravel()]).astype(np.int32)
        own_numbers = np.tile(np.arange(2 * count + 1, dtype=np.int32), (lines, 1))
        scanner.rows.start_trees(batch)
        routed = (scanner.router, Junctions(table.ravel(), sets), batch.trees)
        totals = scanner.rows.sum_leaves(*routed, own_numbers, batch.scale_table("histogram"))
        for rank in reversed(range(count)):
            totals[:, places[rank]] = totals[:, 2 * rank + 1] + totals[:, 2 * rank + 2]
        return totals

    def _gaining(self, line: int, totals: np.ndarray) -> np.ndarray:
        """Return one tree's forced splits as SPLIT records. As in LightGBM, they end before one that does not gain."""
        rules, tree = self._batch.own_specs[line].settings.rules, self._batch.table[line]
        sums = (totals[:, :2] * [tree["gradient_unit"], tree["hessian_unit"]] + [0, EPSILON]).tolist()
        outputs, splits = [plain_output(*sums[0], rules)], []
        for rank, (node, _, feature, bin, is_categorical) in enumerate(self._forced):
            children = (2 * rank + 1, 2 * rank + 2)
            outputs += [smoothed_output((*sums[child], totals[child, 2]), outputs[node], rules) for child in children]
            left, right, unsplit = (gain_at(*sums[own], outputs[own], rules) for own in (*children, node))
            # LightGBM does not hold the root's own value against its split.
            if not (totals[children, 2].all() and left + right - (unsplit if node else 0) > rules.min_gain):
                break
            cut = (feature, bin, 0, ONE_CATEGORY) if is_categorical else (feature, bin, 1, BY_THRESHOLD)
            splits.append((max(left + right - unsplit, 0), *totals[children[0]], *totals[node], *cut))
        return np.array(splits, SPLIT)
