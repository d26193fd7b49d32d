"""Applies splits where workers own features: each split's owner tells the others, in a bit a row, who goes right."""

import itertools
from collections.abc import Sequence

import numpy as np

from oocgbm.runtime.team import Team
from oocgbm.scan.routing import Router, is_nested, split_features
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.plan import TablePlan
from oocgbm.streaming.row_state import RowArray
from oocgbm.trees.nodes import Node
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage import FeatureTable


class TeamRouter:
    """Moves rows from nodes to their children on every worker, though only one worker has each split's feature."""

    def __init__(self, team: Team, device: Device, features: FeatureTable, plan: TablePlan, nodes: RowArray) -> None:
        self._team, self._device, self._features, self._plan, self._nodes = team, device, features, plan, nodes

    def apply(self, bins: Bins, parents: Sequence[Node], trees: range, node_count: int) -> None:
        nested = is_nested(parents)
        for _, level in itertools.groupby(
            sorted(parents, key=lambda node: node.depth), lambda node: nested and node.depth
        ):
            self._apply_level(bins, list(level), trees, node_count)

    def _apply_level(self, bins: Bins, parents: list[Node], trees: range, node_count: int) -> None:
        device, spans = self._device, self._plan.spans
        # For each node, these say which node its rows would be in had they all gone left, and if it is a right child.
        on_left = np.tile(np.arange(node_count, dtype=np.int32), (len(trees), 1))
        is_right = np.zeros(on_left.shape, np.uint8)
        for parent in parents:
            line, (left, right) = parent.tree - trees.start, parent.children
            on_left[line, [parent.number, right.number]], is_right[line, right.number] = left.number, 1

        goes_right = np.zeros((len(trees), -(-spans[-1].stop // 64)), np.int64)
        router = Router(device, self._features, bins)
        own = list(itertools.compress(parents, bins.places.holds(split_features(parents))))
        if steps := router.steps(own, trees, node_count):
            with bins.pages([step.request(span) for span in range(len(spans)) for step in steps]) as pages:
                for span, rows in enumerate(spans):
                    nodes = self._nodes.load(span, trees)
                    router.apply(steps, pages, nodes, self._nodes.sums(span, trees))
                    self._nodes.save(span, trees)
                    _mark_right(device.get(nodes), is_right, rows.start, goes_right)
        # No two workers set the same bit, so the sum is the union.
        goes_right = self._team.add(goes_right)
        for span, rows in enumerate(spans):
            words = device.get(nodes := self._nodes.edit(span, trees))
            _follow(words, on_left, rows.start, goes_right)
            if words is not nodes:
                device.upload(nodes, words)
            self._nodes.save(span, trees)


@compiled
def _mark_right(words: np.ndarray, is_right: np.ndarray, first_row: int, bits: np.ndarray) -> None:
    for line in range(len(words)):
        for row in range(first_row, first_row + words.shape[1]):
            bits[line, row >> 6] |= np.int64(is_right[line, words[line, row - first_row] >> 1]) << (row & 63)


@compiled
def _follow(words: np.ndarray, on_left: np.ndarray, first_row: int, bits: np.ndarray) -> None:
    for line in range(len(words)):
        for row in range(first_row, first_row + words.shape[1]):
            word = words[line, row - first_row]
            node = on_left[line, word >> 1] + (bits[line, row >> 6] >> (row & 63) & 1)
            words[line, row - first_row] = 2 * node + (word & 1)
