"""The rows of a training or validation set during a run: their bins, and what boosting keeps for each."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from oocgbm.boosting.nodes import GrownTree, Node
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.routing import route_steps
from oocgbm.boosting.targets import PIECE_ROWS, ColumnReader, Targets
from oocgbm.streaming.pager import Pager, PageRequest
from oocgbm.streaming.row_state import RowArray, SpillFile
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels.records import EXPONENTS, Bag, Buffer

_STATE_TYPES = {
    "scores": np.dtype(np.float64),
    "gradients": np.dtype((np.float32, 2)),
    "nodes": np.dtype(np.int32),
    "labels": np.dtype(np.float64),
    "weights": np.dtype(np.float64),
}


def state_lines(trees: int, weighted: bool, training: bool) -> dict[str, int]:
    """The arrays of row state that a set needs, and how many values a row has in each."""
    if not training:
        return {"scores": trees}
    return {"nodes": trees, "gradients": trees, "scores": trees, "labels": 1} | ({"weights": 1} if weighted else {})


def state_bytes(lines: dict[str, int]) -> dict[str, int]:
    return {name: count * _STATE_TYPES[name].itemsize for name, count in lines.items()}


def _constant(value: float, start: int, stop: int) -> np.ndarray:
    return np.full(stop - start, value)


class ScoredRows:
    training = False

    def __init__(
        self, cache: TileCache, pager: Pager, targets: Targets, trees: int, spill: SpillFile, traffic: Traffic
    ) -> None:
        self.cache, self.pager, self.device, self.plan = cache, pager, cache.device, cache.plan
        self.features = cache.store.features
        self.spans = range(len(self.plan.span_rows))
        self.targets = targets
        self.trees = trees
        self.state = {
            name: RowArray(name, lines, _STATE_TYPES[name], self.device, self.plan, spill, traffic)
            for name, lines in state_lines(trees, targets.weights is not None, self.training).items()
        }

    def set_scores(self, scores: Sequence[float]) -> None:
        """Gives every row these scores."""
        for span in self.spans:
            for line, score in zip(self.state["scores"].blank(span), scores, strict=True):
                self._fill(line, partial(_constant, score), 0)
            self.state["scores"].save(span)

    def metric_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        """Raw scores [trees, rows], labels and weights on the host, in pieces of bounded size."""
        step = max(PIECE_ROWS // self.trees, 1)
        labels, weights = self.targets.labels, self.targets.weights
        for span, first_row in zip(self.spans, self.plan.span_starts.tolist(), strict=False):
            scores = self.state["scores"].load(span)
            for start in range(0, scores.shape[1], step):
                piece = np.stack([self.device.get(line[start : start + step]) for line in scores])
                rows = (first_row + start, first_row + start + piece.shape[1])
                yield piece, labels(*rows), weights(*rows) if weights else None

    def _fill(self, line: Buffer, column: ColumnReader, first_row: int) -> None:
        for start in range(0, len(line), PIECE_ROWS):
            stop = min(start + PIECE_ROWS, len(line))
            self.device.upload(line[start:stop], np.ascontiguousarray(column(first_row + start, first_row + stop)))

    def _routed_spans(
        self, parents: Sequence[Node], trees: range, nodes: int, nodes_of: Callable[[int], Buffer]
    ) -> Iterator[tuple[int, Buffer]]:
        """Each span with its `nodes_of(span)`, once these splits are applied. Reads only the groups that they use."""
        steps = list(route_steps(self.device, self.features, parents, trees, nodes, self.plan.page_groups))
        with self.pager.pages(
            self.cache, [PageRequest(span, step.groups) for span in self.spans for step in steps]
        ) as pages:
            for span in self.spans:
                span_nodes = nodes_of(span)
                for step in steps:
                    self.device.kernels.route_rows(next(pages), step.routes, span_nodes)
                yield span, span_nodes


class ValidationRows(ScoredRows):
    def add_trees(self, trees: Sequence[GrownTree], node_values: Buffer) -> None:
        scratch = self.device.empty(self.trees * max(self.plan.span_rows), np.int32)

        def at_roots(span: int) -> Buffer:
            nodes = scratch[: self.trees * self.plan.span_rows[span]].reshape(self.trees, -1)
            self.device.kernels.start_trees(nodes, 0, Bag())
            return nodes

        parents = [node for tree in trees for node in tree.splits]
        for span, nodes in self._routed_spans(parents, range(self.trees), node_values.shape[1], at_roots):
            self.device.kernels.add_leaf_values(nodes, node_values, self.state["scores"].load(span))
            self.state["scores"].save(span)


class TrainingRows(ScoredRows):
    training = True

    def load_targets(self) -> None:
        for name, column in (("labels", self.targets.labels), ("weights", self.targets.weights)):
            if column is None:
                continue
            for span in self.spans:
                self._fill(self.state[name].blank(span)[0], column, int(self.plan.span_starts[span]))
                self.state[name].save(span)

    def sum_leaves(self, grown: Sequence[GrownTree], trees: range, scales: np.ndarray) -> np.ndarray:
        """Applies the last splits. Returns int64 [trees, leaves, 3]: scaled gradients, scaled hessians and rows."""
        device, lines = self.device, slice(trees.start, trees.stop)
        leaf_of = np.zeros((len(trees), max(len(tree.nodes) for tree in grown)), np.int32)
        for line, tree in zip(leaf_of, grown, strict=True):
            line[: len(tree.nodes)] = tree.leaf_of_each_node
        node_leaves, leaf_scales = device.put(leaf_of), device.put(scales)
        totals = device.zeros((len(trees), max(len(tree.leaves) for tree in grown), 3), np.int64)
        state, parents = self.state["nodes"], [node for tree in grown for node in tree.unapplied]
        for span, nodes in self._routed_spans(parents, trees, leaf_of.shape[1], lambda span: state.load(span, lines)):
            state.save(span, lines)
            device.kernels.sum_leaves(
                nodes, self.state["gradients"].load(span, lines), node_leaves, leaf_scales, totals
            )
        return device.get(totals)

    def advance(self, objective: Objective, node_values: Buffer | None) -> np.ndarray:
        """Adds the finished trees to the scores, and computes the next gradients. Returns their exponent counts."""
        kernels, state = self.device.kernels, self.state
        counts = self.device.zeros((self.trees, 2, EXPONENTS), np.int64)
        for span in self.spans:
            scores = state["scores"].load(span)
            if node_values is not None:
                kernels.add_leaf_values(state["nodes"].load(span), node_values, scores)
                state["scores"].save(span)
            labels = state["labels"].load(span)[0]
            weights = state["weights"].load(span)[0] if "weights" in state else None
            gradients = state["gradients"].blank(span)
            kernels.compute_gradients(objective.loss, objective.sigmoid, scores, labels, weights, gradients, counts)
            state["gradients"].save(span)
        return self.device.get(counts)
