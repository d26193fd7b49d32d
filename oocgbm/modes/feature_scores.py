"""Scores features by their best gain at any node of the latest trees, so that those in interactions count too."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.modes.plain import Batches
from oocgbm.modes.row_slices import blocks_of, keep_slices
from oocgbm.modes.tree_features import side_by_side
from oocgbm.scan.routing import Junctions
from oocgbm.scan.scanner import Scanner
from oocgbm.scan.survey import Questions, survey
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.repacking import Repacked
from oocgbm.streaming.stored_bins import StoredBins
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import Nodes
from oocgbm_kernels.records import LANES

# Packing more than this share of the features side by side saves too little.
_MOST_NARROWED_SHARE = 0.9
_NONE = np.empty(0, np.int64)


class Trial(NamedTuple):
    """The ascending `features` to score for one model, and whether each range of rows takes part (None for all)."""

    features: np.ndarray
    ranges: np.ndarray | None


class FeatureScorer:
    """Scores features by scans of the store, which read only those features and rows that some model asks about."""

    def __init__(self, surveyor: Scanner, store: StoredBins) -> None:
        self._surveyor, self._store, self._layout, self.rows = surveyor, store, surveyor.layout, surveyor.rows

    def score(
        self, trials: Mapping[int, Trial], batches: Batches, latest: Sequence[list[list[Any]]], bins: Bins
    ) -> dict[int, np.ndarray]:
        """Return, for each model of `trials`, a float32 for every feature. It is 0 for one that was not scored.

        `latest` has the `outline_of` each tree of the last round, and `bins` must hold the features that they split on.
        """
        rows, scores = self.rows, {model: np.zeros(len(self.rows.features), np.float32) for model in trials}
        some_ranges = next((trial.ranges for trial in trials.values() if trial.ranges is not None), None)
        idle = Trial(_NONE, None if some_ranges is None else np.zeros_like(some_ranges))
        by_tree = [trials.get(model, idle) for model in rows.model_of_tree]
        for batch in batches(rows, [trial.features for trial in by_tree]):
            models, lines = np.unique([rows.model_of_tree[tree] for tree in batch.trees], return_inverse=True)
            if not (own := [trials[model] for model in models.tolist() if model in trials]):
                continue
            nodes = self._latest_trees(batch, latest, bins, [by_tree[tree].ranges for tree in batch.trees])
            self._aim(own)
            gains = rows.device.zeros((len(models), self._surveyor.layout.bands * LANES), np.float32)
            every, trees = np.arange(nodes.count), nodes.links["line"][: nodes.count]
            self._surveyor.begin(batch, len(batch.trees) + nodes.count)
            survey(self._surveyor, nodes, Questions(every, trees, len(batch.trees) + every, lines[trees]), gains)
            for model, found in zip(models.tolist(), self._surveyor.gains_of(gains), strict=True):
                if model in trials:
                    np.maximum(scores[model], found, out=scores[model], where=self._surveyor.layout.feature_lanes >= 0)
        # Of workers that own features, only one has a score for each, and so the sum of the bits is that score.
        team = rows.share.with_other_features
        return {model: team.add(own.view(np.int32)).view(np.float32) for model, own in scores.items()}

    def _aim(self, trials: Sequence[Trial]) -> None:
        """Have the surveyor read no more of the store than `trials` need."""
        store, layout, is_wanted = self._store, self._layout, np.zeros(len(self.rows.features), bool)
        for trial in trials:
            is_wanted[trial.features] = True
        bins = Repacked(store, store.places, store.page_groups)
        if np.count_nonzero(is_wanted) <= _MOST_NARROWED_SHARE * len(is_wanted):
            bins, layout = side_by_side(store, layout, self.rows.features, is_wanted) or (bins, layout)
        if len(slices := [trial.ranges for trial in trials if trial.ranges is not None]) < len(trials):
            return self._surveyor.use(bins, layout)
        plan = self.rows.plan
        blocks = blocks_of(np.logical_or.reduce(slices), plan.shape.block_starts)
        spans = [span for span, own in enumerate(plan.span_blocks) if blocks[own.start : own.stop].any()]
        return self._surveyor.use(bins.within(blocks), layout, spans)

    def _latest_trees(
        self, batch: TreeBatch, latest: Sequence[list[list[Any]]], bins: Bins, slices: list[np.ndarray | None]
    ) -> Nodes:
        """Return the last round's trees for `batch`, with each node's current gradient sums over the tree's slice."""
        rows, nodes = self.rows, Nodes(batch, draws=False)
        for root, tree in enumerate(batch.trees):
            _rebuild(nodes, root, latest[tree])
        rows.start_trees(batch, is_bagged=False)
        keep_slices(rows, batch.trees, slices)
        links, searches = nodes.links[: nodes.count], nodes.searches[: nodes.count]
        junctions = Junctions.of(nodes, np.flatnonzero(links["left"]))
        own_numbers = np.tile(np.arange(nodes.widest, dtype=np.int32), (len(batch.trees), 1))
        sums = rows.sum_leaves(rows.router(bins), junctions, batch.trees, own_numbers, batch.scale_table("histogram"))
        totals = sums[links["line"], links["number"]]
        for level in reversed(nodes.levels()[1:]):
            np.add.at(totals, links["parent"][level], totals[level])
        searches["gradient"], searches["hessian"], _ = totals.T
        return nodes


def outline_of(nodes: Nodes, inner: np.ndarray) -> list[list[Any]]:
    """Return the splits of `inner` as JSON. Split k makes nodes 2k + 1 and 2k + 2.

    Each is [node, its children's values, feature, threshold, missing left, the categories' bins that go left].
    """
    links, splits = nodes.links.take(inner), nodes.splits.take(inner)
    parents = nodes.links.take(links["parent"])
    numbers = np.where(links["parent"] < 0, 0, 2 * parents["place"] + 1 + inner - parents["left"])
    outputs = nodes.searches["output"][links["left"][:, None] + (0, 1)]
    columns = (numbers, outputs, splits["feature"], splits["threshold"], splits["missing_left"])
    outline: list[list[Any]] = [[*split, []] for split in zip(*(column.tolist() for column in columns), strict=True)]
    for index in np.flatnonzero(links["left_set"]).tolist():
        outline[index][-1] = nodes.categories_of(inner[index]).tolist()
    return outline


def _rebuild(nodes: Nodes, root: int, outline: list[list[Any]]) -> None:
    """Add to `nodes` the tree below `root`, from its `outline_of`."""
    own = [root]
    for number, outputs, *cut, categories in outline:
        parent = np.array([own[number]])
        nodes.splits[["feature", "threshold", "missing_left"]][own[number]] = tuple(cut)
        nodes.set_categories(parent, np.array([len(categories)]), np.array(categories, np.int32))
        nodes.add_children(parent, outputs)
        own += nodes.newest
