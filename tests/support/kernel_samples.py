"""Bins that are packed by hand, and their histograms, for the tests of the kernels."""

import copy

import numpy as np

from oocgbm.streaming.places import place_features
from oocgbm_kernels.histogram_layout import HistogramLayout, describe_features


def page_of(device, strips):
    locations = np.concatenate([device.locate(strip, np.zeros(1, np.int64)) for strip in strips])
    return device.page(locations, np.arange(len(strips), dtype=np.int32), len(strips[0]))


def entries_of(bins, omitted_bins, bin_bits):
    """The chunk that lists `bins`, [features, rows], without each feature's omitted bin."""
    feature, row = np.nonzero(bins != np.reshape(omitted_bins, (-1, 1)))
    return ((feature * 65536 + row) * 2**bin_bits + bins[feature, row]).astype(np.uint32)


class Table:
    """Random bins, packed by hand."""

    def __init__(self, num_bins, rows, seed=0, zeros=0.0, has_nan=False, categorical=False, **flags):
        random = np.random.default_rng(seed)
        self.num_bins, self.rows = np.array(sorted(num_bins, reverse=True)), rows
        self.bits = np.array([next(bits for bits in (1, 2, 4, 8, 16) if count <= 1 << bits) for count in self.num_bins])
        self.bins = (random.integers(0, self.num_bins, (rows, len(self.bits))) * (random.random((rows, 1)) >= zeros)).T
        places, place = [], 0
        for index, bits in enumerate(self.bits):
            place += -place % 8 if bits != self.bits[index - 1] else 0
            places.append(place)
            place += bits
        self.places, self.omitted_bins = np.array(places), np.full(len(places), -1)
        row_bytes = -(-place // 32) * 4
        packed = np.zeros((rows, row_bytes + 1), np.uint8)
        for bins, place in zip(self.bins, places, strict=True):
            packed[:, place // 8] |= (bins << place % 8 & 255).astype(np.uint8)
            packed[:, place // 8 + 1] |= (bins >> 8).astype(np.uint8)
        self.strips = [packed[:, start : min(start + 32, row_bytes)].copy() for start in range(0, row_bytes, 32)]
        widths, features = np.array([strip.shape[1] for strip in self.strips]), np.arange(len(self.bits))
        self.lanes = describe_features(
            features,
            self.num_bins,
            has_nan_bin=has_nan,
            first_bin_is_commonest=features % 2 == 1,
            is_categorical=categorical,
            **flags,
        )
        self.use_layout(
            HistogramLayout.create(widths, self.places, self.bits, self.num_bins), self.lanes, self.lanes[:0]
        )

    def use_layout(self, shape, dense, sparse):
        self.layout = shape.with_features(dense, sparse, len(self.bits))
        self.groups = len(self.layout.cell_starts) - 1
        self.panel = self.layout.panel(range(self.groups))

    def as_sparse(self, omitted_bins):
        """The same table, in which the features with an omitted bin, which is not -1, are laid out as sparse."""
        twin, lanes, is_sparse = copy.copy(self), self.lanes.copy(), omitted_bins >= 0
        twin.omitted_bins = lanes["omitted_bin"] = omitted_bins
        first_bits, widths = place_features(self.bits[~is_sparse])
        shape = HistogramLayout.create(widths, first_bits, self.bits[~is_sparse], self.num_bins[~is_sparse])
        twin.use_layout(shape, lanes[~is_sparse], lanes[is_sparse])
        return twin

    def page(self, device):
        self.on_device = [device.put(strip) for strip in self.strips]
        return page_of(device, self.on_device)

    def cells(self, feature):
        place = self.layout.feature_lanes[feature]
        first = self.layout.tables.band_cells[place // 32] + self.layout.tables.lanes.reshape(-1)[place]["first_cell"]
        return first + (32 if self.omitted_bins[feature] < 0 else 1) * np.arange(self.num_bins[feature])

    def histogram(self, rows, values):
        cells = np.zeros((len(self.panel.cells), 2), np.int64)
        for feature, bins in enumerate(self.bins):
            np.add.at(cells, self.cells(feature)[bins[rows]], values[rows])
            if self.omitted_bins[feature] >= 0:
                cells[self.cells(feature)[self.omitted_bins[feature]]] = 0
        return cells


def word_sums(array):
    return np.ascontiguousarray(array).view(np.uint32).reshape(len(array), -1).sum(axis=1, dtype=np.int64)


def sums_of(device, array):
    return device.put(word_sums(array))


def assert_sums(device, sums, array):
    np.testing.assert_array_equal(device.get(sums), word_sums(device.get(array)))
