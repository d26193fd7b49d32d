"""Finds a run's memory budgets, and chooses the mode and memory plan that suit its stores and parameters."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.modes.feature_slots import FeatureSlots
from oocgbm.planning.jobs import plain_job, scored_state, with_copies, with_sample
from oocgbm.planning.narrowing import plan_narrowing
from oocgbm.planning.planner import make_plan
from oocgbm.planning.refreshes import expected_reads
from oocgbm.planning.workload import Workload, scanned_features
from oocgbm.runtime.devices import largest_buffer
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import INTEGRATED_SHARE, Resources, format_bytes, host_budget, thread_count
from oocgbm.runtime.team import Share
from oocgbm.streaming.places import Places
from oocgbm.streaming.plan import Budgets, Job, Plan, TableShape, Tier
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.trees.constraints import Constraints
from oocgbm_kernels import Device
from oocgbm_kernels.histogram_layout import HistogramLayout, describe_features
from oocgbm_kernels.records import MAX_BUCKETS
from oocgbm_storage import MISSING_NAN, MISSING_ZERO, FeatureTable, Store

_LOOK_AHEAD_SHARE = 0.02
# Look-ahead that copies more of the store than this share saves too little.
_MOST_LOOK_AHEAD_SHARE = 0.25
# An automatic working set takes this share of the device's budget. It uses RAM beside a GPU only to reach the least
# share of the store.
_AUTO_SHARE_OF_BUDGET, _LEAST_AUTO_SHARE = 0.5, 0.02
# Loading this much takes no longer than fetching the features of a few trees.
_ALWAYS_CACHED_BYTES = 4 << 20
_SAMPLE_STATE_BYTES = 48
_MOST_SURVEYED_LEAVES = 128
SHARE_OF_FREE_GPU_MEMORY = 0.9


class WorkingSizes(NamedTuple):
    """How many features and rows a run's working sets hold (perhaps all). None means no working set of that kind."""

    features: int | None = None
    rows: list[int] | None = None  # for each model


@dataclass(frozen=True)
class Design:
    """How a run will go: its mode, and its plan for memory."""

    workload: Workload
    plan: Plan
    layout: HistogramLayout
    slots: FeatureSlots | None
    """Which features' bins are copied out of the store, and to where. None unless the mode copies some features."""
    sizes: WorkingSizes
    samples_rows: bool
    regions: int = 1
    """How many copies of `slots` lie side by side: one for all the models, or one for each. See `WorkingCopy`."""


def histogram_layout(features: FeatureTable, places: Places, constraints: Constraints | None = None) -> HistogramLayout:
    """Return where the features of `places` lie in a histogram, and how `constraints` limit their splits."""
    factors = None if constraints is None else constraints.gain_factors

    def describe(some: np.ndarray) -> np.ndarray:
        missing = features.missing[some]
        return describe_features(
            some,
            features.num_bins[some],
            has_nan_bin=missing == MISSING_NAN,
            first_bin_is_commonest=features.most_frequent_bin[some] == 0,
            is_categorical=features.categorical[some],
            directions=0 if constraints is None else constraints.directions[some],
            gain_factors=1.0 if factors is None else factors[some],
            missing_zero_bin=np.where(missing == MISSING_ZERO, features.nan_bins[some], -1),
            omitted_bin=features.omitted_bin[some],
        )

    dense = places.features
    blank = HistogramLayout.create(
        places.group_widths, places.first_bits, features.bits[dense], features.num_bins[dense]
    )
    return blank.with_features(describe(dense), describe(places.sparse), len(features))


