"""Searches many nodes of whole trees in one scan: only the lowest are built from rows, and they add up to the rest."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from oocgbm.scan.order import NodeSearch, ScanOrder
from oocgbm.scan.scanner import Scanner
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import GrownTree, Node, Split
from oocgbm_kernels.records import Buffer


class Question(NamedTuple):
    node: Node
    parent_mask: int
    mask: int
    gain_line: int = 0


def survey(
    scanner: Scanner, batch: TreeBatch, trees: Sequence[GrownTree], questions: Sequence[Question], gains: Buffer
) -> dict[Node, Split]:
    """The best split of each node in `questions`, which holds both of a node's children or neither.

    The scanner must have begun `batch`, and each row must be in a node of `trees` at or below those asked about.
    """
    questions = sorted(questions, key=lambda question: question.node.depth)
    asked = {question.node for question in questions}
    order = ScanOrder(batch, max(len(tree.nodes) for tree in trees))
    slots: dict[Node, int] = {}
    for node, *_ in questions:
        if not asked.intersection(node.children):
            slots[node] = order.build(node.subtree(), len(slots))
    for node, *_ in reversed(questions):
        if node not in slots:
            slots[node] = len(slots)
            order.sums.append((slots[node], slots[node.children[0]], slots[node.children[1]]))
    for _, level in itertools.groupby(questions, lambda question: question.node.depth):
        order.level_starts.add(len(order.searches))
        for node, parent_mask, mask, gain_line in level:
            order.searches.append(NodeSearch(node, slots[node], slots[node], parent_mask, mask, gain_line))
    splits = scanner.best_of_team(scanner.scan(order, gains=gains))
    return dict(zip((question.node for question in questions), splits, strict=True))
