"""Allocates the device memory that a `Design` plans, loads the caches of bins, and builds the chosen mode."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from oocgbm.boosting.cox_rows import Cox
from oocgbm.boosting.dropped_trees import DroppedTrees
from oocgbm.boosting.evaluation import SortBuffer
from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.ranking_rows import Ranking
from oocgbm.boosting.training_protocol import Probe
from oocgbm.metrics.row_sums import Workplace
from oocgbm.modes.feature_scores import FeatureScorer
from oocgbm.modes.look_ahead import LookAhead
from oocgbm.modes.plain import Mode, ModeState
from oocgbm.modes.tree_features import TreeFeatures
from oocgbm.modes.working_copy import WorkingCopy
from oocgbm.modes.working_features import Choice, WorkingFeatures
from oocgbm.modes.working_rows import WorkingRows
from oocgbm.modes.working_sets import WorkingSets
from oocgbm.planning.design import Design
from oocgbm.runtime.resources import Resources, scratch_folder, thread_count
from oocgbm.runtime.team import Share
from oocgbm.scan.losses import ModelLoss
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.row_tables import ScoredRows
from oocgbm.scan.scan_tables import TableBuffer
from oocgbm.scan.scanner import Scanner, Workspace
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.selection import RowSelection
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.copied_bins import CopiedBins
from oocgbm.streaming.pager import Pager
from oocgbm.streaming.plan import Panels, Plan
from oocgbm.streaming.reader import ChunkReader, reads_directly
from oocgbm.streaming.repacking import PackBuffer
from oocgbm.streaming.row_state import Memory, SpillFile
from oocgbm.streaming.stored_bins import StoredBins
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm.training_data.targets import Targets
from oocgbm_kernels import Device
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import CELL_BYTES, LANES, MAX_BUCKETS


class CoupledLoss(Protocol):
    """A loss in which a row's gradient depends on other rows, as lambdarank's does on the rest of its query."""

    def begin_round(self, index: int) -> None:
        """Give the training rows their gradients for round number `index`."""

    def state(self) -> ModeState:
        """Return what a checkpoint must save of the loss. Each value is a list with an entry for each model."""


@dataclass
class Engine:
    """What a started trainer works on: the training and validation rows with their state, and the mode."""

    training: TrainingRows
    others: list[ScoredRows]
    """Tables that are scored but not trained on: the validation sets, then any that `Workload.of_share` adds."""
    mode: Mode
    trees_at_once: int
    workplace: Workplace
    metric_constants: dict[Probe, dict[str, Any]] = field(default_factory=dict)
    coupled: CoupledLoss | None = None
    dropped: DroppedTrees | None = None

    def keep_models(self, spec: RunSpec, remaining: Remaining) -> None:
        """Forget all but the `remaining` models, which are those of `spec`."""
        for part in filter(None, (self.dropped, self.mode, *self.others)):
            part.keep_models(remaining)
        if self.coupled:
            state = {name: remaining.of(by_model) for name, by_model in self.coupled.state().items()}
            self.coupled = coupled_loss(spec, self, state)


@contextlib.contextmanager
def open_engine(
    spec: RunSpec, resources: Resources, share: Share, design: Design, caches: Sequence[TileCache], traffic: Traffic
) -> Iterator[Engine]:
    """Allocate and yield an `Engine` for `design`. `caches`, one for each stored table, must use the active device."""
    plan, threads = design.plan, thread_count(resources)
    device = caches[0].device
    for cache, table in zip(caches, plan.tables, strict=False):
        cache.adopt(table)
    if design.slots:
        design.slots.clear()  # An earlier engine may have filled the slots.
    device.reset_peak()
    direct = reads_directly(resources.direct_io, sum(table.shape.stored_bytes for table in plan.tables))
    with (
        contextlib.closing(ChunkReader(device, plan, direct, traffic)) as reader,
        contextlib.closing(SpillFile(device, scratch_folder(resources), plan.transfer_bytes, traffic)) as spill,
    ):
        try:
            pager, pack_buffer = Pager(device, plan, reader, traffic), PackBuffer(device, plan.pack_bytes)
            stored = [StoredBins(cache, pager, pack_buffer) for cache in caches]
            with traffic.spending("cache"):
                for cache, bins in zip(caches, stored, strict=True):
                    cache.load(bins, pager, traffic)
            workspace = _new_workspace(device, plan)
            spare = workspace.histograms.reshape(-1).view(np.uint8)
            memory = Memory(device, spill, traffic, plan.transfer_bytes, spare, pack_buffer, pager.load_bytes)
            parts = [
                (cache.plan, memory, cache.store.features, bins) for cache, bins in zip(caches, stored, strict=True)
            ]
            training = TrainingRows(*parts[0], _losses(spec, device), share)
            others = [ScoredRows(*part) for part in parts[1:]]
            mode = _Assembly(spec, design, training, memory, workspace, threads).mode(stored[0])
            for number, rows in enumerate([training, *others][: len(spec.data.sets)]):
                _load_targets(rows, spec.targets(number), spec.selections(number))
            sort_room = None if device.is_host else SortBuffer(device, spare, plan.sort_bytes)
            workplace = Workplace(device, plan.metric_bytes, threads, share.team, sort_room)
            yield Engine(training, others, mode, plan.trees_at_once, workplace)
        finally:
            # Copies that are still under way must not outlive their pinned buffers.
            device.synchronize()


def _losses(spec: RunSpec, device: Device) -> list[ModelLoss]:
    return [
        ModelLoss.on_device(device, model.trees, model.objective, model.baseline, strategy.fixed_scores)
        for model, strategy in zip(spec.models, spec.new_strategies(), strict=True)
    ]


def coupled_loss(spec: RunSpec, engine: Engine, state: ModeState) -> CoupledLoss | None:
    """Return the run's loss if it is a `CoupledLoss`. `state` has what that saved after the latest round."""
    objective, queries = spec.models[0].objective, spec.data.sets[0].queries
    if objective.needs_queries and queries:
        return Ranking(engine.training, spec.models, queries, engine.workplace.threads, state)
    return Cox(engine.training, spec.models) if objective.name == "cox" else None


