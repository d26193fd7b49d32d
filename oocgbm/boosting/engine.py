"""Builds a design's buffers, caches and rows on the device, and wires up the way of growing that it calls for."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.growth import Growth
from oocgbm.boosting.job import Design
from oocgbm.boosting.look_ahead import LookAhead
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.rows import ScoredRows, TrainingRows
from oocgbm.boosting.sampling import usable_features
from oocgbm.boosting.scanner import Scanner, Workspace
from oocgbm.boosting.targets import Targets
from oocgbm.boosting.working_features import WorkingFeatures
from oocgbm.boosting.working_rows import WorkingRows
from oocgbm.boosting.working_sets import WorkingSets
from oocgbm.dataset import Dataset
from oocgbm.params import Params
from oocgbm.resources import scratch_folder, thread_count, total_memory
from oocgbm.selection import RowSelection
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.copied_bins import CopiedBins
from oocgbm.streaming.pager import Pager, StoredBins
from oocgbm.streaming.reader import StripReader
from oocgbm.streaming.row_state import Memory
from oocgbm.streaming.spill import SpillFile
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels.layout import HistogramLayout
from oocgbm_kernels.records import CELL_BYTES, MAX_BUCKETS


class Source(NamedTuple):
    cache: TileCache
    targets: Targets
    selections: Sequence[RowSelection]
    """For the training data, each fold's training rows; for a validation set, its rows."""
    data: Dataset


@dataclass
class Engine:
    training: TrainingRows
    validation: list[ScoredRows]
    growth: Growth
    trees_at_once: int
    traffic: Traffic


def reads_directly(params: Params, store_bytes: int) -> bool:
    """A cyclic scan of more than RAM holds gets nothing from the page cache."""
    return store_bytes > total_memory() if params.direct_io is None else params.direct_io


@contextlib.contextmanager
def open_engine(params: Params, design: Design, sources: Sequence[Source]) -> Iterator[Engine]:
    """`sources` are the training data and then the validation sets. Their device must be active."""
    plan, caches, traffic = design.plan, [source.cache for source in sources], Traffic()
    device = caches[0].device
    for cache, table in zip(caches, plan.tables, strict=False):
        cache.adopt(table)
    device.reset_peak()
    direct = reads_directly(params, sum(table.shape.rows * table.shape.row_bytes for table in plan.tables))
    with (
        contextlib.closing(StripReader(device, plan, direct, traffic)) as reader,
        contextlib.closing(SpillFile(device, scratch_folder(params), plan.piece_bytes, traffic)) as spill,
    ):
        try:
            pager, memory = Pager(device, plan, reader, traffic), Memory(device, spill, traffic, plan.piece_bytes)
            parts = [(cache.plan, memory, cache.store.features, StoredBins(cache, pager)) for cache in caches]
            training = TrainingRows(*parts[0], Objective.from_params(params))
            validation = [ScoredRows(*part) for part in parts[1:]]
            growth = _Assembly(params, design, sources[0], training, memory).growth()
            for cache in caches:
                cache.load(reader, traffic)
            _load_targets(training, sources[0])
            yield Engine(training, validation, growth, plan.trees_at_once, traffic)
        finally:
            # Copies that are still under way must not outlive their pinned buffers.
            device.synchronize()


def _load_targets(rows: TrainingRows, source: Source) -> None:
    rows.fill("labels", [source.targets.labels])
    if source.targets.weights:
        rows.fill("weights", [source.targets.weights])
    if "selected" in rows.state:
        rows.fill("selected", [selection.mask for selection in source.selections])


class _Assembly:
    def __init__(self, params: Params, design: Design, source: Source, rows: TrainingRows, memory: Memory) -> None:
        self._params, self._design, self._source, self._rows, self._memory = params, design, source, rows, memory
        self._plan = plan = design.plan
        self._usable = np.setdiff1d(usable_features(params, source.cache.store), source.data._ignored_features())
        self._folds = len(source.selections)
        listed = plan.trees_at_once * max(max(table.span_rows) for table in plan.tables if table.shape.grows_trees)
        buckets = min(plan.trees_at_once * max(plan.job.leaves, plan.job.survey_slots), MAX_BUCKETS)
        histograms = memory.device.empty((plan.histogram_bytes // CELL_BYTES, 2), np.int64)
        self._workspace = Workspace(histograms, memory.device.kernels.new_row_lists(listed, buckets))

    def growth(self) -> Growth:
        plan, slots = self._plan, self._design.slots
        if plan.job.scans_rarely:
            return self._working_sets()
        plain = self._store_scanner(plan.job.leaves)
        if slots is None:
            return Growth(plain, self._usable, self._folds)
        copied = CopiedBins(slots.places, plan.tables[0], self._memory)
        guesser = self._scanner(self._rows, copied, slots.layout(), plan.job.leaves)
        surveyor = self._store_scanner(plan.job.survey_slots)
        always = bool(self._params.look_ahead)
        return LookAhead(plain, surveyor, guesser, copied, slots, self._usable, self._folds, always)

    def _working_sets(self) -> WorkingSets:
        design, plan, source, rows, slots = self._design, self._plan, self._source, self._rows, self._design.slots
        table = plan.tables[-1 if design.samples_rows else 0]
        copied = CopiedBins(slots.places if slots else rows.bins.places, table, self._memory)
        features = sample = None
        if slots and design.working_features:
            surveyor = self._store_scanner(plan.job.survey_slots)
            sizes = (design.working_features, self._folds, plan.job.survey_slots // 2)
            features = WorkingFeatures(surveyor, self._usable, *sizes), slots
        if design.samples_rows and design.working_rows:
            rows = TrainingRows(table, self._memory, rows.features, copied, rows.objective)
            threads = thread_count(self._params)
            sample = WorkingRows(self._rows, rows, source.targets, source.selections, design.working_rows, threads)
        scanner = self._scanner(rows, copied, slots.layout() if slots else design.layout, plan.job.leaves)
        return WorkingSets(scanner, copied, self._rows, self._usable, self._folds, features, sample)

    def _store_scanner(self, slots_per_tree: int) -> Scanner:
        return self._scanner(self._rows, self._rows.bins, self._design.layout, slots_per_tree, self._memory.traffic)

    def _scanner(
        self,
        rows: TrainingRows,
        bins: Bins,
        layout: HistogramLayout,
        slots_per_tree: int,
        traffic: Traffic | None = None,
    ) -> Scanner:
        panels = self._plan.panels(layout.cell_starts, slots_per_tree, bins.page_groups)
        return Scanner(rows, bins, layout, panels, self._workspace, traffic)
