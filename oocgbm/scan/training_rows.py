"""The rows that trees grow on, and the steps of a round that sweep over their row state."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oocgbm.runtime.team import Share
from oocgbm.scan.losses import ModelLoss
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.routing import Junctions, Router
from oocgbm.scan.row_tables import ScoredRows, overlap
from oocgbm.scan.team_routing import TeamRouter
from oocgbm.scan.uploads import put_together
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.plan import TablePlan
from oocgbm.streaming.row_state import Memory
from oocgbm.training_data.targets import RangeValues
from oocgbm.trees.batch import TreeBatch
from oocgbm_kernels.records import EXPONENTS, Bag, Buffer, LeafTotals, RowDraw, RowInputs
from oocgbm_storage import FeatureTable


class TrainingRows(ScoredRows):
    """The rows that trees grow on. Arrays "labels", "weights" and "selected" have a line per model, or one for all."""

    def __init__(
        self,
        plan: TablePlan,
        memory: Memory,
        features: FeatureTable,
        bins: Bins,
        losses: Sequence[ModelLoss],
        share: Share,
    ) -> None:
        """`losses` has an entry for each model, and either all or none of them can use the gradient kernel.

        If none can, the caller gives each round's gradients to `set_gradients`.
        """
        super().__init__(plan, memory, features, bins)
        self.share = share
        self._take_losses(losses)
        self.overflowed: set[int] = set()
        """The models that have had a gradient beyond the range of float32. All their gradients were then set to 0."""
        self.exponent_counts = np.zeros((len(self.trees), 2, EXPONENTS), np.int64)
        """How many of the current gradients and hessians have each float32 exponent."""
        self._largest = np.zeros((len(self.trees), 2), np.int64)
        self.summed = self.state.get("quantised gradients", self.state["gradients"])
        """The gradients that trees grow on. If they are quantised, `start_trees` writes them."""

    def keep_models(self, remaining: Remaining) -> None:
        super().keep_models(remaining)
        pairs = zip(remaining.of(self.losses), remaining.new_trees, strict=True)
        self._take_losses([loss._replace(trees=trees) for loss, trees in pairs])
        self.exponent_counts, self._largest = self.exponent_counts[remaining.trees], self._largest[remaining.trees]
        self.overflowed = remaining.renumbered(self.overflowed)

    def _take_losses(self, losses: Sequence[ModelLoss]) -> None:
        self.losses, self.models = losses, range(len(losses))
        self.model_of_tree = [model for model, loss in enumerate(losses) for _ in loss.trees]

    def largest_gradients(self) -> np.ndarray:
        """Return the largest size of each tree's current gradients and hessians, as float32 [trees, 2]."""
        return np.max(self.share.with_other_rows.gather(self._largest), axis=0).astype(np.uint32).view(np.float32)

    def start_trees(self, batch: TreeBatch, is_bagged: bool = True) -> np.ndarray:
        """Put all rows in the roots of `batch`. Return each root's (gradient, hessian) sums, times `Scale.histogram`.

        The sums cover the model's training rows that were not dropped, and if `is_bagged`, only those in the bag.
        """
        device, trees = self.device, batch.trees
        scales, totals = put_together(device, batch.scale_table("histogram"), np.zeros((len(trees), 2), np.int64))
        for span in self.spans:
            nodes, gradients = self.state["nodes"].blank(span, trees), self.state["gradients"].load(span, trees)
            numbers = self.numbers(span)
            if self.summed is not self.state["gradients"]:
                exact, gradients = gradients, self.summed.blank(span, trees)
                for line, spec in enumerate(batch.own_specs):
                    assert spec.quantising is not None
                    device.kernels.quantise(exact[line], numbers, spec.quantising, gradients[line])
                self.summed.save(span, trees)
            for model in range(self.model_of_tree[trees[0]], self.model_of_tree[trees[-1]] + 1):
                shared = overlap(self.trees_of(model), trees)
                own = slice(shared.start - trees.start, shared.stop - trees.start)
                bag = batch.specs[shared.start].bag if is_bagged else Bag()
                draw = RowDraw(numbers, self.line("selected", span, model), bag)
                sums = self.state["nodes"].sums(span, shared)
                device.kernels.start_trees(nodes[own], draw, gradients[own], scales[own], totals[own], sums)
            self.state["nodes"].save(span, trees)
        return self._total(totals)

    @property
    def is_resident(self) -> bool:
        """Whether all the rows' nodes and gradients stay on the device."""
        return all(array.is_resident(span) for array in (self.state["nodes"], self.summed) for span in self.spans)

    def router(self, bins: Bins) -> Router:
        return Router(self.device, self.features, bins, len(self.plan.spans))

    def apply_with_team(
        self, bins: Bins, junctions: Junctions | None, trees: range, node_count: int
    ) -> Junctions | None:
        """Return the `junctions` that are still to apply: none if workers own features, as this applies them."""
        if not junctions or (team := self.share.with_other_features).size == 1:
            return junctions
        router = TeamRouter(team, self.device, self.features, self.plan, self.state["nodes"])
        router.apply(bins, junctions, trees, node_count)
        return None

    def sum_leaves(
        self,
        router: Router,
        junctions: Junctions,
        trees: range,
        node_leaves: np.ndarray,
        scales: np.ndarray,
        is_last: bool = False,
        unquantised: bool = False,
    ) -> np.ndarray:
        """Apply `junctions`, and total the rows by leaf. The int32 `node_leaves[tree, node]` is a node's leaf.

        Returns int64 [trees, leaves, 3]: the sums of gradients and of hessians, times `scales`, and the row count.
        `is_last` says that nothing reads these gradients again. They are the `summed` ones, unless `unquantised`.
        """
        array = self.state["gradients"] if unquantised else self.summed
        device, bins, node_count = self.device, router.bins, node_leaves.shape[1]
        totals = np.zeros((len(trees), int(node_leaves.max()) + 1, 3), np.int64)
        steps = router.steps(self.apply_with_team(bins, junctions, trees, node_count), (len(trees), node_count))
        by_leaf = LeafTotals(*put_together(device, node_leaves, scales, totals))
        with router.pages(steps, self.spans) as pages:
            for span in self.spans:
                nodes = self.state["nodes"].load(span, trees)
                router.apply(steps, pages, nodes, self.state["nodes"].sums(span, trees))
                self.state["nodes"].save(span, trees)
                gradients, sums = array.load(span, trees), array.spend(span, trees) if is_last else None
                device.kernels.sum_leaves(nodes, gradients, by_leaf, sums)
        return self._total(by_leaf.totals)

    def advance(self, node_values: np.ndarray | None = None) -> None:
        """Add `node_values[tree, row's node]` to the scores, if given. Then compute gradients, if a kernel can."""
        values = None if node_values is None else self.device.put(node_values)

        def score(span: int) -> Buffer:
            scores = self.state["scores"].load(span)
            if values is not None:
                nodes = self.state["nodes"].load(span)
                sums = (self.state["nodes"].spend(span), self.state["scores"].sums(span))
                self.device.kernels.add_leaf_values(nodes, values, scores, *sums)
                self.state["scores"].save(span)
            return scores

        if self.losses[0].rules:
            self.update_gradients(lambda span: self.compute_gradients(span, score(span)))
            return
        for span in self.spans:
            score(span)

    def compute_gradients(self, span: int, scores: Buffer) -> None:
        """Compute a span's gradients from its `scores`. The caller must then call `state["gradients"].save`."""
        gradients = self.state["gradients"].blank(span)
        for model, (trees, _, rules, _) in enumerate(self.losses):
            assert rules is not None
            own = slice(trees.start, trees.stop)
            inputs, selected = self.inputs(span, model, scores[own]), self.line("selected", span, model)
            sums = self.state["gradients"].sums(span, trees)
            self.device.kernels.compute_gradients(rules, inputs, selected, gradients[own], sums)

    def set_gradients(self, by_model: Iterable[RangeValues]) -> None:
        """Store gradients that the host computed. `by_model` yields, for each model, its (row range, values) pairs.

        Round them with `to_float` first, to rule out subnormals, which a GPU flushes to 0, and -0, a dropped row's
        mark.
        """
        for model, parts in enumerate(by_model):
            self.set_lines("gradients", self.trees_of(model), parts)
        self.update_gradients(self.state["gradients"].load)

    def update_gradients(self, update: Callable[[int], Any]) -> None:
        """Call `update(span)` to put each span's new gradients on the device. Save them, and set `exponent_counts`."""
        gradients, counts = self.state["gradients"], self.device.zeros((len(self.trees), 2, EXPONENTS + 1), np.int64)
        for span in self.spans:
            update(span)
            self.device.kernels.count_exponents(gradients.loaded(span), counts)
            gradients.save(span)
        own = self.device.get(counts)
        self._largest = own[:, :, EXPONENTS].copy()
        self.exponent_counts = self.share.with_other_rows.add(own)[:, :, :EXPONENTS]
        if overflowed := {self.model_of_tree[tree] for tree in np.nonzero(self.exponent_counts[:, :, -1])[0]}:
            self.overflowed |= overflowed
            self.update_gradients(partial(self._clear_gradients, overflowed))

    def _clear_gradients(self, models: Iterable[int], span: int) -> None:
        gradients = self.state["gradients"].edit(span)
        for trees in map(self.trees_of, models):
            self.device.clear(gradients[trees.start : trees.stop])

    def trees_of(self, model: int) -> range:
        return self.losses[model].trees

    def inputs(self, span: int, model: int, scores: Buffer | None = None) -> RowInputs:
        """Return a span's scores (constants under `rf`), labels and weights for `model`. Pass `scores` if loaded."""
        if (fixed := self.losses[model].fixed_scores) is not None:
            scores = fixed
        elif scores is None:
            scores = self.state["scores"].load(span, self.trees_of(model))
        return RowInputs(scores, self.line("labels", span, model), self.line("weights", span, model))

    def numbers(self, span: int) -> Buffer | int:
        """Return a span's row numbers in the store: an array for a working set of rows, or else the first row's."""
        return self.state["row numbers"].load(span)[0] if "row numbers" in self.state else self.plan.spans[span].start

    def _total(self, sums: Buffer) -> np.ndarray:
        return self.share.with_other_rows.add(self.device.get(sums))
