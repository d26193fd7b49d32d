"""The rows of a training or validation set during a run, and what boosting keeps for each of them."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from oocgbm.boosting.nodes import GrownTree, Node, Round
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.routing import Router
from oocgbm.boosting.row_sums import Block
from oocgbm.boosting.targets import ColumnReader, Targets, cut_into_pieces
from oocgbm.errors import InputError
from oocgbm.selection import RowSelection
from oocgbm.streaming import host_memory
from oocgbm.streaming.bins import Bins, PageRequest
from oocgbm.streaming.plan import TablePlan
from oocgbm.streaming.row_state import Memory, RowArray
from oocgbm_kernels.records import EXPONENTS, Bag, Buffer
from oocgbm_storage import FeatureTable

_STATE_TYPES = {
    "scores": np.dtype(np.float64),
    "gradients": np.dtype((np.float32, 2)),
    "nodes": np.dtype(np.int32),
    "labels": np.dtype(np.float64),
    "weights": np.dtype(np.float64),
    "selected": np.dtype(np.uint8),
    "row numbers": np.dtype(np.int64),
}


def state_bytes(**lines: int) -> dict[str, int]:
    """The bytes per row of arrays of row state with so many values a row. Those with none are left out."""
    counts = {name.replace("_", " "): count for name, count in lines.items()}
    return {name: count * _STATE_TYPES[name].itemsize for name, count in counts.items() if count}


class ScoredRows:
    """Rows with a score for each tree of a round."""

    def __init__(self, plan: TablePlan, memory: Memory, features: FeatureTable, bins: Bins) -> None:
        self.plan, self.device, self.features, self.bins = plan, memory.device, features, bins
        self.spans = range(len(plan.spans))
        self.lines = {name: size // _STATE_TYPES[name].itemsize for name, size in plan.shape.state_bytes.items()}
        self.state = {
            name: RowArray(name, count, _STATE_TYPES[name], plan, memory) for name, count in self.lines.items()
        }
        self.trees = range(self.lines["scores"])
        self._piece_bytes, self._staging = memory.piece_bytes, np.empty(0, np.uint8)
        if "nodes" not in self.state:
            self._nodes = self.device.empty(len(self.trees) * max(plan.span_rows), np.int32)

    def fill(self, name: str, columns: Sequence[ColumnReader]) -> None:
        """Sets each line of an array from a column of the table."""
        for span, rows in enumerate(self.plan.spans):
            for line, column in zip(self.state[name].blank(span), columns, strict=True):
                for piece in cut_into_pieces(rows):
                    values = np.ascontiguousarray(column(piece.start, piece.stop), _STATE_TYPES[name])
                    self.device.upload(line[piece.start - rows.start : piece.stop - rows.start], values)
            self.state[name].save(span)

    def on_host(self, name: str, lines: range) -> Iterator[tuple[int, range, np.ndarray]]:
        """Some lines of an array of 8-byte values, in pieces: the span, the rows and [lines, rows], until the next."""
        step, dtype = max(self._piece_bytes // (8 * len(lines)), 1), _STATE_TYPES[name]
        size = 8 * len(lines) * min(step, max(self.plan.span_rows))
        if len(self._staging) < size:
            self._staging = host_memory.allocate_pinned(self.device, size)
        for span, rows in enumerate(self.plan.spans):
            values = self.state[name].load(span, lines)
            for piece in cut_into_pieces(rows, step):
                staged = (
                    self._staging[: 8 * len(lines) * len(piece)].view(dtype.base).reshape(len(lines), -1, *dtype.shape)
                )
                for target, line in zip(staged, values, strict=True):
                    self.device.download(target, line[piece.start - rows.start : piece.stop - rows.start])
                self.device.synchronize()
                yield span, piece, staged

    def metric_blocks(self, trees: range, targets: Targets, selection: RowSelection) -> Iterator[Block]:
        for _, rows, scores in self.on_host("scores", trees):
            selected = selection.mask(rows.start, rows.stop)
            if selected.any():
                yield scores if selected.all() else np.compress(selected, scores, axis=1), *targets.read(rows, selected)

    def add_rounds(self, rounds: Sequence[Round]) -> None:
        """Adds finished trees to the scores. Reads only the groups that they use, and once if those fit a page."""
        kernels, router = self.device.kernels, Router(self.device, self.features, self.bins)
        used = np.unique(router.groups_of([node for done in rounds for node in done.splits])).astype(np.int32)
        shares_page = 0 < len(used) <= self.bins.page_groups
        tables = []
        for done in rounds:
            shape = (done.splits, self.trees, done.node_values.shape[1])
            steps = [router.step(*shape, used)] if shares_page else router.steps(*shape)
            tables.append((steps, self.device.put(done.node_values)))
        page_groups = [used] if shares_page else [step.groups for steps, _ in tables for step in steps]
        with self.bins.pages([PageRequest(span, groups) for span in self.spans for groups in page_groups]) as pages:
            for span in self.spans:
                span_pages = itertools.repeat(next(pages)) if shares_page else pages
                scores, nodes = self.state["scores"].load(span), self._spare_nodes(span)
                for steps, node_values in tables:
                    self.device.clear(nodes)
                    router.apply(steps, span_pages, nodes)
                    kernels.add_leaf_values(nodes, node_values, scores)
                self.state["scores"].save(span)

    def _spare_nodes(self, span: int) -> Buffer:
        if "nodes" in self.state:
            return self.state["nodes"].blank(span)
        return self._nodes[: len(self.trees) * self.plan.span_rows[span]].reshape(len(self.trees), -1)


class TrainingRows(ScoredRows):
    """Rows that trees grow on. "weights" and "selected", if present, have a line for each fold or one for all."""

    def __init__(
        self, plan: TablePlan, memory: Memory, features: FeatureTable, bins: Bins, objective: Objective
    ) -> None:
        super().__init__(plan, memory, features, bins)
        self.objective = objective
        self.exponent_counts = np.zeros((len(self.trees), 2, EXPONENTS), np.int64)
        """Of the current gradients."""

    def start_trees(self, trees: range, bag: Bag) -> None:
        classes = self.objective.classes
        for span, rows in enumerate(self.plan.spans):
            nodes = self.state["nodes"].blank(span, trees)
            numbers = self.state["row numbers"].load(span)[0] if "row numbers" in self.state else rows.start
            for fold in range(trees.start // classes, (trees.stop - 1) // classes + 1):
                own = nodes[max(fold * classes - trees.start, 0) : (fold + 1) * classes - trees.start]
                self.device.kernels.start_trees(own, numbers, self._line("selected", span, fold), bag)
            self.state["nodes"].save(span, trees)

    def move(self, bins: Bins, parents: Sequence[Node], trees: range, node_count: int) -> Iterator[tuple[int, Buffer]]:
        """Applies these splits to one span after another, and gives each with its nodes."""
        router = Router(self.device, self.features, bins)
        steps = router.steps(parents, trees, node_count)
        with bins.pages([PageRequest(span, step.groups) for span in self.spans for step in steps]) as pages:
            for span in self.spans:
                nodes = self.state["nodes"].load(span, trees)
                router.apply(steps, pages, nodes)
                self.state["nodes"].save(span, trees)
                yield span, nodes

    def sum_leaves(self, bins: Bins, grown: Sequence[GrownTree], trees: range, scales: np.ndarray) -> np.ndarray:
        """Applies the last splits. Returns int64 [trees, leaves, 3]: scaled gradients, scaled hessians and rows."""
        device = self.device
        leaf_of = np.zeros((len(trees), max(len(tree.nodes) for tree in grown)), np.int32)
        for line, tree in zip(leaf_of, grown, strict=True):
            line[: len(tree.nodes)] = tree.leaf_of_each_node
        node_leaves, leaf_scales = device.put(leaf_of), device.put(scales)
        totals = device.zeros((len(trees), max(len(tree.leaves) for tree in grown), 3), np.int64)
        for span, nodes in self.move(
            bins, [node for tree in grown for node in tree.unapplied], trees, leaf_of.shape[1]
        ):
            device.kernels.sum_leaves(
                nodes, self.state["gradients"].load(span, trees), node_leaves, leaf_scales, totals
            )
        return device.get(totals)

    def advance(self, node_values: np.ndarray | None = None) -> None:
        """Adds the trees that have just grown here to the scores, and computes the next gradients."""
        kernels, state, classes = self.device.kernels, self.state, self.objective.classes
        counts = self.device.zeros(self.exponent_counts.shape, np.int64)
        values = None if node_values is None else self.device.put(node_values)
        for span in self.spans:
            scores = state["scores"].load(span)
            if values is not None:
                kernels.add_leaf_values(state["nodes"].load(span), values, scores)
                state["scores"].save(span)
            labels, gradients = state["labels"].load(span)[0], state["gradients"].blank(span)
            for fold in range(len(self.trees) // classes):
                own = slice(fold * classes, (fold + 1) * classes)
                weighing = self._line("weights", span, fold), self._line("selected", span, fold)
                loss, sigmoid = self.objective.loss, self.objective.sigmoid
                kernels.compute_gradients(loss, sigmoid, scores[own], labels, *weighing, gradients[own], counts[own])
            state["gradients"].save(span)
        self.exponent_counts = self.device.get(counts)
        if self.exponent_counts[:, :, -1].any():
            raise InputError(
                "a gradient is beyond the range of float32 (3e38): scale the labels or weights down, "
                "or lower learning_rate"
            )

    def _line(self, name: str, span: int, fold: int) -> Buffer | None:
        if name not in self.state:
            return None
        line = fold % self.lines[name]
        return self.state[name].load(span, range(line, line + 1))[0]
