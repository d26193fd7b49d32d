"""Adds up histograms where workers own rows."""

from collections.abc import Sequence

import numpy as np

from oocgbm.boosting.team import Team
from oocgbm.streaming.integrity import Mismatch
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.layout import HistogramLayout
from oocgbm_kernels.records import CELL_BYTES, LANES, NO_FEATURE, Buffer, Panel

_MESSAGE_BYTES = 16 << 20


def add_over_team(
    team: Team,
    device: Device,
    layout: HistogramLayout,
    panel: Panel,
    histograms: Buffer,
    slots: Sequence[int],
    bucket_rows: Buffer,
) -> Buffer:
    """Leaves every worker with the sums of these slots. Returns the sums of `bucket_rows`."""
    cells, bands = len(panel.cells), slice(panel.bands.start, panel.bands.stop)
    lanes, first_cells = layout.tables.lanes[bands], layout.tables.band_cells[bands] - panel.cells.start
    counts, step = device.get(bucket_rows).copy(), max(1, _MESSAGE_BYTES // (cells * CELL_BYTES))
    for first in range(0, len(slots), step):
        some = [histograms[slot, :cells] for slot in slots[first : first + step]]
        # The row counts travel with the first histograms.
        message = np.empty(len(some) * cells * 2 + (0 if first else len(counts)), np.int64)
        own = message[: len(some) * cells * 2].reshape(len(some), cells, 2)
        message[own.size :] = counts[: len(message) - own.size]
        for target, source in zip(own, some, strict=True):
            device.download(target, source)
        device.synchronize()
        # The search checks the sums too, but could not say whose histogram was wrong.
        if (feature := _odd_feature(own, lanes, first_cells)) != NO_FEATURE:
            raise Mismatch("the histograms of one node do not add up to the same totals", feature)
        total = team.add(message)
        for target, source in zip(some, total[: own.size].reshape(own.shape), strict=True):
            device.upload(target, source)
        counts = counts if first else total[own.size :].copy()
    return device.put(counts)


@compiled
def _odd_feature(histograms: np.ndarray, lanes: np.ndarray, first_cells: np.ndarray) -> int:
    """One whose totals are not those of the features before it. Groups that were not built have none."""
    for histogram in histograms:
        expected = (0, 0)
        for band in range(len(lanes)):
            for lane in lanes[band]:
                gradient = hessian = 0
                for bin in range(lane.num_bins if lane.feature != NO_FEATURE else 0):
                    gradient += histogram[first_cells[band] + lane.first_cell + bin * LANES, 0]
                    hessian += histogram[first_cells[band] + lane.first_cell + bin * LANES, 1]
                if gradient == 0 and hessian == 0:
                    continue
                if expected != (0, 0) and (gradient, hessian) != expected:
                    return lane.feature
                expected = (gradient, hessian)
    return NO_FEATURE
