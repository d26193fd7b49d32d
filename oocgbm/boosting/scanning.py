"""Finds splits by scanning the training rows of this process: partition, histograms, search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.fixed_point import TreeScales
from oocgbm.boosting.nodes import Node, Split
from oocgbm.boosting.routing import RouteStep, route_steps, route_table
from oocgbm.boosting.rows import TrainingRows
from oocgbm.streaming.pager import PageRequest
from oocgbm.streaming.plan import Plan
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels.layout import HistogramLayout
from oocgbm_kernels.records import BUCKET, MAX_BUCKETS, QUERY, SPLIT, Bag, Buffer, Page, Panel, no_splits
from oocgbm_kernels.rules import SplitRules


class Workspace:
    """The device buffers that split finding uses for a whole run."""

    def __init__(self, rows: TrainingRows, layout: HistogramLayout, plan: Plan, traffic: Traffic) -> None:
        device = rows.device
        self.rows, self.layout, self.plan, self.traffic = rows, layout, plan, traffic
        self.tables = layout.placed(device.put)
        self.panels = [layout.panel(groups) for groups in plan.panels]
        self.histograms = device.empty((plan.histogram_slots, plan.panel_cells, 2), np.int64)
        self._masks = device.empty((0, layout.bands), np.uint32)
        capacity = plan.trees_at_once * max(rows.plan.span_rows)
        self.lists = device.kernels.new_row_lists(capacity, min(plan.histogram_slots, MAX_BUCKETS))

    def masks(self, count: int) -> Buffer:
        """uint32 [count or more, bands]. Made on demand, since `num_leaves` can be reset."""
        if len(self._masks) < count:
            self._masks = self.rows.device.empty((count, self.layout.bands), np.uint32)
        return self._masks


@dataclass(frozen=True)
class Batch:
    """What stays the same while some trees of a round grow."""

    trees: range
    leaves: int
    scales: Sequence[TreeScales]
    """For every tree of the round."""
    feature_masks: np.ndarray
    """uint32 [len(trees), bands]."""
    bag: Bag
    rules: SplitRules


class _Held(NamedTuple):
    """Where a searched node's histogram and its mask of splittable features are."""

    slot: int
    mask: int


class _Search(NamedTuple):
    node: Node
    parent: Node | None
    parent_mask: int
    sibling: Node | None = None
    """If set, the node's histogram is its parent's less this one's."""


