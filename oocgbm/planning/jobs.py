"""Works out a `Job`, which is the sizes that the planner needs, from a workload and what its mode copies."""

import math
from dataclasses import replace

import numpy as np

from oocgbm.modes.feature_slots import FeatureSlots, best_of
from oocgbm.modes.working_rows import sample_capacity
from oocgbm.planning.workload import Table, Workload
from oocgbm.runtime.resources import memory_of_features
from oocgbm.scan.row_tables import state_bytes
from oocgbm.streaming.places import Places
from oocgbm.streaming.plan import Job, TableShape
from oocgbm.training_data.outcomes import DEVICE_BYTES_PER_RANK, host_bytes_of_ranks
from oocgbm_kernels.histogram_layout import SPARSE_GROUP_CELLS, HistogramLayout
from oocgbm_kernels.metric_records import SORTED_BYTES
from oocgbm_kernels.records import LANES
from oocgbm_storage import Store

# Rows with many entries tend to have large gradients, so a sample has more entries than its share.
_SAMPLE_ENTRY_MARGIN = 1.25
# A store keeps the checksum of each chunk in RAM.
_BYTES_PER_CHUNK = 8
_PARTS_OF_TRAINING_SORT = 8


def scored_state(table: Table, trees: int) -> dict[str, int]:
    if not table.is_validated:
        return state_bytes(scores=trees)
    lines, is_partial = len(table.selections), table.has_rows_besides([rows.count for rows in table.selections])
    return state_bytes(scores=trees, labels=lines, weights=lines * table.is_weighted, selected=lines * is_partial)


def _sort_bytes(workload: Workload, shapes: list[TableShape]) -> int:
    """Return the room in which a GPU could sort the scores of any validation set or held-out fold at once.

    The training rows may be evaluated at any time too, but rarely are, so they get room for only a part at a time.
    """
    training = (shapes[0].rows // _PARTS_OF_TRAINING_SORT, workload.is_weighted)
    held_out = [(selection.count, workload.is_weighted) for selection in workload.held_out]
    sets = [(shape.rows, "weights" in shape.state_bytes) for shape in shapes[1:]]
    values = max(rows * (1 + is_weighted) for rows, is_weighted in (training, *held_out, *sets))
    return SORTED_BYTES * values if workload.sorts_scores else 0


def plain_job(workload: Workload, shapes: list[TableShape], layout: HistogramLayout) -> Job:
    tables, models, trees, leaves = workload.tables, workload.models, workload.trees, workload.settings.leaves
    counts = [*(model.rows for model in models), *(selection.count for selection in workload.held_out)]
    state = state_bytes(
        nodes=trees,
        gradients=trees,
        quantised_gradients=trees if workload.settings.quantisation else 0,
        selected=len(counts) if tables[0].has_rows_besides(counts) else 0,
        scores=trees,
        labels=workload.label_lines,
        weights=workload.label_lines if workload.is_weighted else 0,
        positions=int(workload.has_positions),
    )
    shapes[0] = replace(shapes[0], state_bytes=state, grows_trees=True)
    allowed_masks = 2 * trees * leaves if workload.constraints.every_set else 0
    feature_tables = {id(table.store): table.store.features for table in tables}
    most_sparse_bins = int(workload.store.features.num_bins[shapes[0].places.sparse].max(initial=0))
    sparse_group_cells = min(SPARSE_GROUP_CELLS + LANES * most_sparse_bins, layout.cell_starts[-1]) * (
        most_sparse_bins > 0
    )
    return Job(
        tables=tuple(shapes),
        cell_starts=layout.cell_starts,
        copied_cell_starts=None,
        group_cells=int(max(np.diff(layout.cell_starts).max(), sparse_group_cells)),
        bands=layout.bands,
        layout_bytes=layout.table_bytes + 4 * layout.bands * allowed_masks + DEVICE_BYTES_PER_RANK * workload.ranks,
        feature_bytes=memory_of_features(list(feature_tables.values()), len(models))
        + host_bytes_of_ranks(workload.ranks, len(models))
        + _BYTES_PER_CHUNK * sum(shape.chunks for shape in shapes),
        most_bins=int(workload.store.features.num_bins.max(initial=0)),
        trees=trees,
        leaves=leaves,
        survey_slots=0,
        scans_rarely=False,
        sort_bytes=_sort_bytes(workload, shapes),
    )


def with_copies(job: Job, slots: FeatureSlots, store: Store, regions: int = 1) -> Job:
    """Return `job` with room for `regions` times the features in `slots`, even if they are the largest sparse ones."""
    sparse, source = np.flatnonzero(slots.is_sparse), job.tables[0]
    layout = slots.layout(np.sort(best_of(store.features.num_bins, sparse, slots.count)))
    largest = best_of(store.feature_bytes, sparse, regions * slots.count) if len(sparse) else sparse
    entry_bytes, widths = store.feature_bytes[largest].sum() if len(sparse) else 0, np.tile(slots.group_widths, regions)
    entry_bytes = min(math.ceil(entry_bytes * source.rows / store.rows), source.entry_bytes)
    return replace(
        job,
        tables=(replace(source, copied_widths=widths, copied_entry_bytes=entry_bytes), *job.tables[1:]),
        copied_cell_starts=layout.cell_starts,
        group_cells=int(np.diff(layout.cell_starts).max(initial=job.group_cells)),
        layout_bytes=2 * job.layout_bytes + (1 + regions) * layout.table_bytes + job.trees * job.bands * 128,
    )


def with_sample(job: Job, labels: int, sizes: list[int]) -> Job:
    """Return `job` with a table for the working set of rows, which has `sizes[model]` rows for each model.

    `labels` is the number of label lines. The new table holds the copied bins: of the working set of features if there
    is one, and otherwise of all features.
    """
    source, trees, models = job.tables[0], job.trees, len(sizes)
    capacity = sample_capacity(sizes, source.rows)
    blocks = -(-capacity // source.block_rows)
    entry_bytes = source.copied_entry_bytes if job.survey_slots else source.entry_bytes
    sample = TableShape(
        block_starts=np.arange(blocks + 1) * capacity // blocks,
        live_blocks=np.ones(blocks, bool),
        places=Places(*np.empty((3, 0), np.int64)),
        state_bytes=state_bytes(
            nodes=trees, scores=trees, labels=labels, weights=models, selected=models, row_numbers=1
        )
        | {name: size for name, size in source.state_bytes.items() if name.endswith("gradients")},
        grows_trees=True,
        copied_widths=source.copied_widths if job.survey_slots else source.group_widths,
        copied_entry_bytes=min(entry_bytes, math.ceil(_SAMPLE_ENTRY_MARGIN * entry_bytes * capacity / source.rows)),
    )
    source = replace(
        source, copied_widths=source.group_widths[:0], copied_entry_bytes=0, grows_trees=job.survey_slots > 0
    )
    return replace(job, tables=(source, *job.tables[1:], sample), scans_rarely=True)
