"""One scan of a table's bins: apply splits, list each node's rows, build histograms, and search them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.runtime import progress
from oocgbm.scan.order import ScanOrder
from oocgbm.scan.routing import Junctions, RouteStep
from oocgbm.scan.scan_tables import ScanTables, TableBuffer, TableSizes
from oocgbm.scan.team_histograms import add_over_team, searched_by
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.streaming.bins import NO_GROUPS, BinPage, Bins, PageRequest
from oocgbm.streaming.plan import Panels
from oocgbm.streaming.traffic import Traffic
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import NO_SETS, Found
from oocgbm_kernels.histogram_layout import HistogramLayout, LayoutTables
from oocgbm_kernels.records import (
    NODE_SEARCH,
    ROUTE,
    BestSplits,
    BucketedRows,
    Buffer,
    Opening,
    Panel,
    Routes,
    RowLists,
    Searches,
)
from oocgbm_kernels.rules import SplitRules

# A scan of more pages than this is long enough to need a progress bar, and to hide the work of preparing it.
_MOST_RESIDENT_PAGES = 4
_MOST_PREPARED = 256


class Workspace(NamedTuple):
    """The device buffers that all the scanners of a run share."""

    histograms: Buffer
    """Room for histograms, as int64 [cells, 2]."""
    lists: RowLists
    tables: TableBuffer
    most_opened_features: int


class _Search(NamedTuple):
    """The launches that cover a scan's searches, and their `Searches.allowed` and `BestSplits.feature_gains`."""

    launches: list[tuple[slice, SplitRules]]
    allowed: Buffer | None
    gains: Buffer | None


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
        self._prepared_in: Buffer = None
        self._prepared_gains: Buffer = None
        self.busy_levels = 1
        """How many levels of the last batch's trees had a fair share of the nodes that they could have had."""
        self.use(bins, layout)

    def use(self, bins: Bins, layout: HistogramLayout, spans: Sequence[int] | None = None) -> None:
        """Scan `bins` from now on, whose features lie in a histogram as `layout` says.

        If `spans` are given, the others must have no rows in the bag, and no splits can be applied.
        """
        self._spans = spans
        self.bins, self.layout, self.router = bins, layout, self.rows.router(bins)
        self._runs, cells, self.slots = self._cut_panels(layout.cell_starts, bins.page_groups)
        self.holds_whole_histograms = len(self._runs) == 1
        self._histograms = self._workspace.histograms[: self.slots * cells].reshape(self.slots, cells, 2)
        self._most_categories = layout.most_categories
        self._features: list[np.ndarray] = []
        self._allowed: dict[frozenset[int], np.ndarray] = {}
        self._groups = NO_GROUPS
        self._pages: list[tuple[Panel, list[PageRequest]]] = []
        self._resident_pages: list[BinPage] = []
        self._prepared: dict[tuple[object, ...], tuple[ScanTables, Callable[[], None]]] = {}
        vars(self).pop("_tables", None)

    @functools.cached_property
    def _tables(self) -> LayoutTables:
        return self.layout.placed(self._device.put)

    @property
    def _scanned_spans(self) -> Sequence[int]:
        return self.rows.spans if self._spans is None else self._spans

    def begin(self, batch: TreeBatch, mask_count: int) -> None:
        """Prepare to scan for `batch`: list the pages with its features, and allocate `mask_count` feature masks."""
        self._batch, most_left = batch, max(spec.settings.rules.most_left_categories for spec in batch.own_specs)
        self._most_left = min(most_left, self._most_categories)
        features = [spec.features for spec in batch.own_specs]
        is_known = len(features) == len(self._features) and all(map(operator.is_, features, self._features))
        if len(self._masks) < mask_count or self._masks.shape[1] != self.layout.bands:
            self._masks, is_known = self._device.empty((mask_count, self.layout.bands), np.uint32), False
            self._prepared = {}
        if not is_known:
            masks = np.stack([self.layout.mask_of(chosen) for chosen in features])
            groups = self.layout.groups_of(np.bitwise_or.reduce(masks)).astype(np.int32)
            if not np.array_equal(groups, self._groups):
                self._groups, self._pages, self._prepared = groups, self._cut_pages(groups, self._runs), {}
                self._resident_pages = self._find_resident_pages()
            if (team := self.rows.share.with_other_rows).size > 1:
                masks = np.stack([self.layout.mask_of(searched_by(team, chosen)) for chosen in features])
            self._device.upload(self._masks[: len(masks)], masks)
            self._features = features

    def _cut_pages(self, groups: np.ndarray, runs: Sequence[range]) -> list[tuple[Panel, list[PageRequest]]]:
        """Return each panel of `runs` that has some of `groups`, with the requests for their pages, in span 0."""
        step, pages = self.bins.page_groups, []
        for run in runs:
            panel = self.layout.panel(run)
            first, stop = np.searchsorted(groups, (run.start, run.stop)).tolist()
            dense = first + int(np.count_nonzero(groups[first:stop] < panel.groups.stop))
            requests = [PageRequest(0, groups[at : min(at + step, dense)]) for at in range(first, dense, step)]
            requests += [PageRequest(0, NO_GROUPS, sparse=panel.sparse)] if dense < stop else []
            pages += [(panel, requests)] if requests else []
        return pages

    def _find_resident_pages(self) -> list[BinPage]:
        """Return the pages of a scan, if it is short and needs nothing but kernels. Otherwise return none."""
        rows, requests = self.rows, [request for _, own in self._pages for request in own]
        is_simple = len(rows.plan.spans) == 1 == rows.share.with_other_rows.size and len(rows.spans) == 1
        if not (is_simple and len(requests) <= _MOST_RESIDENT_PAGES and rows.is_resident):
            return []
        pages = list(filter(None, map(self.bins.resident_page, requests)))
        return pages if len(pages) == len(requests) else []

    def scan(self, order: ScanOrder, junctions: Junctions | None = None, gains: Buffer | None = None) -> Found:
        """Return the best split for each of the order's searches, after sending the rows down any `junctions`.

        If `gains` is given, each feature's entry in it is raised to the best gain that the feature reaches.
        """
        sizes, launches = TableSizes.of(order, self._most_left), order.launches()
        junctions = self.rows.apply_with_team(self.bins, junctions, self._batch.trees, sizes.nodes[1])
        if self._resident_pages and len(launches) == 1 and order.sums is None and not order.nodes.rules.choices:
            tables = self._scan_resident(order, sizes, _Search(launches, None, gains), junctions)
        else:
            searches, allowed = self._with_allowed_masks(order)
            tables = ScanTables(self._device, self._workspace.tables, sizes)
            tables.send(order, searches)
            self._scan_pages(order, tables, _Search(launches, allowed, gains), junctions)
        self.count_scan()
        return tables.fetch()

    @property
    def can_open(self) -> bool:
        """Whether `scan_opening` can scan for the current batch."""
        is_resident = bool(self._resident_pages and self.router.resident_page) and self.rows.share.team.size == 1
        return is_resident and not self._most_left and len(self.bins.places) <= self._workspace.most_opened_features

    def scan_opening(self, order: ScanOrder, gains: Buffer | None) -> tuple[np.ndarray, np.ndarray]:
        """Scan for roots and the levels of `order.first_masks`. Return the `searches` and `splits` of an `Opening`."""
        sizes = TableSizes.of(order, most_left=0)
        tables = self._scan_resident(order, sizes, _Search(order.launches(), None, gains), None)
        searches = np.empty(sizes.searches, NODE_SEARCH)
        return searches, tables.fetch(searches).splits

    def count_scan(self) -> None:
        if self._traffic:
            self._traffic.passes += 1

    def scan_all(self, orders: Sequence[ScanOrder], junctions: Junctions | None, gains: Buffer | None) -> list[Found]:
        """Like `scan`, for several orders that use the same slots. The first has the most searches.

        If a page has all the rows, each order takes its turn on it, and so they need only one scan between them.
        """
        is_whole = len(self._scanned_spans) == 1 == self.rows.share.with_other_rows.size
        if len(orders) == 1 or self._resident_pages or not is_whole or len(self.bins.places.sparse):
            return [self.scan(order, None if index else junctions, gains) for index, order in enumerate(orders)]
        (span,), shape, step = self._scanned_spans, orders[0].node_buckets.shape, self.bins.page_groups
        steps = self.router.steps(self.rows.apply_with_team(self.bins, junctions, self._batch.trees, shape[1]), shape)
        with self.router.pages(steps, [span]) as pages:
            self._route(span, steps, pages)
        panels = self._cut_pages(
            self._groups, [run[at : at + step] for run in self._runs for at in range(0, len(run), step)]
        )
        parts: list[tuple[ScanOrder, ScanTables, _Search]] = []
        for order in orders:
            (searches, allowed), sizes = self._with_allowed_masks(order), TableSizes.of(order, self._most_left)
            buffer, scratch = (
                (TableBuffer(self._device), parts[0][1].best.candidates) if parts else (self._workspace.tables, None)
            )
            (tables := ScanTables(self._device, buffer, sizes, scratch)).send(order, searches)
            parts.append((order, tables, _Search(order.launches(), allowed, gains)))
        with self.bins.pages([request._replace(span=span) for _, (request,) in panels]) as pages:
            for panel, page in zip(panels, pages, strict=True):
                for order, tables, search in parts:
                    self._device.clear(tables.bucket_rows)
                    for call in self._calls(order, tables, search, [panel], iter([page])):
                        call()
        self.count_scan()
        return [tables.fetch() for _, tables, _ in parts]

    def _scan_pages(self, order: ScanOrder, tables: ScanTables, search: _Search, junctions: Junctions | None) -> None:
        steps, rides_along = self._plan_routing(junctions, order.node_buckets.shape[1])
        requests = [
            PageRequest(span, *request[1:])
            for index, (_, own) in enumerate(self._pages)
            for span in self._scanned_spans
            for request in ([step.request(0) for step in steps] if index == 0 and not rides_along else []) + own
        ]
        with self.bins.pages(requests) as pages:
            for call in self._calls(order, tables, search, self._pages, pages, steps, rides_along):
                call()

    def _scan_resident(
        self, order: ScanOrder, sizes: TableSizes, search: _Search, junctions: Junctions | None
    ) -> ScanTables:
        """Scan the resident pages. Scans of equal sizes make the same calls, so those are prepared only once."""
        steps, router, routes, trees = self.router.steps(junctions, sizes.nodes), self.router, None, self._batch.trees
        if steps and router.resident_page:
            routes = steps[0].routes()
        elif steps:
            with router.pages(steps, [0]) as pages:
                self._route(0, steps, pages)
        elif order.first_masks:
            routes = Routes(np.zeros(sizes.nodes, ROUTE), NO_SETS)
        if routes:
            sizes = sizes._replace(set_words=1 << len(routes.sets).bit_length())
        key, buffer = (sizes, trees, search.launches[0][1]), self._workspace.tables
        if self._prepared_in is not buffer.current or self._prepared_gains is not search.gains:
            self._prepared, self._prepared_in, self._prepared_gains = {}, buffer.current, search.gains
        if key not in self._prepared:
            tables = ScanTables(self._device, buffer, sizes)
            if len(self._prepared) == _MOST_PREPARED:
                self._prepared.clear()
            calls = self._resident_calls(order, tables, search, applies_routes=bool(routes))
            self._prepared[key] = tables, self._kernels.prepare(list(calls))
        tables, run = self._prepared[key]
        tables.send(order, order.searches, routes)
        run()
        progress.beat()
        return tables

    def _resident_calls(
        self, order: ScanOrder, tables: ScanTables, search: _Search, applies_routes: bool
    ) -> Iterator[Callable[[], None]]:
        page, nodes, trees = self.router.resident_page, self.rows.state["nodes"], self._batch.trees
        state = nodes.load(0, trees), nodes.sums(0, trees)
        routing = [functools.partial(page.route_rows, tables.routes, *state)] if page and applies_routes else []
        if not order.first_masks:
            yield from routing
            yield from self._calls(order, tables, search, self._pages, iter(self._resident_pages))
            return
        own = (tables.searches, tables.best.splits, tables.buckets, tables.node_buckets, tables.routes.table)
        opening = Opening(*own, *self.router.feature_routes)
        for depth in range(1 + len(order.first_masks)):
            if depth:
                yield functools.partial(self._kernels.open_level, opening, depth, order.first_masks[depth - 1])
                yield from routing
            yield from self._calls(order, tables.of_level(depth), search, self._pages, iter(self._resident_pages))

    def _calls(
        self,
        order: ScanOrder,
        tables: ScanTables,
        search: _Search,
        panels: Sequence[tuple[Panel, list[PageRequest]]],
        pages: Iterator[BinPage],
        steps: Sequence[RouteStep] = (),
        rides_along: bool = False,
    ) -> Iterator[Callable[[], None]]:
        """Yield the kernel calls of a scan. Unless all is resident, each must be made before the next is taken."""
        device, kernels, spans, histograms = self._device, self._kernels, self._scanned_spans, self._histograms
        lists, team, call = self._workspace.lists, self.rows.share.with_other_rows, functools.partial
        sums = None if order.sums is None else device.put(order.sums)
        for index, (panel, own) in enumerate(panels):
            yield call(kernels.clear_histograms, tables.buckets, panel, histograms)
            # If there is only one span, its row lists serve every panel. Sparse features need no lists.
            lists_anew = index == 0 or (len(spans) > 1 and not own[0].sparse)
            if lists_anew and index > 0:
                device.clear(tables.bucket_rows)
            for span in spans:
                span_pages = itertools.repeat(next(pages)) if rides_along else pages
                if index == 0 or len(spans) > 1:
                    state = self._route(span, steps if index == 0 else [], span_pages)
                    bucketed = BucketedRows(*state, tables.node_buckets, tables.buckets)
                if lists_anew:
                    yield call(kernels.list_rows, bucketed, lists, tables.bucket_rows)
                for _ in own:
                    yield call(next(span_pages).build_histograms, self._tables, bucketed, lists, panel, histograms)
            counts = tables.bucket_rows
            if team.size > 1:
                slots = order.buckets["slot"].tolist()
                counts = add_over_team(team, device, self.layout, panel, histograms, slots, counts)
            if sums is not None:
                yield call(kernels.add_histograms, sums, panel, histograms, counts)
            for run, rules in search.launches:
                best, candidates, categories, _ = tables.best
                found = BestSplits(best[run], candidates, None if categories is None else categories[run], search.gains)
                question = Searches(tables.searches[run], counts, rules, self._masks, search.allowed)
                yield call(kernels.find_splits, self._tables, panel, histograms, question, found)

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

    def _with_allowed_masks(self, order: ScanOrder) -> tuple[np.ndarray, Buffer | None]:
        """Return the order's searches, and on the device the masks of interaction constraints that they then index."""
        if not (choices := order.nodes.rules.choices):
            return order.searches, None
        searches, known, features_in = order.searches.copy(), self._allowed, self._batch.constraints.features_in
        used, searches["allowed_mask"] = np.unique(searches["allowed_mask"], return_inverse=True)
        self._allowed = {
            sets: known[sets] if sets in known else self.layout.mask_of(features_in(sets))
            for sets in map(choices.__getitem__, used.tolist())
        }
        return searches, self._device.put(np.stack(list(self._allowed.values())))

    def _plan_routing(self, junctions: Junctions | None, node_count: int) -> tuple[list[RouteStep], bool]:
        """Return the steps that apply `junctions`, and whether the histograms' one page serves them too."""
        pages, shape = [request for _, own in self._pages for request in own], (len(self._batch.trees), node_count)
        if junctions and len(pages) == 1 and not pages[0].sparse:
            return [RouteStep(junctions, shape, self.rows.features, self.bins.places, pages[0].groups)], True
        return self.router.steps(junctions, shape), False

    def _route(self, span: int, steps: Sequence[RouteStep], pages: Iterator[BinPage]) -> tuple[Buffer, Buffer]:
        """Move a span's rows down the splits of `steps`, and return the span's "nodes" and "gradients" arrays."""
        state, trees = self.rows.state, self._batch.trees
        nodes = state["nodes"].load(span, trees)
        if steps:
            self.router.apply(steps, pages, nodes, state["nodes"].sums(span, trees))
            state["nodes"].save(span, trees)
        return nodes, self.rows.summed.load(span, trees)
