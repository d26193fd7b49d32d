"""One scan of a table's bins: apply splits, list each node's rows, build histograms, and search them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.scan.order import ScanOrder
from oocgbm.scan.routing import Junctions, Router, RouteStep
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.scan.team_histograms import add_over_team, searched_by
from oocgbm.scan.uploads import put_together
from oocgbm.streaming.bins import NO_GROUPS, BinPage, Bins, PageRequest
from oocgbm.streaming.plan import Panels
from oocgbm.streaming.traffic import Traffic
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import Found
from oocgbm_kernels.histogram_layout import HistogramLayout, LayoutTables
from oocgbm_kernels.records import (
    SPLIT,
    WRONG_SUMS,
    BestSplits,
    BucketedRows,
    Buffer,
    Panel,
    RowLists,
    Searches,
    no_splits,
)
from oocgbm_kernels.rules import SplitRules


class Workspace(NamedTuple):
    """The device buffers that all the scanners of a run share."""

    histograms: Buffer
    """Room for histograms, as int64 [cells, 2]."""
    lists: RowLists


class _Search(NamedTuple):
    """The tables on the device for one scan's searches, and the launches that cover them."""

    table: Buffer
    launches: list[tuple[slice, SplitRules]]
    allowed: Buffer | None
    found: BestSplits


