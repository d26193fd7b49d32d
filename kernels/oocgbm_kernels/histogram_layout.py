"""Where each feature's bins lie in a histogram.

A *cell* holds one bin's sums. A group's histogram is lines of 32 cells, with a column for each byte of the group, so
that neighbouring GPU threads touch neighbouring cells. A byte may pack several b-bit features, and the bins of its k-th
start at line k * 2**b. A *band* is the k-th feature of each of a group's 32 bytes. One warp searches a band, and a set
of features (a *mask*) has one 32-bit word for each band.

Sparse features follow the dense groups, each with just as many cells as it has bins. Each 32 of them are a band, and
a few bands count as a group.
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

SPARSE_GROUP_CELLS = 4096
"""A group of sparse features has at most this many cells before its last band."""


def _unused_lanes(count: int) -> np.ndarray:
    lanes = np.zeros(count, FEATURE_LANE)
    lanes["feature"], lanes["omitted_bin"], lanes["gain_factor"] = NO_FEATURE, -1, 1
    return lanes


def describe_features(
    features: np.ndarray,
    num_bins: np.ndarray,
    *,
    has_nan_bin: np.ndarray | bool = False,
    first_bin_is_commonest: np.ndarray | bool = False,
    is_categorical: np.ndarray | bool = False,
    directions: np.ndarray | int = 0,
    missing_zero_bin: np.ndarray | int = -1,
    omitted_bin: np.ndarray | int = -1,
    gain_factors: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Returns the FEATURE_LANE records of `features`, for `HistogramLayout.with_features`.

    `directions` are the monotone constraints. `missing_zero_bin` is the bin of the value 0 for a feature in which 0
    counts as missing, and otherwise -1.
    """
    lanes = _unused_lanes(len(features))
    lanes["feature"], lanes["num_bins"], lanes["omitted_bin"] = features, num_bins, omitted_bin
    lanes["gain_factor"] = gain_factors
    lanes["flags"] = (
        HAS_NAN_BIN * has_nan_bin
        + FIRST_BIN_IS_COMMONEST * first_bin_is_commonest
        + IS_CATEGORICAL * is_categorical
        + INCREASING * (directions > 0)
        + DECREASING * (directions < 0)
        + (ZERO_IS_MISSING + (missing_zero_bin << ZERO_BIN_SHIFT)) * (missing_zero_bin >= 0)
    )
    return lanes


class LayoutTables(NamedTuple):
    """The tables from which the kernels learn where each feature lies, in a packed row and in a histogram."""

    groups: Buffer
    """A `records.GROUP` for each dense group, with its width in bytes and the place of its cells in a histogram."""
    column_bits: Buffer
    """The width in bits of the features that start in each byte, or 0 if none does, as uint8 [groups, 32]."""
    lanes: Buffer
    """The features of each band (up to 32 of one group, searched together), as FEATURE_LANE [bands, 32]."""
    band_cells: Buffer
    """For each band of features, the histogram cell from which their `first_cell` counts, as int64."""
    sparse_cells: Buffer
    """The int64 first cell of each feature that is sparse here, or else -1. It is empty if none is sparse."""


