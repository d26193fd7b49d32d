"""`BlockReader`, which finds features among the chunks of a block, and reads their bins."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from oocgbm_storage.bin_reader import BinReader, Shares
from oocgbm_storage.block_chunks import BlockChunks, Shared
from oocgbm_storage.chunks import ChunkPlaces, Entries, batches, select_entries, unpack_dense
from oocgbm_storage.feature_runs import Holders, expand_ranges, run_heads
from oocgbm_storage.layout import METADATA_NAME
from oocgbm_storage.sparse_layout import ENTRY_BYTES
from oocgbm_storage.sparse_reader import BinLimits, SparseReader

_READ_BYTES = 4 << 20


class BlockReader(BlockChunks):
    """Finds features among the chunks of blocks of this many `rows`. A later dense array supersedes earlier ones.

    With `lists_places` it keeps each feature's place, which is the quickest way to find it.
    """

    def __init__(
        self, arrays: Sequence[tuple[BinReader, int, int]], shared: Shared, rows: int, lists_places: bool
    ) -> None:
        super().__init__(arrays, shared)
        self.rows, self._lists_places = rows, lists_places
        self._sparse = [
            (index, reader) for index, (reader, _, _) in enumerate(arrays) if isinstance(reader, SparseReader)
        ]

    def check_features(self) -> None:
        """Raise StoreError unless the arrays hold every feature, as the feature table says, and no sparse one twice."""
        self.find(np.empty(0, np.int64))

    def find(self, features: np.ndarray) -> ChunkPlaces:
        count = int(self._holders.bounds[-1])
        if len(features) and features.view(np.uint64).max() >= count:
            raise IndexError(f"features {features.min()} to {features.max()} are not among {count}")
        return self._all_places.take(features) if self._lists_places else self._search(features)

    def read(self, block: int, chunks: np.ndarray, out: np.ndarray, direct: bool, check: bool) -> int:
        read_bytes = self.read_checked(block, chunks, out, direct, check)
        for index, reader in self._sparse:
            start, stop = chunks.searchsorted(self.first_chunks[index : index + 2]).tolist()
            if start < stop and not reader.are_checked(block, chunks[start:stop] - self.first_chunks[index]):
                self.check_features()
                [(_, spots)], table = self.split(block, chunks[start:stop]), self.shared.read_table()
                entries = out[self.sizes(block)[chunks[:start]].sum() :][: spots.sizes.sum()].view("<u4")
                offset, name = self.arrays[index][2], functools.partial(self.name, index)
                limits = BinLimits(table.num_bins[offset:], table.omitted_bin[offset:])
                reader.check_entries(block, spots, entries, limits, name)
        return read_bytes

    def shares(self, blocks: int) -> Iterator[Shares]:
        """Yield the bytes that this many blocks take for ranges of features, which together are all the features."""
        holders = self._holders
        for index, (reader, first, offset) in enumerate(self.arrays):
            if len(runs := np.flatnonzero(holders.arrays == index)):
                ranges = holders.bounds[runs] - offset, holders.bounds[runs + 1] - offset
                starts, stops, nbytes = reader.shares(range(first, first + blocks), *ranges)
                yield Shares(starts + offset, stops + offset, nbytes)

    def read_bins(self, block: int, features: np.ndarray) -> np.ndarray:
        bins, places = np.empty((len(features), self.rows), np.uint16), self.find(features)
        lines = np.flatnonzero(places.stride > 0)
        for chosen, data, starts, _ in self._read_in_batches(block, places.chunks[lines]):
            unpack_dense(data, starts, places.take(lines[chosen]), bins, lines[chosen])
        if len(lines := np.flatnonzero(places.stride == 0)):
            bins[lines] = self.shared.read_table().omitted_bin[features[lines], None].astype(np.uint16)
            for chosen, entries in self._select_in_batches(block, places.take(lines)):
                bins[np.repeat(lines[chosen], np.diff(entries.offsets)), entries.rows] = entries.bins
        return bins

    def read_entries(self, block: int, features: np.ndarray) -> Entries:
        places = self.find(features)
        if places.stride.any():
            raise ValueError(f"feature {features[places.stride.argmax()]} is dense, so it has no entries")
        found, counts = list(self._select_in_batches(block, places)), np.zeros(len(features), np.int64)
        for chosen, entries in found:
            counts[chosen] = np.diff(entries.offsets)
        offsets = np.r_[0, np.cumsum(counts)]
        rows, bins = np.empty((2, offsets[-1]), np.uint16)
        for chosen, entries in found:
            targets = expand_ranges(offsets[chosen], counts[chosen])
            rows[targets], bins[targets] = entries.rows, entries.bins
        return Entries(offsets, rows, bins)

    @functools.cached_property
    def _holders(self) -> Holders:
        table = self.shared.read_table()
        holders = Holders.of([(reader.features, offset) for reader, _, offset in self.arrays])
        fits = holders.bounds[-1] == len(table) and holders.arrays.min() >= 0
        if fits:
            is_sparse = np.array([reader.is_sparse for reader, _, _ in self.arrays])[holders.arrays]
            sparse_counts = np.diff(table.sparse_features.searchsorted(holders.bounds))
            fits = (sparse_counts == is_sparse * np.diff(holders.bounds)).all()
        # Kernels use every entry of a bundle, so one array must list exactly the sparse features of its segment.
        for reader, _, offset in (array for array in self.arrays if array[0].is_sparse):
            stop = table.segment_starts[table.segment_starts.searchsorted(offset, "right")]
            is_alone = sum(other.is_sparse and start == offset for other, _, start in self.arrays) == 1
            fits = (
                fits
                and is_alone
                and len(reader.features) == np.diff(table.sparse_features.searchsorted([offset, stop]))[0]
            )
        if not fits:
            raise self.shared.folder.damaged(METADATA_NAME, "its bins do not fit its feature table")
        return holders

    @functools.cached_property
    def _all_places(self) -> ChunkPlaces:
        return self._search(np.arange(self._holders.bounds[-1]))

    def _search(self, features: np.ndarray) -> ChunkPlaces:
        places, (arrays, positions) = ChunkPlaces.empty(len(features)), self._holders.find(features)
        present = np.bincount(arrays).nonzero()[0].tolist()
        for index in present:
            (reader, _, offset), chosen = self.arrays[index], arrays == index if len(present) > 1 else slice(None)
            for field, values in zip(places, reader.place(features[chosen] - offset, positions[chosen]), strict=True):
                field[chosen] = values
        places.chunks[:] += self.first_chunks[arrays]
        return places

    def _read_in_batches(
        self, block: int, chunks: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Read `chunks`, which may repeat and be in any order. For each batch, yield which items of `chunks` it holds,
        its bytes, and where each of those chunks starts and stops in them. The next batch overwrites the bytes."""
        if len(chunks) == 0:
            return
        order = np.argsort(chunks, kind="stable")
        heads = np.r_[run_heads(chunks[order]), len(order)]
        distinct = chunks[order[heads[:-1]]]
        sizes = self.sizes(block)[distinct]
        buffer = np.empty(min(sizes.sum(), max(sizes.max(), _READ_BYTES)), np.uint8)
        for some in batches(sizes, _READ_BYTES):
            ends, repeats = np.cumsum(sizes[some]), np.diff(heads[some.start : some.stop + 1])
            self.read(block, distinct[some], buffer[: ends[-1]], direct=False, check=True)
            chosen = order[heads[some.start] : heads[some.stop]]
            yield chosen, buffer[: ends[-1]], np.repeat(ends - sizes[some], repeats), np.repeat(ends, repeats)

    def _select_in_batches(self, block: int, places: ChunkPlaces) -> Iterator[tuple[np.ndarray, Entries]]:
        for chosen, data, starts, stops in self._read_in_batches(block, places.chunks):
            ranges = starts // ENTRY_BYTES, stops // ENTRY_BYTES
            yield chosen, select_entries(data.view("<u4"), *ranges, places.take(chosen))
