"""Decides whether each tree scans only the features that `feature_fraction` draws, and whether it copies them first."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.planning.planner import DRAW_MARGIN, make_plan
from oocgbm.planning.workload import Workload
from oocgbm.streaming.places import place_features
from oocgbm.streaming.plan import COPIED_BINS, Budgets, Job, Plan, Tier

# Bins in memory are narrowed only up to this share of the features. Packing a larger share costs what it saves.
_MOST_SHARE = 0.5
# Resident bins of fewer bytes or groups than this are scanned faster than a tree's features are laid out.
_LEAST_BYTES, _LEAST_GROUPS = 8 << 20, 3


def plan_narrowing(job: Job, workload: Workload, budgets: Budgets, may_copy: bool) -> Plan:
    """Return the plan for a `job` without working sets. It `narrows` if that saves reading or time."""
    whole, shape = make_plan(job, budgets), job.tables[0]
    share = max(model.settings.sampling.feature_fraction for model in workload.models)
    is_resident, is_read = whole.tables[0].is_resident, whole.tables[0].bin_bytes(Tier.DISK) > 0
    is_large = shape.dense_bytes >= max(_LEAST_BYTES, shape.entry_bytes) and len(shape.group_widths) >= _LEAST_GROUPS
    pays = is_read or (share <= _MOST_SHARE and (is_large or not is_resident))
    if share >= 1 or not (pays and workload.may_narrow):
        return whole

    # Classes and seeds draw different features, so their trees grow one by one, unless sharing scans reads less.
    draws = ((model.settings.sampling, model.trees) for model in workload.models)
    classes = sum(trees for *_, trees in {(own.feature_fraction, own.feature_fraction_seed, n) for own, n in draws})
    is_one_by_one = classes > 1 and (is_resident or classes * share <= 1)
    batch_share = share if is_one_by_one else 1 - (1 - share) ** classes
    # Keeping bins in memory does not pay if the run wants each of them less than once.
    is_cached = budgets.is_warm or workload.rounds * classes * share >= 1
    keeps_pages = batch_share > _MOST_SHARE or (budgets.has_pages and is_resident)
    shape = replace(shape, keeps_pages=keeps_pages, is_cached=is_cached)
    job = replace(job, tables=(shape, *job.tables[1:]), tree_share=batch_share, most_trees=1 if is_one_by_one else None)
    try:
        narrowed = make_plan(replace(job, layout_bytes=2 * job.layout_bytes), budgets)
    except ParameterError:
        return whole

    with contextlib.suppress(ParameterError):
        copying = make_plan(_with_copy(narrowed.job, workload), budgets)
        if may_copy and _is_copy_better(copying, narrowed):
            return copying
    return narrowed


def _with_copy(job: Job, workload: Workload) -> Job:
    shape, share = job.tables[0], min(DRAW_MARGIN * job.tree_share, 1)
    bits = np.sort(workload.store.features.bits[shape.places.features])[::-1]
    _, widest = place_features(bits[: math.ceil(job.tree_share * len(workload.usable_features))])
    widths = widest[: math.ceil(share * len(shape.group_widths)) + 1]
    shape = replace(shape, copied_widths=widths, copied_entry_bytes=math.ceil(share * shape.entry_bytes))
    return replace(job, tables=(shape, *job.tables[1:]))


def _is_copy_better(copying: Plan, narrowed: Plan) -> bool:
    """Return whether the copy lies in a faster tier than the slowest that holds some of the store."""
    table, source = copying.tables[0], narrowed.tables[0]
    slowest = max(table.array_tiers.get(COPIED_BINS, [Tier.DEVICE]))
    if table.copied_entry_room < table.shape.copied_entry_bytes:
        return False
    if source.is_resident:
        return table.is_resident and slowest == Tier.DEVICE
    return slowest == Tier.DEVICE or (slowest == Tier.HOST and source.bin_bytes(Tier.DISK) > 0)
