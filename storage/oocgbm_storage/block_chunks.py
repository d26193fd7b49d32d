"""`BlockChunks`, which presents all the arrays that hold some blocks as one list of chunks for each block."""

import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oocgbm_storage import native_chunks
from oocgbm_storage.bin_reader import BinReader, Spots
from oocgbm_storage.errors import StoreError
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.recent import Recent
from oocgbm_storage.retries import WRONG_THEN_RIGHT

_NAMED_FEATURES = 3
# Loading the compiled reader takes about as long as busy threads need for this many chunks without it.
_CHUNKS_BEFORE_COMPILING = 1 << 11

_log = logging.getLogger("oocgbm")


class Shared:
    """What all the blocks of one store share. `read_table` returns its features."""

    def __init__(self, folder: StoreFolder, read_table: Callable[[], FeatureTable]) -> None:
        self.folder, self.read_table, self.recent = folder, read_table, Recent()
        self._is_plain, self._chunks_read = type(folder) is LocalFolder, 0
        self._compiled: Callable[..., int] | None = None

    def compiled_reader(self, chunks: int) -> Callable[..., int] | None:
        """Return the compiled reader for the next `chunks`, if the store is local and is read enough to be worth it."""
        self._chunks_read += chunks
        if self._compiled is None and self._is_plain and self._chunks_read >= _CHUNKS_BEFORE_COMPILING:
            self._compiled = native_chunks.compiled_reader()
        return self._compiled


