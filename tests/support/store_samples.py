"""Small stores with known content."""

import dataclasses
import errno
import itertools
import os
from pathlib import Path

import numpy as np

from oocgbm_storage import MISSING_NONE, FeatureTable, StoreWriter, native_chunks
from oocgbm_storage.block_chunks import BlockChunks
from oocgbm_storage.files import OpenFile

# Every bit width.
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

    @classmethod
    def mixed(cls, rows=300, bin_counts=MIXED_BINS, seed=0, density=0.1):
        """About two thirds of the features are sparse, with any omitted bin and an entry in `density` of the rows."""
        dense, random = cls.random(rows, bin_counts, seed), np.random.default_rng([seed, 1])
        is_sparse = random.random(len(bin_counts)) < 2 / 3
        omitted = np.where(is_sparse, random.integers(0, bin_counts), -1).astype(np.int32)
        shares = np.where(is_sparse, density, 1).astype(np.float32)
        bins = np.where(random.random(dense.bins.shape) < shares[:, None], dense.bins, omitted[:, None])
        return cls(dataclasses.replace(dense.features, omitted_bin=omitted, density=shares), bins, dense.labels)

    @property
    def numbers(self):
        return np.arange(len(self.features))

    def writer(self, path, **options):
        return StoreWriter(path, self.features, len(self.labels), **{"binning": {"max_bin": 300}, **options})

    def fill(self, writer):
        writer.write_bins(0, self.numbers, self.bins)
        writer.write_column("label", 0, self.labels)

    def write(self, path, **options):
        with self.writer(path, **options) as writer:
            self.fill(writer)
            return writer.commit()

    def assert_stored_in(self, store):
        assert store.features.same_bins(self.features)
        np.testing.assert_array_equal(read_bins(store), self.bins)
        np.testing.assert_array_equal(store.read_column("label", 0, store.rows), self.labels)


def write_somehow(writer, sample, rows, features, random):
    """Gives `writer` the sample's bins of these rows and features: as they are, or as entries in a random order."""
    bins, form = sample.bins[features, rows.start : rows.stop], random.integers(3)
    if form == 0:
        return writer.write_bins(rows.start, features, bins)
    unlisted = None if form == 1 else random.integers(0, sample.features.num_bins)
    blanks = np.maximum(sample.features.omitted_bin, 0) if unlisted is None else unlisted
    listed = (bins != blanks[features, None]) | (random.random(bins.shape) < 0.05)
    lines, places = random.permutation(np.argwhere(listed)).T
    chosen = None if len(features) == len(sample.features) else features
    return writer.write_entries(rows, features[lines], places, bins[lines, places], features=chosen, unlisted=unlisted)


def read_bins(store, features=None):
    """The bins of some features, by default all, as [features, rows]."""
    features = np.arange(len(store.features)) if features is None else features
    return np.hstack([store.read_feature_bins(block, features) for block in range(len(store.block_starts) - 1)])


def read_chunks(store, *, direct=False, misalignment=0):
    """All chunks of each block, read into buffers that start `misalignment` bytes into a page."""
    blocks = []
    for block in range(len(store.block_starts) - 1):
        sizes = store.chunk_sizes(block)
        memory = np.full(sizes.sum() + 8192, 0xAB, np.uint8)
        out = memory[-memory.ctypes.data % 4096 + misalignment :][: sizes.sum()]
        store.read_chunks(block, range(len(sizes)), out, direct=direct)
        assert np.count_nonzero(memory != 0xAB) == np.count_nonzero(out != 0xAB), "wrote outside the buffer"
        blocks.append(out.tobytes())
    return blocks


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def snapshot(folder):
    return {path: path.read_bytes() for path in files_in(folder)}


def break_reads(monkeypatch, fault, is_faulty):
    """Spoils the reads for whose number `is_faulty` holds. Returns the counter of reads."""
    numbers, read_once = itertools.count(), OpenFile._read_some

    def read_some(file, offset, buffers):
        """Without `preadv` a read fills one buffer, which may be padding that nothing checks."""
        if hasattr(os, "preadv"):
            return read_once(file, offset, buffers)
        start = offset
        for buffer in filter(len, buffers):
            offset += (count := read_once(file, offset, [buffer]))
            if count < len(buffer):
                break
        return offset - start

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
    # The compiled reader hands over to that method when it meets a fault.
    monkeypatch.setattr(BlockChunks, "_read_compiled", lambda *_: native_chunks.NOT_DONE)
    return numbers
