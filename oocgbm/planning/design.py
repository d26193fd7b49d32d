"""Decides how a run will go, from its stores' shapes, its parameters and its budgets. Nothing is read or allocated."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.modes.feature_slots import FeatureSlots
from oocgbm.modes.working_rows import sample_capacity
from oocgbm.params import Params
from oocgbm.planning.planner import make_plan
from oocgbm.runtime.resources import memory_of_features
from oocgbm.runtime.team import Share
from oocgbm.scan.row_tables import state_bytes
from oocgbm.selection import RowSelection
from oocgbm.streaming.bins import Places
from oocgbm.streaming.plan import Budgets, Job, Plan, TableShape, Tier
from oocgbm.streaming.reader import stored_size
from oocgbm.trees.node_rules import monotone_directions
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import MAX_BUCKETS
from oocgbm_storage import MISSING_NAN, MISSING_ZERO, FeatureTable, Store

_LOOK_AHEAD_SHARE = 0.02
# Guessing on more of the store than this saves too little.
_MOST_LOOK_AHEAD_SHARE = 0.25
# An automatic working set takes this much of a budget; of RAM beside a GPU, only to reach the least share.
_AUTO_SHARE_OF_BUDGET, _LEAST_AUTO_SHARE = 0.5, 0.02
_SAMPLE_STATE_BYTES = 48
_MOST_SURVEYED_LEAVES = 128


class Table(NamedTuple):
    store: Store
    selections: Sequence[RowSelection]
    """The rows that the run uses. For the training data, each fold's training rows come first."""
    rows: range | None = None
    """A worker's share of the blocks. With none it still holds one, so that its plan has the table."""
    groups: range | None = None
    """A worker's share of the groups."""
    is_cached: bool = True

    def used_blocks(self) -> np.ndarray:
        return np.logical_or.reduce([selection.live_blocks(self.store.block_starts) for selection in self.selections])

    def shape(self, state: dict[str, int]) -> TableShape:
        store, live = self.store, self.used_blocks()
        if self.rows is not None:
            own = live & (store.block_starts[:-1] >= self.rows.start) & (store.block_starts[:-1] < self.rows.stop)
            live = own if own.any() else np.arange(len(live)) == live.argmax()
        groups = self.groups or range(len(store.features.group_widths))
        widths = store.features.group_widths[groups.start : groups.stop]
        shape = TableShape(store.block_starts, live, widths, store.tile_groups, state, grows_trees=False)
        return replace(
            shape, first_group=groups.start, is_cached=self.is_cached, stored_bytes=stored_size(store, live, groups)
        )


def tables_of_share(tables: Sequence[Table], share: Share, has_earlier_trees: bool = False) -> list[Table]:
    """A worker that owns features has one more table if trees must be added to the scores: its own rows of the
    training data, with all the features."""
    if share.rows is None:
        return list(tables)
    own = [table._replace(rows=rows) for table, rows in zip(tables, share.rows, strict=True)]
    if share.groups is None:
        return own
    scored = [own[0]._replace(is_cached=False)] if has_earlier_trees else []
    return [tables[0]._replace(groups=share.groups), *own[1:], *scored]


class WorkingSizes(NamedTuple):
    """As the model records them, even where they leave nothing out. None where there is no such working set."""

    features: int | None = None
    rows: list[int] | None = None
    """For each fold."""


@dataclass(frozen=True)
class Design:
    plan: Plan
    layout: HistogramLayout
    slots: FeatureSlots | None
    """For look-ahead or for a working set of features."""
    sizes: WorkingSizes
    samples_rows: bool


def most_leaves(params: Params, rows: int) -> int:
    by_depth = 1 << min(params.max_depth, 32) if params.max_depth > 0 else params.num_leaves
    return max(2, min(params.num_leaves, by_depth, rows))


def histogram_layout(
    features: FeatureTable, groups: range | None = None, directions: np.ndarray | None = None
) -> HistogramLayout:
    """Of all the groups, or of some. `directions` are the monotone constraints."""
    places = Places.of_store(features, groups)
    own = places.present_features()
    layout = HistogramLayout.create(
        group_widths=places.group_widths,
        byte_offset=places.first_bits[own] // 8,
        bit_shift=features.bit_shift[own],
        bits=features.bits[own],
        num_bins=features.num_bins[own],
        has_nan_bin=features.missing[own] == MISSING_NAN,
        first_bin_is_commonest=features.most_frequent_bin[own] == 0,
        is_categorical=features.categorical[own],
        directions=0 if directions is None else directions[own],
        missing_zero_bin=np.where(features.missing == MISSING_ZERO, features.nan_bins, -1)[own],
    )
    return layout.renumbered(own, len(features))


