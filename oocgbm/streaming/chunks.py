"""Lists of a store's chunks. A *chunk* is what a store reads and checks as one: mostly one feature of one block."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from oocgbm_storage import Store
from oocgbm_storage.chunks import ChunkPlaces

_NUMBER_BITS = 32
_MOST_LOCATED = 1 << 16


class Located(NamedTuple):
    """The chunks that hold some features, in any block of one kind."""

    numbers: np.ndarray
    """The distinct chunks, by their ascending numbers within a block."""
    indices: np.ndarray
    """For each feature, the index of its chunk in `numbers`."""
    places: ChunkPlaces

    @classmethod
    def of(cls, store: Store, block: int, features: np.ndarray) -> "Located":
        places = store.find_chunks(block, features)
        steps = np.diff(places.chunks, prepend=-1)
        if steps.min(initial=0) < 0:
            return cls(*np.unique(places.chunks, return_inverse=True), places)
        return cls(places.chunks[steps > 0], np.cumsum(steps > 0) - 1, places)


def distinct_chunks(store: Store, block: int, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the ascending chunks that hold `features`, and for a bundle its first feature and its `bin_bits`."""
    parts = []
    # Locating a feature takes 64 bytes for a moment, so millions are not located at once.
    for some in np.array_split(features, len(features) // _MOST_LOCATED + 1):
        numbers, chunk_of, places = Located.of(store, block, some)
        part = np.empty((3, len(numbers)), np.int64)
        part[0], part[1, chunk_of], part[2, chunk_of] = numbers, some - places.first, places.bits
        parts.append(part)
    found = np.concatenate(parts, axis=1)
    numbers, first_features, bin_bits = found[:, np.unique(found[0], return_index=True)[1]]
    return numbers, first_features, bin_bits


class Chunks(NamedTuple):
    """Some chunks of a store, in the order of their blocks and numbers."""

    store: Store
    ids: np.ndarray
    """Each chunk's block and its number there, in one int64."""
    sizes: np.ndarray

    @classmethod
    def of(cls, store: Store, parts: Iterable[tuple[range, np.ndarray]]) -> "Chunks":
        """Returns the chunks of `parts`. Each is some consecutive blocks, and the chunks' numbers in them."""
        ids, sizes = [], []
        for blocks, numbers in parts:
            ids.append((np.arange(blocks.start, blocks.stop)[:, None] << _NUMBER_BITS | numbers).ravel())
            sizes += [store.chunk_sizes(block)[numbers] for block in blocks]
        return cls(store, np.concatenate(ids), np.concatenate(sizes))

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    @property
    def blocks(self) -> np.ndarray:
        return self.ids >> _NUMBER_BITS

    @property
    def offsets(self) -> np.ndarray:
        """Where each chunk starts, if they lie back to back."""
        return np.cumsum(self.sizes) - self.sizes

    def take(self, chosen: np.ndarray | slice) -> "Chunks":
        return Chunks(self.store, self.ids[chosen], self.sizes[chosen])

    def followed_by(self, later: "Chunks") -> "Chunks":
        return Chunks(self.store, np.concatenate([self.ids, later.ids]), np.concatenate([self.sizes, later.sizes]))

    def by_block(self) -> Iterator[tuple[int, np.ndarray, slice]]:
        """Yields (block, the numbers of its chunks, their positions in this list) for each block."""
        blocks, numbers = np.divmod(self.ids, 1 << _NUMBER_BITS)
        return (
            (int(blocks[run.start]), numbers[run], run) for run in runs_where(blocks[1:] == blocks[:-1], len(blocks))
        )

    def checksums(self) -> np.ndarray:
        return np.concatenate([self.store.chunk_checksums(block)[numbers] for block, numbers, _ in self.by_block()])

    def describe(self, index: int) -> str:
        return self.store.describe_chunk(*divmod(int(self.ids[index]), 1 << _NUMBER_BITS))


def runs_where(continues: np.ndarray, count: int) -> list[slice]:
    """Cuts `count` items into runs. `continues[i]` says whether item i + 1 is in the same run as item i."""
    return list(itertools.starmap(slice, itertools.pairwise([0, *(np.flatnonzero(~continues) + 1).tolist(), count])))[
        :count
    ]


def cut_by_size(sizes: np.ndarray, most_bytes: int, most_items: int) -> Iterator[slice]:
    """Cuts items of these `sizes` into runs within both limits. An item over `most_bytes` is a run of its own."""
    ends, first = np.cumsum(sizes), 0
    while first < len(sizes):
        fitting = int(ends.searchsorted(ends[first] - sizes[first] + most_bytes, "right"))
        stop = min(max(fitting, first + 1), first + most_items)
        yield slice(first, stop)
        first = stop


def runs_of_kind(store: Store, blocks: range) -> list[range]:
    """Cuts `blocks` into runs within which every feature has the same chunk number."""
    kinds = store.block_kinds[blocks.start : blocks.stop]
    return [blocks[run] for run in runs_where(kinds[1:] == kinds[:-1], len(kinds))]


def chunks_by_block(store: Store, blocks: Iterable[int], features: np.ndarray) -> Iterator[Chunks]:
    """Yields, for each of `blocks`, the chunks that hold `features` and are not empty."""
    for _, alike in itertools.groupby(blocks, store.block_kinds.__getitem__):
        first, *others = alike
        numbers = distinct_chunks(store, first, features)[0]
        for block in (first, *others):
            chunks = Chunks.of(store, [(range(block, block + 1), numbers)])
            yield chunks.take(chunks.sizes > 0)