def _new_workspace(device: Device, plan: Plan) -> Workspace:
    listed = plan.trees_at_once * max(max(table.span_rows) for table in plan.tables if table.shape.grows_trees)
    buckets = min(plan.trees_at_once * max(plan.job.leaves, plan.job.survey_slots), MAX_BUCKETS)
    # On the CPU, a bin that has been damaged in memory must not reach beyond the buffer. Unused pages cost nothing.
    cells, guard = plan.histogram_bytes // CELL_BYTES, LANES << (16 if plan.job.most_bins > 256 else 8)
    histograms = device.empty((cells + guard * device.is_host, 2), np.int64)[:cells]
    lists = device.kernels.new_row_lists(listed, buckets)
    return Workspace(histograms, lists, TableBuffer(device), plan.most_opened_features)


def _load_targets(rows: ScoredRows, targets: Sequence[Targets], selections: Sequence[RowSelection]) -> None:
    rows.fill("labels", [own.labels for own in targets])
    if "weights" in rows.state:
        rows.fill("weights", [own.weights or (lambda start, stop: np.ones(stop - start)) for own in targets])
        rows.unweighted = {model for model, own in enumerate(targets) if not own.weights}
    if "selected" in rows.state:
        rows.fill("selected", [selection.mask for selection in selections])


class _Assembly:
    """Builds the `Mode` that a `Design` chose, with its scanners and any buffers for bins copied from the store."""

    def __init__(
        self, spec: RunSpec, design: Design, rows: TrainingRows, memory: Memory, workspace: Workspace, threads: int
    ) -> None:
        self._spec, self._design, self._plan = spec, design, design.plan
        self._rows, self._memory, self._workspace = rows, memory, workspace
        self._usable, self._threads = [model.usable_features for model in spec.models], threads

    def mode(self, stored: StoredBins) -> Mode:
        plan, slots = self._plan, self._design.slots
        if plan.job.scans_rarely:
            return self._working_sets(stored)
        plain = self._store_scanner(plan.job.leaves)
        features, table, drawn = self._rows.features, plan.tables[0], None
        if plan.job.narrows:
            has_copy = table.shape.has_copies and not slots
            copy = CopiedBins(stored.places, features, table, self._memory) if has_copy else None
            drawn = TreeFeatures(stored, self._design.layout, features, copy)
        if slots is None:
            return Mode(plain, self._usable, drawn)
        copied = CopiedBins(slots.places(), features, table, self._memory)
        guesser = self._scanner(self._rows, copied, slots.layout(), plan.job.leaves)
        surveyor = self._store_scanner(plan.job.survey_slots)
        always = bool(self._spec.choice.look_ahead)
        return LookAhead(plain, surveyor, guesser, copied, slots, self._usable, drawn, always)

    def _working_sets(self, stored: StoredBins) -> WorkingSets:
        design, plan, rows, slots = self._design, self._plan, self._rows, self._design.slots
        table = plan.tables[-1 if design.samples_rows else 0]
        copied = CopiedBins(slots.places() if slots else rows.bins.places, rows.features, table, self._memory)
        features = sample = None
        if design.samples_rows and design.sizes.rows:
            rows = TrainingRows(table, self._memory, rows.features, copied, rows.losses, rows.share)
            selections = [model.rows for model in self._spec.models]
            sample = WorkingRows(self._rows, rows, self._spec.targets(), selections, design.sizes.rows, self._threads)
        new_scanner = functools.partial(self._scanner, rows, slots_per_tree=plan.job.leaves)
        if slots:
            regions = [model % design.regions for model in rows.models]
            features = self._working_features(stored), WorkingCopy(copied, slots, regions, new_scanner)
        scanner = features[1].scanner_of(0) if features else new_scanner(copied, design.layout)
        return WorkingSets(scanner, copied, self._rows, self._usable, features, sample, self._memory.traffic)

    def _working_features(self, stored: StoredBins) -> WorkingFeatures:
        design, survey_slots = self._design, self._plan.job.survey_slots
        assert design.sizes.features is not None
        scorer = FeatureScorer(self._store_scanner(survey_slots), stored)
        kept, pairs = design.workload.kept_features, zip(self._usable, self._spec.models, strict=True)
        choices = [
            Choice(
                usable, np.intersect1d(kept, usable), model.rows.count, min(model.settings.leaves, survey_slots // 2)
            )
            for usable, model in pairs
        ]
        return WorkingFeatures(scorer, choices, design.sizes.features, self._memory.traffic)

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
        def cut_panels(cell_starts: np.ndarray, page_groups: int) -> Panels:
            # Workers that add up their histograms need the same panels, whatever their pages.
            return plan.panels(cell_starts, slots_per_tree, page_groups if is_alone else 1)

        plan, is_alone = self._plan, rows.share.with_other_rows.size == 1
        return Scanner(rows, bins, layout, cut_panels, self._workspace, traffic)