def design_run(
    params: Params,
    tables: Sequence[Table],
    folds: int,
    weighted: bool,
    budgets: Budgets,
    sizes: WorkingSizes | None = None,
) -> Design:
    """`tables` are the training data and then the validation sets. `sizes` are those of a run that has begun."""
    store, fold_rows = tables[0].store, [selection.count for selection in tables[0].selections[:folds]]
    layout = histogram_layout(store.features, tables[0].groups, monotone_directions(params, store.features))
    job = _plain_job(params, tables, fold_rows, weighted, layout)
    design = partial(_design, params, job, store, layout, fold_rows, budgets)
    sizes_within = partial(_working_sizes, params, job.tables[0], len(store.features), fold_rows)
    # An automatic working set shrinks until it fits, so that the least budget that a refusal names does too.
    room, is_automatic = budgets, sizes is None and "auto" in (params.working_set_features, params.working_set_rows)
    while is_automatic and room.device_bytes + room.host_bytes:
        with contextlib.suppress(ParameterError):
            return design(sizes_within(room))
        room = replace(room, gpu_bytes=room.gpu_bytes and room.gpu_bytes // 2, host_bytes=room.host_bytes // 2)
    return design(sizes or sizes_within(room))


def design_in_team(
    share: Share,
    params: Params,
    tables: Sequence[Table],
    folds: int,
    weighted: bool,
    budgets: Budgets,
    sizes: WorkingSizes | None,
) -> Design:
    """`design_run`, cut down to what every member of the team can do, since they take each step together."""
    team, design = share.team, design_run(params, tables, folds, weighted, budgets, sizes)
    if team.size == 1:
        return design
    features, rows = zip(*team.gather(design.sizes), strict=True)
    sizes = WorkingSizes(features[0] and min(features), rows[0] and list(map(min, zip(*rows, strict=True))))
    if sizes != design.sizes:
        design = design_run(params, tables, folds, weighted, budgets, sizes)
    if not all(team.gather(design.slots is not None)) and design.slots:
        design = design_run(params.updated({"look_ahead": False}), tables, folds, weighted, budgets, sizes)
    trees = min(team.gather(design.plan.trees_at_once))
    histogram_bytes = min(share.with_other_rows.gather(design.plan.histogram_bytes))
    return replace(design, plan=replace(design.plan, trees_at_once=trees, histogram_bytes=histogram_bytes))


def _design(
    params: Params,
    job: Job,
    store: Store,
    layout: HistogramLayout,
    fold_rows: list[int],
    budgets: Budgets,
    sizes: WorkingSizes,
) -> Design:
    (features, rows), folds = sizes, len(fold_rows)
    samples_rows = rows is not None and any(size < count for size, count in zip(rows, fold_rows, strict=True))
    slots = None
    if features is not None and features < len(store.features):
        slots = FeatureSlots(store.features, layout, folds * features)
        job = replace(
            _with_copies(job, slots), survey_slots=2 * min(job.leaves, _MOST_SURVEYED_LEAVES), scans_rarely=True
        )
    if rows is not None and samples_rows:
        job = _with_sample(job, folds, rows)
    if job.scans_rarely or params.look_ahead is False or not 3 <= job.leaves <= MAX_BUCKETS:
        plan = make_plan(job, budgets)
    else:
        plan, slots = _plan_look_ahead(job, store.features, layout, budgets, bool(params.look_ahead))
    return Design(plan, layout, slots, sizes, samples_rows)


def _plain_job(
    params: Params, tables: Sequence[Table], fold_rows: list[int], weighted: bool, layout: HistogramLayout
) -> Job:
    trees, features = len(fold_rows) * params.num_class, tables[0].store.features
    shapes = [table.shape(state_bytes(scores=trees)) for table in tables]
    selected = len(fold_rows) if min(fold_rows) < np.diff(shapes[0].block_starts)[tables[0].used_blocks()].sum() else 0
    state = state_bytes(nodes=trees, gradients=trees, selected=selected, scores=trees, labels=1, weights=weighted)
    shapes[0] = replace(shapes[0], state_bytes=state, grows_trees=True)
    leaves = most_leaves(params, tables[0].store.rows)
    allowed_masks = 2 * trees * leaves if params.interaction_constraints else 0
    return Job(
        tables=tuple(shapes),
        cell_starts=layout.cell_starts,
        copied_cell_starts=None,
        bands=layout.bands,
        layout_bytes=layout.table_bytes + 4 * layout.bands * allowed_masks,
        feature_bytes=memory_of_features(
            [*{id(table.store): table.store.features for table in tables}.values()], len(fold_rows)
        ),
        has_16_bit_bins=bool(np.any(features.bits == 16)),
        trees=trees,
        leaves=leaves,
        survey_slots=0,
        scans_rarely=False,
    )


def _with_copies(job: Job, slots: FeatureSlots) -> Job:
    training, layout = replace(job.tables[0], copied_widths=slots.places.group_widths), slots.layout()
    layout_bytes = 2 * job.layout_bytes + 2 * layout.table_bytes + job.trees * job.bands * 128
    return replace(
        job, tables=(training, *job.tables[1:]), copied_cell_starts=layout.cell_starts, layout_bytes=layout_bytes
    )


def _with_sample(job: Job, folds: int, sizes: list[int]) -> Job:
    """Moves the copied bins, or else all, to a table of sampled rows."""
    source, trees = job.tables[0], job.trees
    capacity = sample_capacity(sizes, source.rows)
    blocks = -(-capacity // source.block_rows)
    sample = TableShape(
        block_starts=np.arange(blocks + 1) * capacity // blocks,
        live_blocks=np.ones(blocks, bool),
        group_widths=source.group_widths[:0],
        tile_groups=1,
        state_bytes=state_bytes(
            nodes=trees, gradients=trees, scores=trees, labels=1, weights=folds, selected=folds, row_numbers=1
        ),
        grows_trees=True,
        copied_widths=source.copied_widths if len(source.copied_widths) else source.group_widths,
    )
    source = replace(source, copied_widths=source.group_widths[:0], grows_trees=job.survey_slots > 0)
    return replace(job, tables=(source, *job.tables[1:], sample), scans_rarely=True)


def _plan_look_ahead(
    job: Job, features: FeatureTable, layout: HistogramLayout, budgets: Budgets, forced: bool
) -> tuple[Plan, FeatureSlots | None]:
    """Unless `forced`, a plain plan if the bins fit, or if the features needed at hand are too large a share."""
    # Every known split's feature stays at hand, with as much room again for those that look promising.
    promising = int(_LOOK_AHEAD_SHARE * np.count_nonzero(layout.feature_lanes >= 0))
    slots = FeatureSlots(features, layout, max(4 * job.leaves * job.trees, promising))
    guessing = replace(_with_copies(job, slots), survey_slots=2 * job.leaves)
    if forced:
        return make_plan(guessing, budgets), slots
    plain, shape = make_plan(job, budgets), job.tables[0]
    is_paged = plain.tables[0].bin_bytes(Tier.DEVICE) < shape.page_bytes
    if is_paged and slots.places.group_widths.sum() <= _MOST_LOOK_AHEAD_SHARE * shape.row_bytes:
        with contextlib.suppress(ParameterError):
            plan = make_plan(guessing, budgets)
            # Sharing each scan among far fewer trees would undo the gain.
            if 2 * plan.trees_at_once > plain.trees_at_once:
                return plan, slots
    return plain, None


def _working_sizes(
    params: Params, shape: TableShape, features: int, fold_rows: list[int], budgets: Budgets
) -> WorkingSizes:
    """`working_set_features`, and `working_set_rows` for each fold, as counts."""
    wanted = {"features": params.working_set_features, "rows": params.working_set_rows}
    totals = {"features": features, "rows": max(fold_rows)}
    given = {
        name: _count(size, totals[name]) / totals[name] for name, size in wanted.items() if size and size != "auto"
    }
    automatic = [name for name, size in wanted.items() if size == "auto"]
    row_bytes = shape.row_bytes * given.get("features", 1) + (_SAMPLE_STATE_BYTES if wanted["rows"] else 0)
    whole = len(fold_rows) * shape.rows * given.get("rows", 1) * row_bytes / _AUTO_SHARE_OF_BUDGET
    fitting = max(budgets.device_bytes / whole, min(budgets.host_bytes / whole, _LEAST_AUTO_SHARE))

    def resolved(name: str, total: int) -> int:
        size = wanted[name]
        return (
            _count(size, total)
            if isinstance(size, int | float)
            else max(1, int(min(fitting, 1) ** (1 / len(automatic)) * total))
        )

    return WorkingSizes(
        resolved("features", features) if wanted["features"] else None,
        [resolved("rows", total) for total in fold_rows] if wanted["rows"] else None,
    )


def _count(size: float, total: int) -> int:
    return int(size) if size >= 1 else math.ceil(round(size * total, 6))