class Scanner:
    """Scans one table's bins, for one batch of trees at a time.

    A *mask* is a set of features, kept as bits on the device and known by its number. Mask i holds the features of the
    batch's tree i. A node's search writes the features that can split it to a later mask, and its children try those.
    """

    def __init__(
        self,
        rows: TrainingRows,
        bins: Bins,
        layout: HistogramLayout,
        cut_panels: Callable[[np.ndarray, int], Panels],
        workspace: Workspace,
        traffic: Traffic | None = None,
    ) -> None:
        """The scanner reads the bins of `rows` from `bins`. `traffic`, if given, counts the scans.

        `cut_panels` divides a histogram, given its `cell_starts` and the most groups in a page.
        """
        self.rows, self._cut_panels, self._workspace = rows, cut_panels, workspace
        self._device, self._kernels, self._traffic = rows.device, rows.device.kernels, traffic
        self._masks = self._device.empty((0, 0), np.uint32)
        self.use(bins, layout)

    def use(self, bins: Bins, layout: HistogramLayout) -> None:
        """Scan `bins` from now on, whose features lie in a histogram as `layout` says."""
        self.bins, self.layout, self._router = bins, layout, Router(self._device, self.rows.features, bins)
        self._runs, cells, self.slots = self._cut_panels(layout.cell_starts, bins.page_groups)
        self.holds_whole_histograms = len(self._runs) == 1
        self._histograms = self._workspace.histograms[: self.slots * cells].reshape(self.slots, cells, 2)
        self._most_categories = layout.most_categories
        self._features: list[np.ndarray] = []
        self._allowed: dict[frozenset[int], np.ndarray] = {}
        vars(self).pop("_tables", None)

    @functools.cached_property
    def _tables(self) -> LayoutTables:
        return self.layout.placed(self._device.put)

    def begin(self, batch: TreeBatch, mask_count: int) -> None:
        """Prepare to scan for `batch`: list the pages with its features, and allocate `mask_count` feature masks."""
        self._batch = batch
        features = [spec.features for spec in batch.own_specs]
        is_known = len(features) == len(self._features) and all(map(operator.is_, features, self._features))
        if len(self._masks) < mask_count or self._masks.shape[1] != self.layout.bands:
            self._masks, is_known = self._device.empty((mask_count, self.layout.bands), np.uint32), False
        if not is_known:
            masks = np.stack([self.layout.mask_of(chosen) for chosen in features])
            self._pages = self._cut_pages(self.layout.groups_of(np.bitwise_or.reduce(masks)).astype(np.int32))
            if (team := self.rows.share.with_other_rows).size > 1:
                masks = np.stack([self.layout.mask_of(searched_by(team, chosen)) for chosen in features])
            self._device.upload(self._masks[: len(masks)], masks)
            self._features = features

    def _cut_pages(self, groups: np.ndarray) -> list[tuple[Panel, list[PageRequest]]]:
        """Return each panel that has some of `groups`, with the requests for their pages, in span 0."""
        step, pages = self.bins.page_groups, []
        for run in self._runs:
            panel = self.layout.panel(run)
            first, stop = np.searchsorted(groups, (run.start, run.stop)).tolist()
            dense = first + int(np.count_nonzero(groups[first:stop] < panel.groups.stop))
            requests = [PageRequest(0, groups[at : min(at + step, dense)]) for at in range(first, dense, step)]
            requests += [PageRequest(0, NO_GROUPS, sparse=panel.sparse)] if dense < stop else []
            pages += [(panel, requests)] if requests else []
        return pages

    def scan(self, order: ScanOrder, junctions: Junctions | None = None, gains: Buffer | None = None) -> Found:
        """Return the best split for each of the order's searches, after sending the rows down any `junctions`.

        If `gains` is given, each feature's entry in it is raised to the best gain that the feature reaches.
        """
        device, kernels, spans, histograms = self._device, self._kernels, self.rows.spans, self._histograms
        node_count, team = order.node_buckets.shape[1], self.rows.share.with_other_rows
        junctions = self.rows.apply_with_team(self.bins, junctions, self._batch.trees, node_count)
        steps, rides_along = self._plan_routing(junctions, node_count)
        requests = [
            PageRequest(span, *request[1:])
            for index, (_, own) in enumerate(self._pages)
            for span in spans
            for request in ([step.request(0) for step in steps] if index == 0 and not rides_along else []) + own
        ]
        no_rows = np.zeros(len(order.buckets) + (0 if order.sums is None else len(order.sums)), np.int64)
        node_buckets, buckets, bucket_rows = put_together(device, order.node_buckets, order.buckets, no_rows)
        sums = None if order.sums is None else device.put(order.sums)
        lists, search = self._workspace.lists, None
        with self.bins.pages(requests) as pages:
            for index, (panel, own) in enumerate(self._pages):
                kernels.clear_histograms(buckets, panel, histograms)
                # If there is only one span, its row lists serve every panel. Sparse features need no lists.
                lists_anew = index == 0 or (len(spans) > 1 and not own[0].sparse)
                if lists_anew and index > 0:
                    device.clear(bucket_rows)
                for span in spans:
                    span_pages = itertools.repeat(next(pages)) if rides_along else pages
                    if index == 0 or len(spans) > 1:
                        state = self._route(span, steps if index == 0 else [], span_pages)
                        bucketed = BucketedRows(*state, node_buckets, buckets)
                    if lists_anew:
                        kernels.list_rows(bucketed, lists, bucket_rows)
                    for _ in own:
                        next(span_pages).build_histograms(self._tables, bucketed, lists, panel, histograms)
                counts = bucket_rows
                if team.size > 1:
                    slots = order.buckets["slot"].tolist()
                    counts = add_over_team(team, device, self.layout, panel, histograms, slots, bucket_rows)
                if sums is not None:
                    kernels.add_histograms(sums, panel, histograms, counts)
                # The search is prepared only now, while a GPU is busy with the histograms.
                searches, launches, allowed, (best, categories, _) = search = search or self._prepare_search(order)
                for run, rules in launches:
                    found = BestSplits(best[run], None if categories is None else categories[run], gains)
                    question = Searches(searches[run], counts, rules, self._masks, allowed)
                    kernels.find_splits(self._tables, panel, histograms, question, found)
        if self._traffic:
            self._traffic.passes += 1
        return self._fetch((search or self._prepare_search(order)).found)

    def best_of_team(self, found: Found) -> Found:
        """Return each node's best split over all workers, given the best among the features that this one searched."""
        if self.rows.share.team.size == 1:
            return found
        everyones, count = Found.joined(self.rows.share.team.gather(found)), len(found.splits)
        rivals = everyones.splits.reshape(-1, count)
        winners = np.lexsort((-rivals["rows"], rivals["feature"], -rivals["gain"]), axis=0)[0]
        return everyones.take(winners * count + np.arange(count))

    def gains_of(self, gains: Buffer) -> np.ndarray:
        """Return the `gains` that `scan` recorded, as float32 [lines, features]. Only owned features' are valid."""
        own = self._device.get(gains)[:, self.layout.feature_lanes]
        return functools.reduce(np.maximum, self.rows.share.with_other_rows.gather(own))

    def _prepare_search(self, order: ScanOrder) -> _Search:
        searches, allowed = order.searches, None
        if choices := order.nodes.rules.choices:
            searches = searches.copy()
            used, searches["allowed_mask"] = np.unique(searches["allowed_mask"], return_inverse=True)
            allowed = self._allowed_masks([choices[choice] for choice in used.tolist()])
        table, best = put_together(self._device, searches, no_splits(len(searches)))
        launches = order.launches()
        most_left = min(max(rules.most_left_categories for _, rules in launches), self._most_categories)
        categories = self._device.empty((len(searches), most_left), np.int32) if most_left else None
        return _Search(table, launches, allowed, BestSplits(best, categories))

    def _allowed_masks(self, choices: list[frozenset[int]]) -> Buffer:
        """Upload and return a mask for each of `choices`, of the features in those sets of interaction constraints."""
        known, features_in = self._allowed, self._batch.constraints.features_in
        self._allowed = {
            sets: known[sets] if sets in known else self.layout.mask_of(features_in(sets)) for sets in choices
        }
        return self._device.put(np.stack(list(self._allowed.values())))

    def _fetch(self, found: BestSplits) -> Found:
        splits = self._device.get(found.splits).view(SPLIT).reshape(-1)
        if splits["kind"][worst := splits["kind"].argmax()] == WRONG_SUMS:
            raise Mismatch("a histogram does not add up to the totals of its node", int(splits["feature"][worst]))
        return Found(splits, None if found.categories is None else self._device.get(found.categories))

    def _plan_routing(self, junctions: Junctions | None, node_count: int) -> tuple[list[RouteStep], bool]:
        """Return the steps that apply `junctions`, and whether the histograms' one page serves them too."""
        pages, shape = [request for _, own in self._pages for request in own], (len(self._batch.trees), node_count)
        if junctions and len(pages) == 1 and not pages[0].sparse:
            return [RouteStep(junctions, shape, self.rows.features, self.bins.places, pages[0].groups)], True
        return self._router.steps(junctions, shape), False

    def _route(self, span: int, steps: list[RouteStep], pages: Iterator[BinPage]) -> tuple[Buffer, Buffer]:
        """Move a span's rows down the splits of `steps`, and return the span's "nodes" and "gradients" arrays."""
        state, trees = self.rows.state, self._batch.trees
        nodes = state["nodes"].load(span, trees)
        if steps:
            self._router.apply(steps, pages, nodes, state["nodes"].sums(span, trees))
            state["nodes"].save(span, trees)
        return nodes, state["gradients"].load(span, trees)