class ScanningFinder:
    """The `SplitFinder` for one batch of trees.

    If the plan has room for whole histograms, each stays until its node is split, and only the smaller child is
    built from rows. Otherwise every node is built, one panel of features at a time.
    """

    def __init__(self, workspace: Workspace, batch: Batch) -> None:
        self._work, self._rows, self._batch = workspace, workspace.rows, batch
        self._device, self._kernels = self._rows.device, self._rows.device.kernels
        self._lines = slice(batch.trees.start, batch.trees.stop)
        self._subtracts = workspace.plan.keeps_parents(len(batch.trees), batch.leaves)
        self._held: dict[Node, _Held] = {}
        self._node_count = 1
        self._mask_count = 2 * (batch.leaves + 1) * len(batch.trees)
        self._masks = workspace.masks(self._mask_count)
        self._device.upload(self._masks[: len(batch.trees)], batch.feature_masks)
        self._pages_by_panel = self._cut_pages()

    def search_roots(self, roots: Sequence[Node]) -> list[Split]:
        for span in self._rows.spans:
            nodes = self._rows.state["nodes"].blank(span, self._lines)
            self._kernels.start_trees(nodes, int(self._rows.plan.span_starts[span]), self._batch.bag)
            self._rows.state["nodes"].save(span, self._lines)
        return self._search([_Search(root, None, root.tree - self._batch.trees.start) for root in roots], [])

    def search_children(self, parents: Sequence[Node]) -> list[Split]:
        self._held = {parent: self._held[parent] for parent in parents}
        self._node_count = max(self._node_count, *(parent.children[1].number + 1 for parent in parents))
        searches = []
        for parent in parents:
            left, right = parent.children
            larger = left if 2 * parent.split.left_rows > parent.split.rows else right
            for child, sibling in ((left, right), (right, left)):
                subtracted = sibling if self._subtracts and child is larger else None
                searches.append(_Search(child, parent, self._held[parent].mask, subtracted))
        return self._search(searches, parents)

    def _cut_pages(self) -> list[tuple[Panel, list[np.ndarray]]]:
        """The groups of each page of a span, panel by panel. Groups with no feature in play are left out."""
        groups = self._work.layout.groups_of(np.bitwise_or.reduce(self._batch.feature_masks)).astype(np.int32)
        step, pages_by_panel = self._rows.plan.page_groups, []
        for panel in self._work.panels:
            first, stop = np.searchsorted(groups, (panel.groups.start, panel.groups.stop)).tolist()
            if first < stop:
                pages_by_panel.append((panel, [groups[at : min(at + step, stop)] for at in range(first, stop, step)]))
        return pages_by_panel

    def _search(self, searches: list[_Search], parents: Sequence[Node]) -> list[Split]:
        """In one scan, unless there are more nodes than histograms."""
        slot_count = self._work.plan.histogram_slots
        free_masks = _unused(
            range(len(self._batch.trees), self._mask_count), {held.mask for held in self._held.values()}
        )
        free_slots = _unused(range(slot_count), {held.slot for held in self._held.values()})
        step = MAX_BUCKETS if self._subtracts else min(slot_count, MAX_BUCKETS)
        for index, search in enumerate(searches):
            if search.sibling and search.parent:
                slot = self._held[search.parent].slot
            else:
                slot = next(free_slots) if self._subtracts else index % step
            self._held[search.node] = _Held(slot, next(free_masks))
        splits = []
        for first in range(0, len(searches), step):
            splits += self._scan(searches[first : first + step], parents if first == 0 else [])
        return splits

    def _scan(self, searches: list[_Search], parents: Sequence[Node]) -> list[Split]:
        device, kernels, work, spans = self._device, self._kernels, self._work, self._rows.spans
        node_buckets, buckets, queries = map(device.put, self._tables(searches))
        best = device.put(no_splits(len(searches)))
        steps, rides_along = self._plan_routing(parents)
        requests = [
            PageRequest(span, groups)
            for index, (_, page_groups) in enumerate(self._pages_by_panel)
            for span in spans
            for groups in ([step.groups for step in steps] if index == 0 and not rides_along else []) + page_groups
        ]
        work.traffic.passes += 1
        with self._rows.pager.pages(self._rows.cache, requests) as pages:
            for index, (panel, page_groups) in enumerate(self._pages_by_panel):
                kernels.clear_histograms(buckets, panel, work.histograms)
                # The lists of a lone span serve every panel.
                lists_anew = index == 0 or len(spans) > 1
                if lists_anew:
                    bucket_rows = device.zeros(len(buckets), np.int64)
                for span in spans:
                    page = None
                    if lists_anew:
                        page = self._list_span(
                            span, steps if index == 0 else [], pages, node_buckets, buckets, bucket_rows
                        )
                    for _ in page_groups:
                        page = page if page and rides_along else next(pages)
                        kernels.build_histograms(page, work.tables, work.lists, buckets, panel, work.histograms)
                kernels.find_splits(
                    work.tables, panel, work.histograms, queries, bucket_rows, self._batch.rules, self._masks, best
                )
        return list(map(Split._make, device.get(best).view(SPLIT).reshape(-1).tolist()))

    def _list_span(
        self,
        span: int,
        steps: list[RouteStep],
        pages: Iterator[Page],
        node_buckets: Buffer,
        buckets: Buffer,
        bucket_rows: Buffer,
    ) -> Page | None:
        """Applies the splits to a span and lists its rows. Returns the last page that this took."""
        state, page = self._rows.state, None
        nodes = state["nodes"].load(span, self._lines)
        for step in steps:
            page = next(pages)
            self._kernels.route_rows(page, step.routes, nodes)
        if steps:
            state["nodes"].save(span, self._lines)
        gradients = state["gradients"].load(span, self._lines)
        self._kernels.list_rows(nodes, gradients, node_buckets, buckets, self._work.lists, bucket_rows)
        return page

    def _plan_routing(self, parents: Sequence[Node]) -> tuple[list[RouteStep], bool]:
        """The steps that apply these splits, and whether they ride along on the one page that a span needs anyway."""
        if not parents:
            return [], False
        features, trees = self._rows.features, self._batch.trees
        pages = [groups for _, page_groups in self._pages_by_panel for groups in page_groups]
        if len(pages) == 1:
            table = route_table(features, parents, trees, self._node_count, pages[0])
            return [RouteStep(pages[0], self._device.put(table))], True
        page_groups = self._rows.plan.page_groups
        return list(route_steps(self._device, features, parents, trees, self._node_count, page_groups)), False

    def _tables(self, searches: list[_Search]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each node's bucket, the BUCKET of each node that is built from rows, and a QUERY for each search."""
        trees, held = self._batch.trees, self._held
        bucket_of = {node: index for index, node in enumerate(search.node for search in searches if not search.sibling)}
        node_buckets = np.full((len(trees), self._node_count), -1, np.int32)
        buckets, queries = [], []
        for node, parent, parent_mask, sibling in searches:
            gradient_scale, hessian_scale = (scale.histogram for scale in self._batch.scales[node.tree])
            if not sibling:
                node_buckets[node.tree - trees.start, node.number] = bucket_of[node]
                buckets.append((held[node].slot, gradient_scale, hessian_scale))
            queries.append(
                (
                    *(parent.split.rows if parent else 0, node.output, 1 / gradient_scale, 1 / hessian_scale),
                    *(held[node].slot, held[sibling].slot if sibling else -1, bucket_of[sibling or node]),
                    *(parent_mask, held[node].mask, parent is None),
                )
            )
        return node_buckets, np.array(buckets, BUCKET), np.array(queries, QUERY)


def _unused(numbers: range, used: set[int]) -> Iterator[int]:
    return (number for number in numbers if number not in used)
