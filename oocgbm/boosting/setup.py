"""Plans a run, and sets up its rows, caches and buffers on the device."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.rows import TrainingRows, ValidationRows, state_bytes, state_lines
from oocgbm.boosting.scanning import Workspace
from oocgbm.boosting.targets import Targets
from oocgbm.params import Params
from oocgbm.progress import log
from oocgbm.resources import scratch_folder, total_memory
from oocgbm.streaming.devices import find_budgets
from oocgbm.streaming.pager import Pager
from oocgbm.streaming.plan import Job, Plan, TableShape
from oocgbm.streaming.planner import make_plan
from oocgbm.streaming.reader import StripReader
from oocgbm.streaming.row_state import SpillFile
from oocgbm.streaming.summary import describe_plan
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels.layout import HistogramLayout
from oocgbm_storage import MISSING_NAN, FeatureTable, Store


class Source(NamedTuple):
    cache: TileCache
    targets: Targets


@dataclass
class Run:
    plan: Plan
    training: TrainingRows
    validation: list[ValidationRows]
    workspace: Workspace
    traffic: Traffic


def most_leaves(params: Params, rows: int) -> int:
    by_depth = 1 << min(params.max_depth, 32) if params.max_depth > 0 else params.num_leaves
    return max(2, min(params.num_leaves, by_depth, rows))


def histogram_layout(features: FeatureTable) -> HistogramLayout:
    return HistogramLayout.create(
        group_widths=features.group_widths,
        byte_offset=features.byte_offset,
        bit_shift=features.bit_shift,
        bits=features.bits,
        num_bins=features.num_bins,
        has_nan_bin=features.missing == MISSING_NAN,
        first_bin_is_commonest=features.most_frequent_bin == 0,
    )


def describe_job(params: Params, layout: HistogramLayout, stores: Sequence[Store], weighted: bool) -> Job:
    """`stores` are the training data and then the validation sets."""
    shapes = tuple(
        TableShape(
            store.block_starts,
            store.features.group_widths,
            state_bytes(state_lines(params.num_class, weighted, index == 0)),
        )
        for index, store in enumerate(stores)
    )
    has_16_bit_bins = bool(np.any(stores[0].features.bits == 16))
    leaves = most_leaves(params, stores[0].rows)
    return Job(shapes, layout.cell_starts, layout.bands, layout.table_bytes, has_16_bit_bins, params.num_class, leaves)


def reads_directly(params: Params, stores: Sequence[Store]) -> bool:
    """A cyclic scan of more than RAM holds gets nothing from the page cache."""
    return sum(store.nbytes for store in stores) > total_memory() if params.direct_io is None else params.direct_io


@contextlib.contextmanager
def open_run(params: Params, sources: Sequence[Source]) -> Iterator[Run]:
    """`sources` are the training data and then the validation sets. Their device must be active."""
    caches = [source.cache for source in sources]
    device, stores = caches[0].device, [cache.store for cache in caches]
    TileCache.empty_idle()
    layout = histogram_layout(stores[0].features)
    job = describe_job(params, layout, stores, sources[0].targets.weights is not None)
    plan = make_plan(job, find_budgets(params, device, caches))
    log.info("Training on %s: %s", device.name, describe_plan(plan, not device.is_host))
    for cache, table in zip(caches, plan.tables, strict=True):
        cache.adopt(table)
    device.reset_peak()

    traffic, scratch = Traffic(), scratch_folder(params)
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(
            contextlib.closing(StripReader(device, plan, reads_directly(params, stores), traffic))
        )
        pager = Pager(device, plan, reader, traffic)

        def parts(source: Source) -> tuple[TileCache, Pager, Targets, int, SpillFile, Traffic]:
            spill = stack.enter_context(contextlib.closing(SpillFile(device, source.cache.plan, scratch, traffic)))
            return source.cache, pager, source.targets, job.trees, spill, traffic

        training = TrainingRows(*parts(sources[0]))
        validation = [ValidationRows(*parts(source)) for source in sources[1:]]
        run = Run(plan, training, validation, Workspace(training, layout, plan, traffic), traffic)
        # Copies that are still under way must not outlive their pinned buffers.
        stack.callback(device.synchronize)
        for cache in caches:
            cache.load(reader, traffic)
        training.load_targets()
        yield run
