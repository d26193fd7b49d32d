"""`StoreBins`, which finds the arrays that hold each block of a store."""

import bisect
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from oocgbm_storage.bin_reader import BinReader
from oocgbm_storage.block_chunks import Shared
from oocgbm_storage.block_reader import BlockReader
from oocgbm_storage.dense_reader import DenseReader
from oocgbm_storage.feature_outline import StoreFeatures
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.layout import BlockRange, block_ranges
from oocgbm_storage.manifest import Manifest, RowSegment
from oocgbm_storage.parts import ArrayEntry, BinEntry, DenseEntry, SparseEntry
from oocgbm_storage.sparse_reader import SparseReader
from oocgbm_storage.strip_reader import StripReader

# The place of a feature in a span takes 21 bytes.
_MOST_LISTED_PLACES = 1 << 19


class StoreBins:
    """The readers of a store's bins. They are made when first needed, and so is the table of the store's features.

    A *span* is a row segment's whole blocks, or its shorter last one.
    """

    def __init__(self, folder: StoreFolder, manifest: Manifest) -> None:
        self.spans = [
            (segment, span)
            for segment in manifest.row_segments
            for span in block_ranges(segment.rows, segment.block_rows)
        ]
        self.first_blocks = list(itertools.accumulate((span.blocks for _, span in self.spans), initial=0))
        self.features = StoreFeatures(folder, manifest.feature_segments)
        self._folder, self._manifest = folder, manifest
        self._first_features = list(itertools.accumulate((file.rows for file in manifest.feature_segments), initial=0))
        self.shared = Shared(folder, self.features.read_outline)
        self._arrays: dict[str, BinReader] = {}
        self._readers: dict[int, BlockReader] = {}

    def block_starts(self) -> np.ndarray:
        rows = np.repeat([span.block_rows for _, span in self.spans], np.diff(self.first_blocks))
        return np.r_[0, np.cumsum(rows, dtype=np.int64)]

    def block_kinds(self) -> np.ndarray:
        """Return a number for each block, which is the same for blocks whose arrays have the same metadata."""

        def outline(entry: BinEntry) -> object:
            return entry.layout.shape[::2] if isinstance(entry, ArrayEntry) else entry.metadata_checksum

        keys = [
            (span.block_rows, *((index, outline(entry)) for index, entry in _arrays_of(segment, span)))
            for segment, span in self.spans
        ]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return np.repeat(np.array([numbers[key] for key in keys], np.int32), np.diff(self.first_blocks))

    def locate(self, block: int) -> tuple[BlockReader, int]:
        """Return the reader of a block's span, and the block's number in that span."""
        if not 0 <= block < self.first_blocks[-1]:
            raise IndexError(f"block {block} is not among {self.first_blocks[-1]}")
        number = bisect.bisect_right(self.first_blocks, block) - 1
        if number not in self._readers:
            segment, span = self.spans[number]
            arrays = [
                (
                    self.array(index, entry),
                    span.first_row // segment.block_rows if isinstance(entry, ArrayEntry) else 0,
                    self._first_features[index],
                )
                for index, entry in _arrays_of(segment, span)
            ]
            lists_places = self._first_features[-1] * len(self.spans) <= _MOST_LISTED_PLACES
            self._readers.setdefault(number, BlockReader(arrays, self.shared, span.block_rows, lists_places))
        return self._readers[number], int(block) - self.first_blocks[number]

    def array(self, index: int, entry: BinEntry) -> BinReader:
        """Return the reader of one of the arrays of the feature segment `index`."""
        if (reader := self._arrays.get(entry.path)) is None:
            if isinstance(entry, DenseEntry):
                reader = DenseReader(self._folder, entry, self.shared.recent)
            elif isinstance(entry, SparseEntry):
                reader = SparseReader(self._folder, entry, self.shared.recent)
            else:
                read_places = functools.partial(self.features.read_places, self._manifest.strip_table(index))
                reader = StripReader(self._folder, entry, read_places)
        return self._arrays.setdefault(entry.path, reader)

    def feature_bytes(self) -> np.ndarray:
        changes = np.zeros(self._first_features[-1] + 1)
        for first, stop in itertools.pairwise(self.first_blocks):
            for starts, stops, nbytes in self.locate(first)[0].shares(stop - first):
                changes[starts] += nbytes
                changes[stops] -= nbytes
        return np.maximum(np.cumsum(changes[:-1]), 0)


def _arrays_of(segment: RowSegment, span: BlockRange) -> Iterator[tuple[int, BinEntry]]:
    """Yield the arrays that hold a span in the order of their chunks, each with the index of its feature segment."""
    for index, entries in enumerate(segment.bins):
        for entry in sorted(entries, key=lambda entry: isinstance(entry, SparseEntry)):
            if isinstance(entry, ArrayEntry) or entry.layout.first_row == span.first_row:
                yield index, entry
