"""Stores with dense and sparse features whose tiles are written by plain code, which can also write impossible ones."""

import dataclasses
import itertools

import numpy as np
import xxhash

from oocgbm_storage import FeatureTable, Store
from oocgbm_storage.array_index import IndexWriter
from oocgbm_storage.bin_files import BinArray
from oocgbm_storage.dense_layout import plan_dense
from oocgbm_storage.manifest import Manifest, RowSegment
from oocgbm_storage.sparse_layout import plan_sparse
from oocgbm_storage.transaction import Transaction
from store_samples import make_features


@dataclasses.dataclass
class MixedSample:
    features: FeatureTable
    bins: np.ndarray  # uint16 [features, rows]

    @classmethod
    def random(cls, rows=1003, count=120, seed=0, bin_counts=(1, 2, 3, 16, 200, 300), densities=(0, 0.01, 0.2, 1, 1)):
        """Features with a density of 1 are dense."""
        random = np.random.default_rng(seed)
        num_bins, density = random.choice(bin_counts, count), random.choice(densities, count).astype(np.float32)
        commonest = random.integers(num_bins)
        omitted_bin = np.where(density < 1, commonest, -1).astype(np.int32)
        features = dataclasses.replace(make_features(num_bins.tolist()), omitted_bin=omitted_bin, density=density)
        drawn = random.integers(num_bins[:, None], size=(count, rows))
        bins = np.where(random.random((count, rows)) < density[:, None], drawn, commonest[:, None])
        return cls(features, bins.astype(np.uint16))

    def write(self, path, block_rows=256, chunk_features=None, spoil=None):
        """`spoil(entries, bin_bits)` may change the list of each bundle's entries before its checksum is taken."""
        rows = self.bins.shape[1]
        with Transaction(path, overwrite=True) as transaction:
            dense = plan_dense(self.features, rows, block_rows, chunk_features)
            arrays = [self.write_dense(transaction, plan) for plan in dense]
            arrays += [
                self._write_sparse(transaction, plan, spoil) for plan in plan_sparse(self.features, rows, block_rows)
            ]
            files = transaction.write_features(self.features)
            transaction.commit(Manifest({}, files, [RowSegment(rows, block_rows, [arrays], {})]))
        return Store.open(path)

    def write_dense(self, transaction, plan):
        layout, path = plan.layout, transaction.new_part("bins")
        index = self._index(transaction, path, plan)
        for block, slab in itertools.product(range(layout.blocks), range(layout.slabs)):
            bins = self._block(plan, block)[slab * layout.tile_features :][: layout.tile_features]
            bits = (bins[:, :, None] >> np.arange(layout.bits) & 1).astype(bool).reshape(len(bins), -1)
            columns = np.packbits(bits, axis=1, bitorder="little")
            transaction.write(f"{path}/c/{slab}/{block}", [columns.tobytes().ljust(layout.tile_bytes, b"\0")])
            chunks = np.split(columns, range(0, len(columns), layout.features_per_checksum)[1:])
            index.add(block, slab, np.array(list(map(xxhash.xxh3_64_intdigest, chunks)), np.uint64))
        return index.finish()

    def _write_sparse(self, transaction, plan, spoil):
        layout, bundles, path = plan.layout, plan.bundles, transaction.new_part("entries")
        index = self._index(transaction, path, plan)
        for block in range(layout.blocks):
            bins, chunks = self._block(plan, block), [[] for _ in range(layout.chunks)]
            for line, row in np.argwhere(bins != self.features.omitted_bin[plan.features, None]).tolist():
                bundle = np.count_nonzero(bundles.first_features <= plan.features[line]) - 1
                number, bits = int(plan.features[line] - bundles.first_features[bundle]), int(bundles.bin_bits[bundle])
                chunks[bundle].append((number << 16 | row) << bits | int(bins[line, row]))
            for entries, bits in zip(chunks, bundles.bin_bits.tolist(), strict=True) if spoil else ():
                spoil(entries, bits)
            chunks = [np.array(entries, "<u4").tobytes() for entries in chunks]
            counts = np.array([len(chunk) // 4 for chunk in chunks])
            checksums = np.array(list(map(xxhash.xxh3_64_intdigest, chunks)), np.uint64)
            for slab, (start, stop) in enumerate(itertools.pairwise(bundles.slab_starts)):
                if any(chunks[start:stop]):
                    transaction.write(f"{path}/tile-{slab}-{block}/c.0", chunks[start:stop])
                index.add(block, slab, checksums[start:stop], counts[start:stop])
        return index.finish()

    def _index(self, transaction, path, plan):
        return IndexWriter(transaction, BinArray(0, path, plan, range(len(self.features))))

    def _block(self, plan, block):
        return self.bins[plan.features, plan.layout.first_row + block * plan.layout.block_rows :][
            :, : plan.layout.block_rows
        ]
