"""`BlockReader`, which presents all the arrays that hold some blocks as one list of chunks for each block."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oocgbm_storage.bin_reader import BinReader, Shares, Spots
from oocgbm_storage.chunks import ChunkPlaces, Entries, batches, select_entries, unpack_dense
from oocgbm_storage.feature_runs import Holders, expand_ranges, run_heads
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.layout import METADATA_NAME
from oocgbm_storage.sparse_layout import ENTRY_BYTES
from oocgbm_storage.sparse_reader import BinLimits, SparseReader

# For a store with no more features than this, each one's place is kept, which is the quickest way to find it.
_MOST_LISTED_FEATURES = 1 << 11
_READ_BYTES = 4 << 20
_NAMED_FEATURES = 3


class BlockReader:
    """Reads blocks that have the same rows and arrays: a row segment's whole blocks, or its shorter last one.

    Each of `arrays` is a reader, the number of the first of these blocks in its array, and the number of the first
    feature of its feature segment. A later dense array supersedes earlier ones. `read_table` returns the features.
    """

    def __init__(
        self, arrays: Sequence[tuple[BinReader, int, int]], rows: int, read_table: Callable[[], FeatureTable]
    ) -> None:
        self.arrays, self.rows, self._read_table = arrays, rows, read_table
        self.first_chunks = np.cumsum([0, *(reader.chunks for reader, _, _ in arrays)])
        self._folder = arrays[0][0].folder

    def check_features(self) -> None:
        """Raise StoreError unless the arrays hold every feature, as the feature table says, and no sparse one twice."""
        self.find(np.empty(0, np.int64))

    def find(self, features: np.ndarray) -> ChunkPlaces:
        count = int(self._holders.bounds[-1])
        if len(features) and features.view(np.uint64).max() >= count:
            raise IndexError(f"features {features.min()} to {features.max()} are not among {count}")
        return self._all_places.take(features) if count <= _MOST_LISTED_FEATURES else self._search(features)

    def sizes(self, block: int) -> np.ndarray:
        return np.concatenate(
            [reader.locate(first + block, np.arange(reader.chunks)).sizes for reader, first, _ in self.arrays]
        )

    def checksums(self, block: int) -> np.ndarray:
        return np.concatenate([reader.checksums(first + block) for reader, first, _ in self.arrays])

    def read(self, block: int, chunks: np.ndarray, out: np.ndarray, direct: bool, check: bool) -> int:
        shares = list(self._split(block, chunks))
        ends = list(itertools.accumulate((int(spots.sizes.sum()) for _, spots in shares), initial=0))
        if out.dtype != np.uint8 or out.shape != (ends[-1],) or not out.flags.c_contiguous:
            raise ValueError(f"the buffer for these chunks must be contiguous uint8 {(ends[-1],)}")
        read_bytes = 0
        for (index, spots), (start, stop) in zip(shares, itertools.pairwise(ends), strict=True):
            reader, first, _ = self.arrays[index]
            name = functools.partial(self.name, index)
            read_bytes += reader.read(first + block, spots, out[start:stop], direct, check or reader.is_sparse, name)
            if isinstance(reader, SparseReader):
                self.check_features()
                table, offset = self._read_table(), self.arrays[index][2]
                limits = BinLimits(table.num_bins[offset:], table.omitted_bin[offset:])
                reader.check_entries(block, spots, out[start:stop].view("<u4"), limits, name)
        return read_bytes

    def describe(self, block: int, chunk: int) -> str:
        [(index, spots)] = self._split(block, np.array([chunk]))
        reader, first, _ = self.arrays[index]
        tile, _ = reader.tile(int(spots.slabs[0]), first + block)
        return f"{self.name(index, reader.features_in(spots.chunks))} in {self._folder.describe(tile)}"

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
            bins[lines] = self._read_table().omitted_bin[features[lines], None].astype(np.uint16)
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
        table = self._read_table()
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
            raise self._folder.damaged(METADATA_NAME, "its bins do not fit its feature table")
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

    def _split(self, block: int, chunks: np.ndarray) -> Iterator[tuple[int, Spots]]:
        """For each array with some of `chunks`, yield its index and where those chunks lie."""
        if len(chunks) and not (chunks[0] >= 0 and chunks[-1] < self.first_chunks[-1]):
            raise IndexError(f"chunks {chunks[0]} to {chunks[-1]} are not among {self.first_chunks[-1]}")
        if (chunks[1:] <= chunks[:-1]).any():
            raise ValueError("chunks must be ascending and distinct")
        for index, (start, stop) in enumerate(itertools.pairwise(chunks.searchsorted(self.first_chunks).tolist())):
            if start < stop:
                (reader, first, _), local = self.arrays[index], chunks[start:stop] - self.first_chunks[index]
                yield index, reader.locate(first + block, local)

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
        sizes = np.concatenate([spots.sizes for _, spots in self._split(block, distinct)])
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

    def name(self, index: int, features: np.ndarray) -> str:
        """Return the first few names of these features of the array `index`, for an error message."""
        names = self._read_table().names
        listed = ", ".join(
            repr(names[self.arrays[index][2] + feature]) for feature in features[:_NAMED_FEATURES].tolist()
        )
        others = f" and {len(features) - _NAMED_FEATURES:,} more" if len(features) > _NAMED_FEATURES else ""
        return f"feature{'s' * (len(features) != 1)} {listed}{others}"
