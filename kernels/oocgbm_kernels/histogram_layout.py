"""Where each feature's bins lie in a histogram.

A *cell* holds one bin's sums. A group's histogram is lines of 32 cells, with a column for each byte of the group, so
that neighbouring GPU threads touch neighbouring cells. A byte may pack several b-bit features, and the bins of its k-th
start at line k * 2**b. A *band* is the k-th feature of each of a group's 32 bytes. One warp searches a band, and a set
of features (a *mask*) has one 32-bit word for each band.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from oocgbm_kernels.records import (
    DECREASING,
    FEATURE_LANE,
    FIRST_BIN_IS_COMMONEST,
    GROUP,
    HAS_NAN_BIN,
    INCREASING,
    IS_CATEGORICAL,
    LANES,
    NO_FEATURE,
    ZERO_BIN_SHIFT,
    ZERO_IS_MISSING,
    Buffer,
    Panel,
)


class LayoutTables(NamedTuple):
    """The tables from which the kernels learn where each feature lies, in a packed row and in a histogram."""

    groups: Buffer
    """A `records.GROUP` for each group, with its width in bytes and the place of its cells in a histogram."""
    column_bits: Buffer
    """The width in bits of the features that start in each byte, or 0 if none does, as uint8 [groups, 32]."""
    lanes: Buffer
    """The features of each band (up to 32 of one group, searched together), as FEATURE_LANE [bands, 32]."""
    band_cells: Buffer
    """For each band of features, the histogram cell at which its group starts, as int64."""


@dataclass(frozen=True)
class HistogramLayout:
    """The places of a table's features in a histogram, and in the bit masks that hold sets of features."""

    tables: LayoutTables
    cell_starts: np.ndarray
    """The index of each group's first cell in a histogram, as int64. A last entry is the total of cells."""
    band_starts: np.ndarray
    """The index in `tables.lanes` of each group's first band, as int64. A last entry is the total of bands."""
    feature_lanes: np.ndarray
    """Each feature's int64 place in `tables.lanes` and in a mask, 32 * band + lane, or -1 if the layout lacks it."""

    @classmethod
    def create(
        cls,
        *,
        group_widths: np.ndarray,
        byte_offset: np.ndarray,
        bit_shift: np.ndarray,
        bits: np.ndarray,
        num_bins: np.ndarray,
        has_nan_bin: np.ndarray | bool = False,
        first_bin_is_commonest: np.ndarray | bool = False,
        is_categorical: np.ndarray | bool = False,
        directions: np.ndarray | int = 0,
        missing_zero_bin: np.ndarray | int = -1,
    ) -> "HistogramLayout":
        """Lays out a histogram, given each feature's place in a packed row (`byte_offset`, `bit_shift` and `bits`).

        `directions` are the monotone constraints. `missing_zero_bin` is the bin of the value 0 for a feature in which
        0 counts as missing, and otherwise -1.
        """
        group_count = len(group_widths)
        group, column = np.divmod(byte_offset.astype(np.int64), LANES)
        bits = bits.astype(np.int64)
        rank = bit_shift // bits
        first_line = rank << bits

        def largest_per_group(values: np.ndarray) -> np.ndarray:
            largest = np.zeros(group_count, np.int64)
            np.maximum.at(largest, group, values)
            return largest

        # A packed byte gets all its lines, so that the kernels need not know which of its features exist.
        lines = largest_per_group(np.where(bits < 8, (8 // bits) << bits, num_bins))
        cell_starts = np.concatenate([[0], np.cumsum(lines * LANES)])
        band_counts = largest_per_group(rank + 1)
        band_starts = np.concatenate([[0], np.cumsum(band_counts)])

        groups = np.zeros(group_count, GROUP)
        groups["first_cell"] = cell_starts[:-1]
        groups["cells"] = lines * LANES
        groups["width"] = group_widths
        byte_values = largest_per_group(np.where(bits == 8, num_bins, 256))
        groups["byte_values"] = np.where(largest_per_group(bits) == 16, 0, byte_values)
        column_bits = np.zeros((group_count, LANES), np.uint8)
        column_bits[group, column] = bits

        feature_lanes = (band_starts[group] + rank) * LANES + column
        lanes = np.zeros(band_starts[-1] * LANES, FEATURE_LANE)
        lanes["feature"] = NO_FEATURE
        lanes["feature"][feature_lanes] = np.arange(len(bits))
        lanes["first_cell"][feature_lanes] = first_line * LANES + column
        lanes["num_bins"][feature_lanes] = num_bins
        lanes["flags"][feature_lanes] = (
            HAS_NAN_BIN * has_nan_bin
            + FIRST_BIN_IS_COMMONEST * first_bin_is_commonest
            + IS_CATEGORICAL * is_categorical
            + INCREASING * (directions > 0)
            + DECREASING * (directions < 0)
            + (ZERO_IS_MISSING + (missing_zero_bin << ZERO_BIN_SHIFT)) * (missing_zero_bin >= 0)
        )

        tables = LayoutTables(groups, column_bits, lanes.reshape(-1, LANES), np.repeat(cell_starts[:-1], band_counts))
        return cls(tables, cell_starts, band_starts, feature_lanes)

    def with_features(self, features: np.ndarray, of: "HistogramLayout") -> "HistogramLayout":
        """Returns a copy in which feature i's place holds feature `features[i]` of layout `of` (none if NO_FEATURE)."""
        is_filled = features != NO_FEATURE
        lanes, places = self.tables.lanes.copy(), self.feature_lanes[is_filled]
        lanes["feature"] = NO_FEATURE
        for field in ("feature", "num_bins", "flags"):
            lanes.reshape(-1)[field][places] = of.tables.lanes.reshape(-1)[field][of.feature_lanes[features[is_filled]]]
        feature_lanes = np.full(len(of.feature_lanes), -1)
        feature_lanes[features[is_filled]] = places
        return replace(self, tables=self.tables._replace(lanes=lanes), feature_lanes=feature_lanes)

    def renumbered(self, features: np.ndarray, count: int) -> "HistogramLayout":
        """Returns a copy in which feature i has the number `features[i]`, out of `count`. Other numbers are absent."""
        lanes, feature_lanes = self.tables.lanes.copy(), np.full(count, -1)
        lanes.reshape(-1)["feature"][self.feature_lanes] = features
        feature_lanes[features] = self.feature_lanes
        return replace(self, tables=self.tables._replace(lanes=lanes), feature_lanes=feature_lanes)

    @property
    def bands(self) -> int:
        return int(self.band_starts[-1])

    @property
    def most_categories(self) -> int:
        """The number of bins in the largest categorical feature, or 0 if there is none."""
        lanes = self.tables.lanes
        return int(lanes["num_bins"][lanes["flags"] & IS_CATEGORICAL != 0].max(initial=0))

    @property
    def table_bytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    def placed(self, put: Callable[[np.ndarray], Buffer]) -> LayoutTables:
        """Returns `self.tables` in a device's memory. `put` is that device's `Device.put`."""
        return LayoutTables(*map(put, self.tables))

    def panel(self, groups: range) -> Panel:
        cells, bands = (
            range(starts[groups.start], starts[groups.stop]) for starts in (self.cell_starts, self.band_starts)
        )
        return Panel(groups, cells, bands)

    def mask_of(self, features: np.ndarray) -> np.ndarray:
        """Returns `features` as a bit mask in the order of `tables.lanes`, without any that the layout lacks."""
        places = self.feature_lanes[features]
        chosen = np.zeros(self.bands * LANES, bool)
        chosen[places[places >= 0]] = True
        return np.packbits(chosen, bitorder="little").view("<u4")

    def groups_of(self, mask: np.ndarray) -> np.ndarray:
        """Returns the numbers of the groups that hold a feature of `mask`."""
        return np.flatnonzero(np.bitwise_or.reduceat(mask, self.band_starts[:-1]))
