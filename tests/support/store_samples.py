"""Small stores with known content, packed and unpacked by plain code that shares nothing with the product's."""

import dataclasses
import errno
import itertools
import os
from pathlib import Path

import numpy as np

from oocgbm_storage import MISSING_NONE, FeatureTable, StoreWriter
from oocgbm_storage.files import OpenFile

# 2 full groups and one of 8 bytes, with every bit width.
MIXED_BINS = [300, 2, 17, 4, 16, 1, 256, 3] * 13


def make_features(bin_counts, prefix="f", **options):
    count = len(bin_counts)
    edges = np.concatenate([[*np.arange(bins - 1) + 0.5, np.inf] for bins in bin_counts])
    return FeatureTable.create(
        [f"{prefix}{feature}" for feature in range(count)],
        edges,
        np.cumsum([0, *bin_counts]),
        np.full(count, MISSING_NONE),
        np.zeros(count),
        np.array(bin_counts) - 1.0,
        np.zeros(count),
        np.full(count, 0.25),
        **options,
    )


def pack(features, bins):
    """bins [features, rows] as uint8 [groups, rows, 32]."""
    rows = np.zeros((bins.shape[1], 32 * len(features.group_widths)), np.uint8)
    for feature, values in enumerate(bins):
        offset = features.byte_offset[feature]
        rows[:, offset] |= ((values << features.bit_shift[feature]) & 255).astype(np.uint8)
        if features.bits[feature] == 16:
            rows[:, offset + 1] = values >> 8
    return np.ascontiguousarray(rows.reshape(len(rows), -1, 32).transpose(1, 0, 2))


@dataclasses.dataclass
class Sample:
    features: FeatureTable
    bins: np.ndarray  # [features, rows]
    labels: np.ndarray

    @classmethod
    def random(cls, rows=300, bin_counts=MIXED_BINS, seed=0, features=None):
        features = features or make_features(bin_counts)
        random = np.random.default_rng(seed)
        bins = random.integers(0, features.num_bins[:, None], (len(features), rows))
        return cls(features, bins, random.normal(size=rows))

    @property
    def packed(self):
        return pack(self.features, self.bins)

    def writer(self, path, **options):
        return StoreWriter(path, self.features, len(self.labels), **{"binning": {"max_bin": 300}, **options})

    def fill(self, writer):
        writer.write_bins(0, 0, self.packed)
        writer.write_column("label", 0, self.labels)

    def write(self, path, **options):
        with self.writer(path, **options) as writer:
            self.fill(writer)
            return writer.commit()

    def assert_stored_in(self, store, **read_options):
        assert store.features.same_bins(self.features)
        np.testing.assert_array_equal(read_packed(store, **read_options), self.packed)
        np.testing.assert_array_equal(store.read_column("label", 0, store.rows), self.labels)


def read_packed(store, *, direct=False, misalignment=0):
    """All bins through `read_strips`, into buffers that start `misalignment` bytes into a page."""
    widths = store.features.group_widths.tolist()
    packed = np.zeros((len(widths), store.rows, 32), np.uint8)
    for block, (start, stop) in enumerate(zip(store.block_starts, store.block_starts[1:], strict=False)):
        strips = []
        for width in widths:
            memory = np.full((stop - start) * width + 8192, 0xAB, np.uint8)
            strips.append(memory[-memory.ctypes.data % 4096 + misalignment :][: (stop - start) * width])
        store.read_strips(block, 0, strips, direct=direct)
        for group, (strip, width) in enumerate(zip(strips, widths, strict=True)):
            packed[group, start:stop, :width] = strip.reshape(-1, width)
            assert np.count_nonzero(strip.base != 0xAB) == np.count_nonzero(strip != 0xAB), "wrote outside the buffer"
    return packed


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def snapshot(folder):
    return {path: path.read_bytes() for path in files_in(folder)}


def break_reads(monkeypatch, fault, is_faulty):
    """Spoils the reads for whose number `is_faulty` holds. Returns the counter of reads."""
    numbers, read_some = itertools.count(), OpenFile._read_some

    def faulty(file, offset, buffers):
        if not is_faulty(next(numbers)):
            return read_some(file, offset, buffers)
        if fault == "short":
            return read_some(file, offset + file.size(), buffers)
        if fault != "flip":
            raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))
        count = read_some(file, offset, buffers)
        buffers[0][:] ^= 1
        return count

    monkeypatch.setattr(OpenFile, "_read_some", faulty)
    return numbers