class BlockChunks:
    """The chunks of blocks that have the same arrays: a row segment's whole blocks, or its shorter last one.

    Each of `arrays` is a reader, the number of the first of these blocks in its array, and the number of the first
    feature of its feature segment. The arrays that it returns are read-only.
    """

    def __init__(self, arrays: Sequence[tuple[BinReader, int, int]], shared: Shared) -> None:
        self.arrays, self.shared = arrays, shared
        self.first_chunks = np.cumsum([0, *(reader.chunks for reader, _, _ in arrays)])
        self._has_entries, self._key = any(reader.is_sparse for reader, _, _ in arrays), object()

    def sizes(self, block: int) -> np.ndarray:
        return self._extents(block)[1]

    def checksums(self, block: int) -> np.ndarray:
        return self.shared.recent.get((self._key, "checksums", block), self._list_checksums, block)

    def read_checked(self, block: int, chunks: np.ndarray, out: np.ndarray, direct: bool, check: bool) -> int:
        """Read `chunks` as `Store.read_chunks` does, but compare only checksums, and do not look at the entries."""
        is_flat = out.dtype == np.uint8 and out.ndim == 1 and out.flags.c_contiguous and out.flags.writeable
        result = self._read_compiled(block, chunks, out, direct, check) if is_flat else native_chunks.NOT_DONE
        if result == native_chunks.DONE:
            return len(out)
        shares = list(self.split(block, chunks))
        ends = list(itertools.accumulate((int(spots.sizes.sum()) for _, spots in shares), initial=0))
        if not is_flat or len(out) != ends[-1]:
            raise ValueError(f"the buffer for these chunks must be contiguous uint8 {(ends[-1],)}")
        read_bytes = 0
        for (index, spots), (start, stop) in zip(shares, itertools.pairwise(ends), strict=True):
            reader, first, _ = self.arrays[index]
            name = functools.partial(self.name, index)
            read_bytes += reader.read(first + block, spots, out[start:stop], direct, check or reader.is_sparse, name)
        if result >= 0:
            _log.warning(WRONG_THEN_RIGHT, self.describe(block, result))
        return read_bytes

    def split(self, block: int, chunks: np.ndarray) -> Iterator[tuple[int, Spots]]:
        """For each array with some of `chunks`, yield its index and where those chunks lie."""
        if len(chunks) and not (chunks[0] >= 0 and chunks[-1] < self.first_chunks[-1]):
            raise IndexError(f"chunks {chunks[0]} to {chunks[-1]} are not among {self.first_chunks[-1]}")
        if (chunks[1:] <= chunks[:-1]).any():
            raise ValueError("chunks must be ascending and distinct")
        (offsets, sizes), cuts = self._extents(block), chunks.searchsorted(self.first_chunks).tolist()
        for index, (start, stop) in enumerate(itertools.pairwise(cuts)):
            if len(some := chunks[start:stop]):
                local = some - self.first_chunks[index]
                slabs = self.arrays[index][0].slab_starts.searchsorted(local, "right") - 1
                yield index, Spots(local, slabs, offsets[some], sizes[some])

    def describe(self, block: int, chunk: int) -> str:
        [(index, spots)] = self.split(block, np.array([chunk]))
        reader, first, _ = self.arrays[index]
        tile, _ = reader.tile(int(spots.slabs[0]), first + block)
        return f"{self.name(index, reader.features_in(spots.chunks))} in {self.shared.folder.describe(tile)}"

    def name(self, index: int, features: np.ndarray) -> str:
        """Return the first few names of these features of the array `index`, for an error message."""
        names, first = self.shared.read_table().names, self.arrays[index][2]
        listed = ", ".join(repr(names[first + feature]) for feature in features[:_NAMED_FEATURES].tolist())
        others = f" and {len(features) - _NAMED_FEATURES:,} more" if len(features) > _NAMED_FEATURES else ""
        return f"feature{'s' * (len(features) != 1)} {listed}{others}"

    def _extents(self, block: int) -> np.ndarray:
        """Return the offset in its tile and the size of each chunk, as int64 [2, chunks]."""
        block = block if self._has_entries else 0
        return self.shared.recent.get((self._key, "extents", block), self._list_extents, block)

    def _list_extents(self, block: int) -> np.ndarray:
        spots = (reader.locate(first + block, np.arange(reader.chunks)) for reader, first, _ in self.arrays)
        return _read_only(np.concatenate([(some.offsets, some.sizes) for some in spots], axis=1))

    def _list_checksums(self, block: int) -> np.ndarray:
        return _read_only(np.concatenate([reader.checksums(first + block) for reader, first, _ in self.arrays]))

    def _read_compiled(self, block: int, chunks: np.ndarray, out: np.ndarray, direct: bool, check: bool) -> int:
        if direct and sys.platform == "darwin":  # The compiled reader can bypass the page cache only by a flag.
            return native_chunks.NOT_DONE
        if (read := self.shared.compiled_reader(len(chunks))) is None:
            return native_chunks.NOT_DONE
        *tiles, is_padded = self.shared.recent.get((self._key, "tiles", block), self._list_tiles, block)
        if is_padded.any() and not self._check_padding(block, chunks, tiles[0], is_padded):
            return native_chunks.NOT_DONE
        (offsets, sizes), flags = self._extents(block), native_chunks.open_flags(direct)
        checksums = self.checksums(block) if check or self._has_entries else _NO_CHECKSUMS
        # Each other combination of types would be compiled anew.
        chunks, direct, check = np.array(chunks), bool(direct), bool(check)
        return read(chunks, offsets, sizes, checksums, *tiles, out, flags, direct, check)

    def _each_tile(self, block: int) -> Iterator[tuple[BinReader, int, int]]:
        return ((reader, slab, first + block) for reader, first, _ in self.arrays for slab in range(reader.slabs))

    def _list_tiles(self, block: int) -> tuple[np.ndarray, ...]:
        """Return a block's `Tiles`, and whether each has padding that is yet to be checked."""
        tiles = list(self._each_tile(block))
        names, sizes = zip(*(reader.tile(*at) for reader, *at in tiles), strict=True)
        paths = np.array([os.fsencode(self.shared.folder.locate(name)) + b"\0" for name in names])
        starts = (
            reader.slab_starts[:-1] + first
            for (reader, _, _), first in zip(self.arrays, self.first_chunks, strict=False)
        )
        listed = native_chunks.Tiles(
            np.concatenate([*starts, self.first_chunks[-1:]]),
            paths.view(np.uint8).reshape(len(paths), -1),
            np.array(sizes, np.int64),
            np.array([reader.is_sparse for reader, _, _ in tiles]),
        )
        return *listed, listed.file_sizes > [reader.used_bytes(*at) for reader, *at in tiles]

    def _check_padding(self, block: int, chunks: np.ndarray, first_chunks: np.ndarray, is_padded: np.ndarray) -> bool:
        """Return whether the tiles of `chunks` that are flagged in `is_padded` are sound, and clear their flags."""
        cuts = chunks.searchsorted(first_chunks)
        if len(due := (is_padded & (cuts[1:] > cuts[:-1])).nonzero()[0]):
            tiles = list(self._each_tile(block))
            try:
                for reader, slab, local_block in (tiles[number] for number in due):
                    reader.check_tile(slab, local_block)
            except StoreError:
                return False
            is_padded[due] = False
        return True


def _read_only(values: np.ndarray) -> np.ndarray:
    values.flags.writeable = False
    return values


_NO_CHECKSUMS = _read_only(np.empty(0, np.uint64))
