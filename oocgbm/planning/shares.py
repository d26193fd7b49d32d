"""Decides whether workers own features or rows, and how many each. Nothing is read, so `oocgbm plan` uses it too."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.planning.workload import Table, Workload, scanned_features
from oocgbm.runtime.team import Share
from oocgbm.scan.row_tables import state_bytes
from oocgbm.streaming.plan import Budgets
from oocgbm_kernels.records import CELL_BYTES

# The rest of a budget goes to working buffers.
_SHARE_FOR_DATA = 0.8
# Rough costs, for choosing between dividing by features and by rows: to send a byte to another worker, to scan a
# byte, and to route a row through one level of a tree when workers own features.
_SECONDS_PER_SENT_BYTE, _SECONDS_PER_SCANNED_BYTE, _SECONDS_PER_ROUTED_ROW = 1e-9, 0.1e-9, 4e-9
_SECONDS_PER_EXCHANGE = 0.002
_BISECTIONS = 60
# Workers own features in runs of about this many bytes a row, since a narrower page is no quicker to scan.
_RUN_BYTES = 32


class Offer(NamedTuple):
    """The memory and speed that one worker offers to a run. The rates matter only relative to other workers'."""

    budgets: Budgets
    kernel_rate: float = 1.0
    link_rate: float = math.inf  # from its RAM to its GPU


class Division(NamedTuple):
    """How a store is divided among workers. `shares` is keyed by worker number, and omits any that get no work."""

    shares: dict[int, Share]  # their `team` is not set yet
    by_features: bool
    exchange_seconds: float  # what the workers' messages add to a round


def divide(workload: Workload, offers: Sequence[Offer]) -> Division:
    """Share the workload out among the workers that made `offers`, by features or by rows."""
    tables, store, trees, choice = workload.tables, workload.store, workload.trees, workload.choice
    (first_features, widths), block_rows = _cut_features(workload), _rows_by_block(tables[0])
    rows, blocks = int(block_rows.sum()), np.count_nonzero(block_rows)
    leaves = workload.settings.leaves
    levels = min(1.5 * math.log2(leaves), leaves - 1)
    histogram_bytes = int(store.features.num_bins[workload.usable_features].sum()) * CELL_BYTES
    exchanges = 2 * levels * _SECONDS_PER_EXCHANGE
    by_features_seconds = exchanges + trees * levels * rows * _SECONDS_PER_ROUTED_ROW
    by_rows_seconds = exchanges + trees * 2 * leaves * histogram_bytes * _SECONDS_PER_SENT_BYTE
    scanning = levels * rows * int(widths.sum()) * _SECONDS_PER_SCANNED_BYTE

    def seconds(exchanging: float, units: int) -> float:
        return exchanging + scanning * math.ceil(units / len(offers)) / units

    by_features = seconds(by_features_seconds, len(widths)) < seconds(by_rows_seconds, int(blocks))
    if (len(widths) >= len(offers)) != (blocks >= len(offers)):
        by_features = len(widths) >= len(offers)  # only that way has work for everyone
    choice.check_for_workers()
    if choice.tree_learner != "auto" or choice.working_set_rows:
        by_features = choice.tree_learner == "feature"

    state = sum(state_bytes(nodes=trees, gradients=trees, scores=trees, labels=1).values())
    sizes = widths * rows if by_features else block_rows * (int(widths.sum()) + state)
    held_by_all = rows * state if by_features else 0
    amounts = _amounts(offers, int(sizes.sum()), held_by_all)
    chosen = np.sort(np.argsort(-amounts, kind="stable")[: np.count_nonzero(sizes)]).tolist()
    weights = _amounts([offers[index] for index in chosen], int(sizes.sum()), held_by_all)
    features: list[range | None] = [None] * len(chosen)
    if by_features and len(chosen) > 1:
        features = [range(first_features[own.start], first_features[own.stop]) for own in _cut(sizes, weights)]
    own_rows = zip(*(_cut_rows(table, weights) for table in tables), strict=True)
    shares = {
        index: Share(features=own, rows=rows) for index, own, rows in zip(chosen, features, own_rows, strict=True)
    }
    exchanging = by_features_seconds if by_features else by_rows_seconds
    return Division(shares, by_features, exchanging if len(chosen) > 1 else 0.0)


def _cut_features(workload: Workload) -> tuple[list[int], np.ndarray]:
    """Cut the features into runs. Return the bounds of the runs, and each run's bytes a row."""
    store = workload.store
    scanned = scanned_features(store.features, workload.usable_features)
    sizes = np.where(store.features.is_sparse, store.feature_bytes / store.rows, store.features.bits / 8)[scanned]
    firsts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _RUN_BYTES, prepend=-1))
    widths = np.ceil(np.add.reduceat(sizes, firsts)).astype(np.int64)
    return [0, *scanned[firsts[1:]].tolist(), len(store.features)], np.maximum(widths, 1)


def _rows_by_block(table: Table) -> np.ndarray:
    return np.diff(table.store.block_starts) * table.used_blocks()


def _amounts(offers: Sequence[Offer], total: int, held_by_all: int) -> np.ndarray:
    """Return how many of `total` bytes each worker should own, so that all take equally long to scan theirs.

    No worker reads from disk while another has room. Each must also keep `held_by_all` bytes of row state.
    """
    on_device = np.array([offer.budgets.device_bytes for offer in offers]) * _SHARE_FOR_DATA
    beside = np.array([offer.budgets.host_bytes * (offer.budgets.gpu_bytes is not None) for offer in offers])
    room = np.maximum(on_device + beside * _SHARE_FOR_DATA - held_by_all, 0)
    if room.sum() <= total:
        return room + (total - room.sum()) / len(offers)
    kernel, link = np.array([(offer.kernel_rate, offer.link_rate) for offer in offers]).T

    def within(seconds: float) -> np.ndarray:
        resident = np.minimum(seconds * kernel, on_device)
        return np.minimum(resident + (seconds - resident / kernel) / (1 / kernel + 1 / link), room)

    low, high = 0.0, float((total / kernel + total / link).max())
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle).sum() < total else (low, middle)
    return within(high)


def _cut(sizes: np.ndarray, weights: np.ndarray) -> list[range]:
    """Cut `sizes` into index ranges, non-empty if possible, whose total sizes are in proportion to `weights`."""
    live = np.flatnonzero(sizes)
    middles = np.cumsum(sizes[live]) - sizes[live] / 2
    wanted = np.searchsorted(middles, np.cumsum(weights)[:-1] / weights.sum() * sizes.sum()).tolist()
    cuts = [0]
    for index, cut in enumerate(wanted, 1):
        cuts.append(min(max(min(cut, len(live) - len(weights) + index), cuts[-1] + 1), len(live)))
    starts = [*np.append(live, len(sizes))[cuts].tolist(), len(sizes)]
    return list(map(range, starts[:-1], starts[1:]))


def _cut_rows(table: Table, weights: np.ndarray) -> list[range]:
    starts = table.store.block_starts.tolist()
    return [range(starts[blocks.start], starts[blocks.stop]) for blocks in _cut(_rows_by_block(table), weights)]
