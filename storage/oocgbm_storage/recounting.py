"""Chooses anew which features of a copy are sparse, by counting the bins of the rows that are about to be copied."""

from collections.abc import Sequence

import numpy as np

from oocgbm_storage.copying import BinSource, DenseBatch, Effort
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.sparsity import choose_sparse, most_density


def with_real_sparsity(table: FeatureTable, sources: Sequence[BinSource], rows: int, effort: Effort) -> FeatureTable:
    """Return `table`, the features of a copy of `rows` rows, with each sparse or dense as its bins in `sources` suit.

    A feature that no source has is taken to be wholly in its `most_frequent_bin`.
    """
    commonest, outside = table.most_frequent_bin.copy(), np.zeros(len(table), np.int64)
    limits = most_density(table.bits) * rows
    for source in sources:
        targets = source.targets
        commonest[targets], outside[targets] = _count(source, commonest[targets], limits[targets], rows, effort)
    return choose_sparse(table, commonest, outside / rows)


def _count(
    source: BinSource, frequent: np.ndarray, limits: np.ndarray, rows: int, effort: Effort
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fuller of each feature's `frequent` bin and its omitted one in `source`, and the rows outside it.

    A dense feature is read no further once its count is past its item of `limits`, and then counts all `rows`.
    """
    omitted, count = source.omitted_bins, len(source.features)
    outside_frequent, entries = np.zeros(count, np.int64), np.zeros(count, np.int64)
    is_sparse, is_open = omitted >= 0, np.ones(count, bool)
    for batch in source.batches(is_sparse, effort, is_open):
        places = source.targets.searchsorted(batch.features)
        if isinstance(batch, DenseBatch):
            outside_frequent[places] += len(batch.rows) - batch.count_in(frequent[places])
            is_open[places] = outside_frequent[places] <= limits[places]
        else:
            entries[places] += np.bincount(batch.owners, minlength=len(places))
            in_frequent = batch.owners[batch.bins == frequent[places][batch.owners]]
            outside_frequent[places] += len(batch.rows) - np.bincount(in_frequent, minlength=len(places))
    outside_frequent[~is_open] = rows
    keeps_omitted = is_sparse & (entries <= outside_frequent)
    return np.where(keeps_omitted, omitted, frequent), np.where(keeps_omitted, entries, outside_frequent)