@dataclass(frozen=True)
class HistogramLayout:
    """The places of a table's features in a histogram, and in the bit masks that hold sets of features."""

    tables: LayoutTables
    cell_starts: np.ndarray
    """The index of each group's first cell in a histogram, as int64. A last entry is the total of cells."""
    band_starts: np.ndarray
    """The index in `tables.lanes` of each group's first band, as int64. A last entry is the total of bands."""
    feature_lanes: np.ndarray
    """Each feature's int32 place in `tables.lanes` and in a mask, 32 * band + lane, or -1 if the layout lacks it."""

    @classmethod
    def create(
        cls, group_widths: np.ndarray, first_bits: np.ndarray, bits: np.ndarray, num_bins: np.ndarray
    ) -> "HistogramLayout":
        """Lays out dense features 0, 1, ..., which start at `first_bits` of a row. `with_features` names them."""
        group_count = len(group_widths)
        group, column = np.divmod(first_bits // 8, LANES)
        bits = bits.astype(np.int64)
        rank = first_bits % 8 // bits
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
        lanes = _unused_lanes(band_starts[-1] * LANES)
        lanes["feature"][feature_lanes] = np.arange(len(bits))
        lanes["first_cell"][feature_lanes] = first_line * LANES + column
        lanes["num_bins"][feature_lanes] = num_bins

        band_cells, none = np.repeat(cell_starts[:-1], band_counts), np.empty(0, np.int64)
        tables = LayoutTables(groups, column_bits, lanes.reshape(-1, LANES), band_cells, none)
        return cls(tables, cell_starts, band_starts, feature_lanes.astype(np.int32))

    def with_features(self, dense: np.ndarray, sparse: np.ndarray, count: int) -> "HistogramLayout":
        """Returns a layout of real features, numbered below `count`. The arrays come from `describe_features`.

        `dense[i]` takes the place of this layout's feature i, which stays empty for NO_FEATURE. `sparse` is ascending.
        """
        is_filled, first_sparse = dense["feature"] != NO_FEATURE, self.bands * LANES
        lanes = _unused_lanes(first_sparse + len(sparse) + -len(sparse) % LANES)
        places, own = self.feature_lanes[is_filled], slice(first_sparse, first_sparse + len(sparse))
        lanes[places], lanes[own] = dense[is_filled], sparse
        lanes["first_cell"][:first_sparse], lanes["omitted_bin"][places] = self.tables.lanes["first_cell"].ravel(), -1
        feature_lanes = np.full(count, -1, np.int32)
        feature_lanes[dense["feature"][is_filled]] = places
        layout = replace(self, tables=self.tables._replace(lanes=lanes.reshape(-1, LANES)), feature_lanes=feature_lanes)
        if not len(sparse):
            return layout

        feature_lanes[sparse["feature"]] = np.arange(own.start, own.stop)
        ends = self.cell_starts[-1] + np.cumsum(sparse["num_bins"], dtype=np.int64)
        first_cells, sparse_cells = ends - sparse["num_bins"], np.full(count, -1)
        sparse_cells[sparse["feature"]], band_cells = first_cells, first_cells[::LANES]
        lanes["first_cell"][own] = first_cells - np.repeat(band_cells, LANES)[: len(sparse)]
        first_bands = np.flatnonzero(np.diff(band_cells // SPARSE_GROUP_CELLS, prepend=-1))
        return replace(
            layout,
            tables=layout.tables._replace(
                band_cells=np.concatenate([self.tables.band_cells, band_cells]), sparse_cells=sparse_cells
            ),
            cell_starts=np.concatenate([self.cell_starts[:-1], band_cells[first_bands], ends[-1:]]),
            band_starts=np.concatenate([self.band_starts[:-1], self.bands + np.append(first_bands, len(band_cells))]),
        )

    def lanes_of(self, features: np.ndarray) -> np.ndarray:
        """Returns what `describe_features` gave for these features of the layout. NO_FEATURE stays as it is."""
        lanes = self.tables.lanes.reshape(-1)[self.feature_lanes[features]]
        lanes["feature"] = features
        return lanes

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
        dense, features = len(self.tables.groups), self.tables.lanes["feature"]
        own = self.tables.groups[groups.start : groups.stop]
        wide_bins = int(own["cells"][own["byte_values"] == 0].max(initial=0)) // LANES
        if groups.stop <= dense:
            return Panel(groups, cells, bands, most_wide_bins=wide_bins)
        sparse = range(features[self.band_starts[max(groups.start, dense)], 0], features[bands[-1]].max() + 1)
        return Panel(range(min(groups.start, dense), dense), cells, bands, sparse, wide_bins)

    def mask_of(self, features: np.ndarray) -> np.ndarray:
        """Returns `features` as a bit mask in the order of `tables.lanes`, without any that the layout lacks."""
        places = self.feature_lanes[features]
        chosen = np.zeros(self.bands * LANES, bool)
        chosen[places[places >= 0]] = True
        return np.packbits(chosen, bitorder="little").view("<u4")

    def groups_of(self, mask: np.ndarray) -> np.ndarray:
        """Returns the numbers of the groups, dense or sparse, that hold a feature of `mask`."""
        return np.flatnonzero(np.bitwise_or.reduceat(mask, self.band_starts[:-1]))