def design_run(workload: Workload, budgets: Budgets, sizes: WorkingSizes | None = None) -> Design:
    """Choose a mode and plan its memory. A run that has begun passes `sizes`, to keep its working sets' sizes."""
    shapes = [table.shape(workload.usable_features, scored_state(table, workload.trees)) for table in workload.tables]
    layout = histogram_layout(workload.store.features, shapes[0].places, workload.constraints)
    shapes[1:] = [_cached_if_it_pays(shape, workload, budgets) for shape in shapes[1:]]
    job = plain_job(workload, shapes, layout)
    design, sizes_within = partial(_design, workload, job, layout, budgets), partial(_working_sizes, workload, job)
    # An automatic working set shrinks until it fits, so that the budget which a "too small" error suggests works.
    room, choice = budgets, workload.choice
    is_automatic = sizes is None and "auto" in (choice.working_set_features, choice.working_set_rows)
    while is_automatic and room.device_bytes + room.host_bytes:
        with contextlib.suppress(ParameterError):
            return design(sizes_within(room))
        room = replace(room, gpu_bytes=room.gpu_bytes and room.gpu_bytes // 2, host_bytes=room.host_bytes // 2)
    return design(sizes or sizes_within(room))


def design_in_team(share: Share, workload: Workload, budgets: Budgets, sizes: WorkingSizes | None) -> Design:
    """Like `design_run` for one worker, but cut to sizes that every worker can afford, as all take the same steps."""
    team, design = share.team, design_run(workload, budgets, sizes)
    if team.size == 1:
        return design
    features, rows = zip(*team.gather(design.sizes), strict=True)
    sizes = WorkingSizes(features[0] and min(features), rows[0] and list(map(min, zip(*rows, strict=True))))
    if sizes != design.sizes:
        design = design_run(workload, budgets, sizes)
    # Workers that add up their histograms must lay them out alike.
    if len(set(share.with_other_rows.gather((design.plan.job.narrows, design.plan.job.most_trees)))) > 1:
        design = design_run(workload := replace(workload, may_narrow=False), budgets, sizes)
    if not all(team.gather(design.slots is not None)) and design.slots:
        design = design_run(replace(workload, choice=replace(workload.choice, look_ahead=False)), budgets, sizes)
    trees = min(team.gather(design.plan.trees_at_once))
    histogram_bytes = min(share.with_other_rows.gather(design.plan.histogram_bytes))
    return replace(design, plan=replace(design.plan, trees_at_once=trees, histogram_bytes=histogram_bytes))


def _design(workload: Workload, job: Job, layout: HistogramLayout, budgets: Budgets, sizes: WorkingSizes) -> Design:
    features, models, look_ahead = workload.store.features, workload.models, workload.choice.look_ahead
    samples_rows = any(size < model.rows for size, model in zip(sizes.rows or (), models, strict=False))
    slots, regions = None, len(models) if workload.label_lines > 1 and not samples_rows else 1
    if sizes.features is not None and sizes.features < len(features):
        count = len(models) // regions * sizes.features + len(workload.kept_features)
        slots = FeatureSlots(features, layout, count, keeps_sparse=True)
        survey_slots = 2 * min(job.leaves, _MOST_SURVEYED_LEAVES)
        job = replace(with_copies(job, slots, workload.store, regions), survey_slots=survey_slots, scans_rarely=True)
        if not (samples_rows or budgets.is_warm or _is_worth_caching(workload, sizes.features, regions)):
            job = replace(job, tables=(replace(job.tables[0], is_cached=False), *job.tables[1:]))
    if sizes.rows and samples_rows:
        job = with_sample(job, workload.label_lines, sizes.rows)
    if job.scans_rarely:
        return Design(workload, make_plan(job, budgets), layout, slots, sizes, samples_rows, regions)
    may_look_ahead, store = look_ahead is not False and 3 <= job.leaves <= MAX_BUCKETS, workload.store
    if may_look_ahead and look_ahead:
        # This is planned first, so that a refusal names a budget that is enough for look-ahead.
        plan, slots = _plan_guessing(job, store, layout, budgets)
        if (narrowed := plan_narrowing(job, workload, budgets, may_copy=False).job).narrows:
            with contextlib.suppress(ParameterError):
                plan, slots = _plan_guessing(narrowed, store, layout, budgets)
    else:
        plan = plan_narrowing(job, workload, budgets, may_copy=True)
        if may_look_ahead and not plan.job.tables[0].has_copies:
            plan, slots = _look_ahead_if_it_pays(plan, store, layout, budgets)
    return Design(workload, plan, layout, slots, sizes, samples_rows)


def _is_worth_caching(workload: Workload, count: int, regions: int) -> bool:
    """Return whether a run with working sets of `count` features wants the store's bins more than once on average."""
    reads = expected_reads(workload.models, workload.rounds, count / len(workload.store.features), regions)
    return sum(reads) >= 1 or workload.store.nbytes <= _ALWAYS_CACHED_BYTES


def _cached_if_it_pays(shape: TableShape, workload: Workload, budgets: Budgets) -> TableShape:
    """Keep a validation set in memory only if reading each tree's features afresh could cost more."""
    splits = workload.rounds * workload.trees * (workload.settings.leaves - 1)
    pays = budgets.is_warm or splits >= len(shape.places) or shape.stored_bytes <= _ALWAYS_CACHED_BYTES
    return shape if pays else replace(shape, is_cached=False)


def _plan_guessing(job: Job, store: Store, layout: HistogramLayout, budgets: Budgets) -> tuple[Plan, FeatureSlots]:
    """Return the plan for look-ahead, and the `FeatureSlots` that say where it keeps the features that it copies."""
    # There are slots for the feature of every known split, and as many again for features that look promising. Sparse
    # features are unpacked into their slots, so they add none.
    promising = int(_LOOK_AHEAD_SHARE * len(job.tables[0].places.features))
    count = max(4 * job.leaves * (job.most_trees or job.trees), promising)
    slots = FeatureSlots(store.features, layout, count, keeps_sparse=False)
    return make_plan(replace(with_copies(job, slots, store), survey_slots=2 * job.leaves), budgets), slots


def _look_ahead_if_it_pays(
    plain: Plan, store: Store, layout: HistogramLayout, budgets: Budgets
) -> tuple[Plan, FeatureSlots | None]:
    """Like `_plan_guessing`, but return `plain` and None where look-ahead would not pay, as when the bins fit."""
    if not plain.tables[0].is_resident:
        with contextlib.suppress(ParameterError):
            (plan, slots), shape = _plan_guessing(plain.job, store, layout, budgets), plain.job.tables[0]
            is_small = (
                int(slots.group_widths.sum()) * shape.rows
                <= _MOST_LOOK_AHEAD_SHARE * plain.job.tree_share * shape.page_bytes
            )
            # Sharing each scan among far fewer trees would undo the gain.
            if is_small and 2 * plan.trees_at_once > plain.trees_at_once:
                return plan, slots
    return plain, None


def _working_sizes(workload: Workload, job: Job, budgets: Budgets) -> WorkingSizes:
    """Turn the parameters `working_set_features` and `working_set_rows` (a count, a share or "auto") into counts."""
    shape, features, model_rows = job.tables[0], len(workload.store.features), [model.rows for model in workload.models]
    wanted_features, wanted_rows = workload.choice.working_set_features, workload.choice.working_set_rows

    def given_share(size: float | str | None, total: int) -> float:
        return 1 if not size or isinstance(size, str) else _count(size, total) / total

    scanned = len(scanned_features(workload.store.features, workload.usable_features))
    feature_share = min(given_share(wanted_features, features) * features / scanned, 1)
    row_bytes = max(shape.page_bytes / shape.rows * feature_share, 1) + (_SAMPLE_STATE_BYTES if wanted_rows else 0)
    whole = len(model_rows) * shape.rows * given_share(wanted_rows, max(model_rows)) * row_bytes / _AUTO_SHARE_OF_BUDGET
    fitting = max(budgets.device_bytes / whole, min(budgets.host_bytes / whole, _LEAST_AUTO_SHARE))
    # If both sizes are automatic, each takes the square root of the share that fits.
    auto_share = min(fitting, 1) ** (0.5 if wanted_features == wanted_rows == "auto" else 1)

    def resolved(size: float | str, total: int) -> int:
        return max(1, int(auto_share * total)) if isinstance(size, str) else _count(size, total)

    return WorkingSizes(
        resolved(wanted_features, scanned if wanted_features == "auto" and auto_share < 1 else features)
        if wanted_features
        else None,
        [resolved(wanted_rows, total) for total in model_rows] if wanted_rows else None,
    )


def _count(size: float, total: int) -> int:
    return int(size) if size >= 1 else math.ceil(round(size * total, 6))


def find_budgets(resources: Resources, device: Device, caches: Sequence[TileCache]) -> Budgets:
    """Return the run's memory budgets. Memory that `caches` hold counts as free, since the run can reuse it."""
    on_device, on_host = (sum(cache.held_bytes(tier) for cache in caches) for tier in (Tier.DEVICE, Tier.HOST))
    host_bytes = host_budget(resources)
    if host_bytes != resources.host_memory:
        host_bytes += on_host + (on_device if device.is_host or device.is_integrated else 0)
    gpu_bytes = None
    if device.is_integrated:
        limit = f"this GPU's memory is RAM, and comes out of the {format_bytes(host_bytes)} of host_memory"
        gpu_bytes = _gpu_budget(resources, int(host_bytes * INTEGRATED_SHARE), host_bytes - 1, limit)
        host_bytes -= gpu_bytes
    elif not device.is_host:
        free = device.free_bytes() + on_device
        limit = f"the GPU has only {format_bytes(free)} free"
        gpu_bytes = _gpu_budget(resources, int(free * SHARE_OF_FREE_GPU_MEMORY), free, limit)
    machine = (thread_count(resources), device.kernels.row_list_bytes, device.is_integrated)
    warmth = (on_device + on_host > 0, any(cache.pages.buffers for cache in caches[:1]))
    return Budgets(gpu_bytes, host_bytes, *machine, *warmth, largest_buffer(device))


def _gpu_budget(resources: Resources, default: int, most: int, limit: str) -> int:
    """Return `gpu_memory`, or `default` if it is unset or over `most` bytes, which warns with `limit` as the reason."""
    if resources.gpu_memory is None:
        return default
    if resources.gpu_memory <= most:
        return resources.gpu_memory
    log.warning("gpu_memory is %s, but %s; using %s", format_bytes(resources.gpu_memory), limit, format_bytes(default))
    return default
