"""Applies splits where workers own features: each split's owner tells the others, in a bit a row, who goes right."""

import numpy as np

from oocgbm.runtime.team import Team
from oocgbm.scan.routing import Junctions, Router
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.plan import TablePlan
from oocgbm.streaming.row_state import RowArray
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage import FeatureTable


class TeamRouter:
    """Moves rows from nodes to their children on every worker, though only one worker has each split's feature."""

    def __init__(self, team: Team, device: Device, features: FeatureTable, plan: TablePlan, nodes: RowArray) -> None:
        self._team, self._device, self._features, self._plan, self._nodes = team, device, features, plan, nodes

    def apply(self, bins: Bins, junctions: Junctions, trees: range, node_count: int) -> None:
        stages = junctions.table["stage"]
        for stage in np.unique(stages).tolist():
            self._apply_stage(bins, junctions.take(np.flatnonzero(stages == stage)), trees, node_count)

    def _apply_stage(self, bins: Bins, junctions: Junctions, trees: range, node_count: int) -> None:
        device, spans = self._device, self._plan.spans
        # For each node, these say which node its rows would be in had they all gone left, and if it is a right child.
        on_left = np.tile(np.arange(node_count, dtype=np.int32), (len(trees), 1))
        is_right = np.zeros(on_left.shape, np.uint8)
        lines, parents, lefts = (junctions.table[name] for name in ("line", "number", "left_child"))
        on_left[lines, parents], on_left[lines, lefts + 1], is_right[lines, lefts + 1] = lefts, lefts, 1

        goes_right = np.zeros((len(trees), -(-spans[-1].stop // 64)), np.int64)
        router = Router(device, self._features, bins, len(spans))
        own = junctions.take(np.flatnonzero(bins.places.holds(junctions.features)))
        if steps := router.steps(own, (len(trees), node_count)):
            with router.pages(steps, range(len(spans))) as pages:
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
