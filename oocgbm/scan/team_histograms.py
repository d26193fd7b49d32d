"""Adds up histograms where workers own rows. Each worker gets the sums of some features only, and searches those."""

from collections.abc import Sequence

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.runtime.team import Team
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.gains import step_of
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import CELL_BYTES, NO_FEATURE, Buffer, Panel

_MESSAGE_BYTES = 16 << 20


def searched_by(team: Team, features: np.ndarray) -> np.ndarray:
    """Return this worker's part of `features` to search. Where workers own rows, feature f goes to worker f % size."""
    return features if team.size == 1 else features[features % team.size == team.rank]


def add_over_team(
    team: Team,
    device: Device,
    layout: HistogramLayout,
    panel: Panel,
    histograms: Buffer,
    slots: Sequence[int],
    bucket_rows: Buffer,
) -> Buffer:
    """Sum the `histograms` in `slots` over all workers, in place, for the features that this worker searches.

    Returns the workers' total of `bucket_rows`, which counts the rows in each histogram.
    """
    cells, bands = len(panel.cells), slice(panel.bands.start, panel.bands.stop)
    lanes, first_cells = layout.tables.lanes[bands], layout.tables.band_cells[bands] - panel.cells.start
    used = lanes[lanes["feature"] != NO_FEATURE]
    cells_by_worker = np.bincount(used["feature"] % team.size, used["num_bins"], team.size).astype(np.int64)
    own_counts, step = device.get(bucket_rows), max(1, _MESSAGE_BYTES // (cells * CELL_BYTES))
    for first in range(0, len(slots), step):
        some = np.array(slots[first : first + step])
        on_host, places = histograms, some
        if not device.is_host:
            on_host, places = np.empty((len(some), cells, 2), np.int64), np.arange(len(some))
            for target, slot in zip(on_host, some.tolist(), strict=True):
                device.download(target, histograms[slot, :cells])
            device.synchronize()
        ends = np.cumsum(cells_by_worker * len(some))
        packed, cursors = np.empty((ends[-1], 2), np.int64), np.append(0, ends[:-1])
        # The search checks the sums too, but could not say whose histogram was wrong.
        if (feature := _pack(on_host, places, lanes, first_cells, cursors, packed)) != NO_FEATURE:
            raise Mismatch("the histograms of one node do not add up to the same totals", feature)
        parts, counts = zip(*team.exchange([(part, own_counts) for part in np.split(packed, ends[:-1])]), strict=True)
        _unpack(sum(parts[1:], parts[0]), on_host, places, lanes, first_cells, team.rank, team.size)
        if not device.is_host:
            for source, slot in zip(on_host, some.tolist(), strict=True):
                device.upload(histograms[slot, :cells], source)
    return device.put(np.sum(counts, axis=0))


@compiled
def _pack(
    histograms: np.ndarray,
    slots: np.ndarray,
    lanes: np.ndarray,
    first_cells: np.ndarray,
    cursors: np.ndarray,
    packed: np.ndarray,
) -> int:
    """Copy each feature's cells, from the `histograms` in `slots`, to `packed` at `cursors[its searching worker]`.

    Returns a feature whose cells do not add up to the same totals as the others', or else NO_FEATURE.
    """
    for slot in slots:
        histogram, expected = histograms[slot], (0, 0)
        for band in range(len(lanes)):
            for lane in lanes[band]:
                if lane.feature == NO_FEATURE:
                    continue
                gradient = hessian = 0
                cursor = cursors[lane.feature % len(cursors)]
                for bin in range(lane.num_bins):
                    cell = first_cells[band] + lane.first_cell + bin * step_of(lane)
                    packed[cursor + bin, 0], packed[cursor + bin, 1] = histogram[cell, 0], histogram[cell, 1]
                    gradient, hessian = gradient + histogram[cell, 0], hessian + histogram[cell, 1]
                cursors[lane.feature % len(cursors)] += lane.num_bins
                # A group with none of the trees' features was not built, and a sparse feature lacks a bin.
                if (gradient, hessian) != (0, 0) and lane.omitted_bin < 0:
                    if expected != (0, 0) and (gradient, hessian) != expected:
                        return lane.feature
                    expected = (gradient, hessian)
    return NO_FEATURE


@compiled
def _unpack(
    packed: np.ndarray,
    histograms: np.ndarray,
    slots: np.ndarray,
    lanes: np.ndarray,
    first_cells: np.ndarray,
    rank: int,
    size: int,
) -> None:
    cursor = 0
    for slot in slots:
        for band in range(len(lanes)):
            for lane in lanes[band]:
                for bin in range(lane.num_bins if lane.feature != NO_FEATURE and lane.feature % size == rank else 0):
                    cell = first_cells[band] + lane.first_cell + bin * step_of(lane)
                    histograms[slot, cell, 0], histograms[slot, cell, 1] = packed[cursor, 0], packed[cursor, 1]
                    cursor += 1
