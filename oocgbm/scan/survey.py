"""Searches the nodes of whole trees in one scan, for look-ahead and for the choice of a working set."""

from typing import NamedTuple

import numpy as np

from oocgbm.scan.order import ScanOrder
from oocgbm.scan.scanner import Scanner
from oocgbm.trees.nodes import Nodes
from oocgbm_kernels.records import BUCKET, Buffer


class Questions(NamedTuple):
    """Ascending nodes to search. Each tries the features of its parent mask, and records the valid ones in its mask."""

    nodes: np.ndarray
    parent_masks: np.ndarray
    masks: np.ndarray
    gain_lines: np.ndarray | int = 0
    """The line of `gains` in which each search raises the features' best gains."""


def survey(scanner: Scanner, nodes: Nodes, questions: Questions, gains: Buffer) -> np.ndarray:
    """Return the SPLIT record of each node in `questions`, from one scan.

    Only the lowest nodes get their histograms from rows, and those add up to the others. So `questions` must hold both
    of a node's children or neither, and each row must be at or below the nodes asked about. Call `scanner.begin(batch,
    ...)` first. `gains` is as in `Scanner.scan`.
    """
    links, asked = nodes.links[: nodes.count], questions.nodes
    is_asked, lefts = np.zeros(nodes.count, bool), links["left"]
    is_asked[asked] = True
    is_sum = is_asked[lefts[asked]] & (lefts[asked] > 0)
    built, summed = asked[~is_sum], asked[is_sum][::-1]
    slots = np.full(nodes.count, -1, np.int32)
    slots[np.concatenate([built, summed])] = np.arange(len(asked))
    sums = np.column_stack([slots[summed], slots[lefts[summed]], slots[lefts[summed] + 1]])

    own_buckets = np.where(slots < len(built), slots, -1)
    for level in nodes.levels()[1:]:
        own_buckets[level] = np.maximum(own_buckets[level], own_buckets[links["parent"][level]])
    node_buckets = np.full((len(nodes.sizes), nodes.widest), -1, np.int32)
    node_buckets[links["line"], links["number"]] = own_buckets
    buckets, trees = np.empty(len(built), BUCKET), nodes.batch.table[links["line"][built]]
    buckets["slot"] = slots[built]
    for name in ("gradient_scale", "hessian_scale", "largest"):
        buckets[name] = trees[name]

    searches = nodes.searches.take(asked)
    searches["slot"] = searches["bucket"] = slots[asked]
    searches["parent_mask"], searches["mask"], searches["gain_line"] = questions[1:]
    searches["sibling_slot"], by_depth = -1, links["depth"][asked].argsort(kind="stable")
    tables = (searches.take(by_depth), links.take(asked[by_depth]), sums if len(sums) else None)
    found = scanner.best_of_team(scanner.scan(ScanOrder(nodes, node_buckets, buckets, *tables), gains=gains))
    return found.splits.take(by_depth.argsort())
