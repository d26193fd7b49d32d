"""One scan of a table's bins: apply splits, list each node's rows, build histograms, and search them."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.scan.order import ScanOrder
from oocgbm.scan.routing import Router, RouteStep
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.scan.team_histograms import add_over_team, searched_by
from oocgbm.streaming.bins import BinPage, Bins, PageRequest
from oocgbm.streaming.plan import Panels
from oocgbm.streaming.traffic import Traffic
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import Node, Split
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import (
    BUCKET,
    ONE_CATEGORY,
    SPLIT,
    WRONG_SUMS,
    BestSplits,
    Buffer,
    Panel,
    RowLists,
    Searches,
    no_splits,
)


class Workspace(NamedTuple):
    """The device buffers that all the scanners of a run share."""

    histograms: Buffer
    """Room for histograms, as int64 [cells, 2]."""
    lists: RowLists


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
        panels: Panels,
        workspace: Workspace,
        traffic: Traffic | None = None,
    ) -> None:
        """The scanner reads the bins of `rows` from `bins`. `traffic`, if given, counts the scans."""
        self.rows, self.bins, self.slots = rows, bins, panels.slots
        self.holds_whole_histograms = len(panels.runs) == 1
        self._device, self._kernels, self._traffic = rows.device, rows.device.kernels, traffic
        self._router = Router(rows.device, rows.features, bins)
        self._panels = [layout.panel(groups) for groups in panels.runs]
        self._histograms = workspace.histograms[: panels.slots * panels.cells].reshape(panels.slots, panels.cells, 2)
        self._lists = workspace.lists
        self._masks = self._device.empty((0, layout.bands), np.uint32)
        self.set_layout(layout)

    def set_layout(self, layout: HistogramLayout) -> None:
        self.layout = layout
        self._tables = layout.placed(self._device.put)
        self._most_categories = layout.most_categories
        self._features: list[np.ndarray] = []
        self._allowed: dict[frozenset[int], np.ndarray] = {}

    def begin(self, batch: TreeBatch, mask_count: int) -> None:
        """Prepare to scan for `batch`: list the pages with its features, and allocate `mask_count` feature masks."""
        self._batch = batch
        features = [spec.features for spec in batch.own_specs]
        is_known = len(features) == len(self._features) and all(map(operator.is_, features, self._features))
        if len(self._masks) < mask_count:
            self._masks, is_known = self._device.empty((mask_count, self.layout.bands), np.uint32), False
        if not is_known:
            masks = np.stack([self.layout.mask_of(chosen) for chosen in features])
            self._pages = self._cut_pages(self.layout.groups_of(np.bitwise_or.reduce(masks)).astype(np.int32))
            if (team := self.rows.share.with_other_rows).size > 1:
                masks = np.stack([self.layout.mask_of(searched_by(team, chosen)) for chosen in features])
            self._device.upload(self._masks[: len(masks)], masks)
            self._features = features

    def _cut_pages(self, groups: np.ndarray) -> list[tuple[Panel, list[np.ndarray]]]:
        """Return each panel that has some of `groups`, with those groups cut into runs that fit one page."""
        step, pages = self.bins.page_groups, []
        for panel in self._panels:
            first, stop = np.searchsorted(groups, (panel.groups.start, panel.groups.stop)).tolist()
            if first < stop:
                pages.append((panel, [groups[at : min(at + step, stop)] for at in range(first, stop, step)]))
        return pages

    def scan(self, order: ScanOrder, parents: Sequence[Node] = (), gains: Buffer | None = None) -> list[Split]:
        """Return the best split for each of the order's searches, after applying the splits of `parents`.

        If `gains` is given, each feature's entry in it is raised to the best gain that the feature reaches.
        """
        device, kernels, spans, histograms = self._device, self._kernels, self.rows.spans, self._histograms
        node_count, team = order.node_buckets.shape[1], self.rows.share.with_other_rows
        parents = self.rows.apply_with_team(self.bins, parents, self._batch.trees, node_count)
        steps, rides_along = self._plan_routing(parents, node_count)
        requests = [
            PageRequest(span, groups)
            for index, (_, page_groups) in enumerate(self._pages)
            for span in spans
            for groups in ([step.groups for step in steps] if index == 0 and not rides_along else []) + page_groups
        ]
        node_buckets, buckets = device.put(order.node_buckets), device.put(np.array(order.buckets, BUCKET))
        searches, best = device.put(order.search_table()), device.put(no_splits(len(order.searches)))
        launches = order.launches()
        most_left = min(max(rules.most_left_categories for _, rules in launches), self._most_categories)
        categories = device.empty((len(order.searches), most_left), np.int32) if most_left else None
        sums = device.put(np.array(order.sums, np.int32)) if order.sums else None
        masks = (self._masks, self._allowed_masks(order))
        with self.bins.pages(requests) as pages:
            for index, (panel, page_groups) in enumerate(self._pages):
                kernels.clear_histograms(buckets, panel, histograms)
                # If there is only one span, its row lists serve every panel.
                lists_anew = index == 0 or len(spans) > 1
                if lists_anew:
                    bucket_rows = device.zeros(len(order.buckets) + len(order.sums), np.int64)
                for span in spans:
                    span_pages = itertools.repeat(next(pages)) if rides_along else pages
                    if lists_anew:
                        nodes, gradients = self._route(span, steps if index == 0 else [], span_pages)
                        kernels.list_rows(nodes, gradients, node_buckets, buckets, self._lists, bucket_rows)
                    for _ in page_groups:
                        next(span_pages).build_histograms(self._tables, self._lists, buckets, panel, histograms)
                counts = bucket_rows
                if team.size > 1:
                    slots = [int(slot) for slot, *_ in order.buckets]
                    counts = add_over_team(team, device, self.layout, panel, histograms, slots, bucket_rows)
                if sums is not None:
                    kernels.add_histograms(sums, panel, histograms, counts)
                for run, rules in launches:
                    found = BestSplits(best[run], None if categories is None else categories[run], gains)
                    question = Searches(searches[run], counts, rules, *masks)
                    kernels.find_splits(self._tables, panel, histograms, question, found)
        if self._traffic:
            self._traffic.passes += 1
        return self._fetch(BestSplits(best, categories))

    def best_of_team(self, splits: list[Split]) -> list[Split]:
        """Return each node's best split over all workers, given the best among the features that this one searched."""
        if self.rows.share.team.size == 1:
            return splits
        everyones = self.rows.share.team.gather(splits)
        return [
            max(rivals, key=lambda split: (split.gain, -split.feature, split.rows))
            for rivals in zip(*everyones, strict=True)
        ]

    def gains_of(self, gains: Buffer) -> np.ndarray:
        """Return the `gains` that `scan` recorded, as float32 [lines, features]. Only owned features' are valid."""
        own = self._device.get(gains)[:, self.layout.feature_lanes]
        return functools.reduce(np.maximum, self.rows.share.with_other_rows.gather(own))

    def _allowed_masks(self, order: ScanOrder) -> Buffer | None:
        """Upload and return the masks of features that interaction constraints allow in `order`, or None if none."""
        known, features_in = self._allowed, self._batch.constraints.features_in
        self._allowed = {
            sets: known[sets] if sets in known else self.layout.mask_of(features_in(sets)) for sets in order.allowed
        }
        return self._device.put(np.stack(list(self._allowed.values()))) if self._allowed else None

    def _fetch(self, found: BestSplits) -> list[Split]:
        splits = [Split(*fields) for fields in self._device.get(found.splits).view(SPLIT).reshape(-1).tolist()]
        for split in splits:
            if split.kind == WRONG_SUMS:
                raise Mismatch("a histogram does not add up to the totals of its node", split.feature)
        if found.categories is not None:
            for index, (split, bins) in enumerate(zip(splits, self._device.get(found.categories), strict=True)):
                if split.is_on_many_categories:
                    splits[index] = split._replace(categories=tuple(sorted(bins[: split.threshold].tolist())))
                elif split.kind == ONE_CATEGORY:
                    splits[index] = split._replace(categories=(split.threshold,))
        return splits

    def _plan_routing(self, parents: Sequence[Node], node_count: int) -> tuple[list[RouteStep], bool]:
        """Return the steps that apply the splits of `parents`, and whether the histograms' one page serves them too."""
        pages = [groups for _, page_groups in self._pages for groups in page_groups]
        if parents and len(pages) == 1:
            return [self._router.step(parents, self._batch.trees, node_count, pages[0])], True
        return self._router.steps(parents, self._batch.trees, node_count), False

    def _route(self, span: int, steps: list[RouteStep], pages: Iterator[BinPage]) -> tuple[Buffer, Buffer]:
        """Move a span's rows down the splits of `steps`, and return the span's "nodes" and "gradients" arrays."""
        state, trees = self.rows.state, self._batch.trees
        nodes = state["nodes"].load(span, trees)
        if steps:
            self._router.apply(steps, pages, nodes, state["nodes"].sums(span, trees))
            state["nodes"].save(span, trees)
        return nodes, state["gradients"].load(span, trees)


def unused(numbers: range, used: set[int]) -> Iterator[int]:
    return (number for number in numbers if number not in used)
