"""Writes the bins of a range of rows. Many ranges can be written at once, by processes that share only the folder.

No two ranges touch the same file. A range writes the tiles of the blocks that it covers wholly. Its rows of any other
block become a *fragment*: a temporary file for each zarr array, which `join_fragments` later merges into tiles.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oocgbm_storage.array_writer import ChunkWriter
from oocgbm_storage.checksums import checksum
from oocgbm_storage.feature_file import read_features
from oocgbm_storage.features import GROUP_BYTES, FeatureTable
from oocgbm_storage.journal import Journal
from oocgbm_storage.layout import Layout
from oocgbm_storage.manifest import ArrowEntry
from oocgbm_storage.syncer import Syncer

# For strips smaller than this, threads spend longer passing the GIL around than they save.
_LEAST_THREADED_BYTES = 4 << 10


@dataclasses.dataclass(frozen=True)
class BinArray:
    """One of the zarr arrays that hold a new store's bins."""

    path: str
    layout: Layout
    first_group: int  # the store's number for the array's first group

    @property
    def groups(self) -> range:
        return range(self.first_group, self.first_group + self.layout.groups)

    def share(self, groups: range) -> range:
        """Return those of the store's `groups` that this array holds, numbered from the array's first group."""
        return range(max(groups.start - self.first_group, 0), min(groups.stop - self.first_group, self.layout.groups))


@dataclasses.dataclass(frozen=True)
class BinFiles:
    """The names and layouts of a new store's bin files. It is cheap to pickle, so that workers can write them."""

    journal: Journal
    arrays: Sequence[BinArray]
    feature_files: Sequence[ArrowEntry]
    rows: int
    block_rows: int

    @property
    def groups(self) -> range:
        return range(sum(array.layout.groups for array in self.arrays))

    def read_features(self) -> FeatureTable:
        return read_features(self.journal.folder, self.feature_files)

    def sections(self, rows: range) -> list[range]:
        """Cut `rows` into the rows before its first whole block, its whole blocks, and the rest. Omit empty ranges."""
        first = min(rows.start + -rows.start % self.block_rows, rows.stop)
        last = rows.stop if rows.stop == self.rows else max(rows.stop - rows.stop % self.block_rows, first)
        return [range(*ends) for ends in itertools.pairwise((rows.start, first, last, rows.stop)) if ends[0] < ends[1]]

    def block_of(self, row: int) -> range:
        start = row - row % self.block_rows
        return range(start, min(start + self.block_rows, self.rows))

    def is_fragment(self, section: range) -> bool:
        return section.start % self.block_rows != 0 or section.stop != self.block_of(section.stop - 1).stop

    def runs_of_groups(self, most_bytes: int) -> Iterator[range]:
        """Cut the store's groups into ranges of whole slabs. Each has as many slabs as fit in `most_bytes` for one
        block of rows, but at least one."""
        for array in self.arrays:
            layout = array.layout
            step = layout.tile_groups * max(1, most_bytes // layout.chunk_bytes)
            yield from (array.groups[start : start + step] for start in range(0, layout.groups, step))

    def layout_of(self, array: BinArray, section: range) -> Layout:
        shape = (array.layout.groups, len(section), array.layout.width)
        return Layout("uint8", shape, shape if self.is_fragment(section) else array.layout.chunks)

    def name_of(self, array: BinArray, section: range, slab: int, block: int) -> str:
        """Return the name of a file that holds bins of `array` for the row range `section`. If that is whole blocks,
        name the tile at `slab` and `block` (counted from the range's start). If not, name its one temporary file."""
        if self.is_fragment(section):
            return self.journal.file(f"fragment-{section.start}-{array.first_group}")
        return f"{array.path}/{array.layout.chunk_key(slab, section.start // self.block_rows + block)}"

    def has_files(self, section: range, groups: range) -> bool:
        """Return whether all files with the bins of `groups` for the row range `section` exist, at full size."""
        for array in self.arrays:
            layout, share = self.layout_of(array, section), array.share(groups)
            slabs = {group // layout.tile_groups for group in share}
            for slab, block in itertools.product(slabs, range(layout.blocks)):
                if self.journal.folder.size(self.name_of(array, section, slab, block)) != layout.chunk_bytes:
                    return False
        return True

    def discard_fragment(self, section: range) -> None:
        for array in self.arrays:
            self.journal.folder.discard(self.name_of(array, section, 0, 0))


class BinWriter(contextlib.AbstractContextManager["BinWriter"]):
    """A context manager that writes the bins of one range of rows. One thread at a time may use it.

    With `drafts`, each file is written under a temporary name, and renamed once it is durable. A second attempt at the
    same rows then replaces whole files with equal ones, even while the first attempt still runs.
    """

    def __init__(self, files: BinFiles, rows: range, threads: int, *, drafts: bool = True) -> None:
        self.rows_written = np.zeros(len(files.groups), np.int64)
        self._files, self._rows = files, rows
        self._draft = files.journal.new_file("draft") if drafts else None
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-write") if threads > 1 else None
        self._syncer = Syncer(files.journal.folder.is_remote)
        self._writers = {
            section: [self._open(array, section) for array in files.arrays] for section in files.sections(rows)
        }

    def __exit__(self, *exception: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._syncer.abandon()

    def write_bins(self, first_row: int, first_group: int, packed: np.ndarray) -> None:
        """Write `packed`, uint8 [groups, rows, 32], at `first_row` and `first_group`. A group of fewer than 32 bytes is
        given padded to 32. Each group's rows must come in order."""
        groups = range(int(first_group), int(first_group) + len(packed))
        self._check(int(first_row), groups, packed)
        jobs: list[Callable[[], None]] = []
        for section, writers in self._writers.items():
            start, stop = max(int(first_row), section.start), min(int(first_row) + packed.shape[1], section.stop)
            for array, writer in zip(self._files.arrays, writers, strict=True):
                if start < stop and (share := array.share(groups)):
                    data = packed[array.first_group + share.start - groups.start :][: len(share)]
                    data = data[:, start - first_row : stop - first_row, : array.layout.width]
                    jobs += writer.plan(start - section.start, share.start, data)
        is_large = min(packed.shape[1], self._files.block_rows) * GROUP_BYTES >= _LEAST_THREADED_BYTES
        for _ in (self._pool.map if self._pool and is_large and len(jobs) > 1 else map)(operator.call, jobs):
            pass
        self.rows_written[groups.start : groups.stop] += packed.shape[1]

    def finish(self) -> list[np.ndarray]:
        """Wait until the files are durable, and return the strips' checksums: a uint64 array [blocks, groups] each for
        the writer's rows before its first whole block, its whole blocks and the rest, omitting empty ranges."""
        self._syncer.finish()
        return [np.hstack([writer.checksums for writer in writers]) for writers in self._writers.values()]

    def _open(self, array: BinArray, section: range) -> ChunkWriter:
        folder, name_of = self._files.journal.folder, functools.partial(self._files.name_of, array, section)

        def draft_of(slab: int, block: int) -> str:
            if self._draft is None:
                return name_of(slab, block)
            return f"{self._draft}-{section.start}-{array.first_group}-{slab}-{block}"

        def complete(slab: int, block: int) -> None:
            if self._draft is None:
                self._syncer.start(folder.sync, name_of(slab, block))
            else:
                self._syncer.start(folder.publish, name_of(slab, block), draft_of(slab, block))

        return ChunkWriter(folder, self._files.layout_of(array, section), draft_of, complete)

    def _check(self, first_row: int, groups: range, packed: np.ndarray) -> None:
        if packed.dtype != np.uint8 or packed.ndim != 3 or packed.shape[2] != GROUP_BYTES:
            raise ValueError(f"packed bins must be uint8 [groups, rows, 32], not {packed.dtype} {packed.shape}")
        if groups.start < 0 or groups.stop > len(self.rows_written):
            raise ValueError(f"groups {groups.start} to {groups.stop} are not among {len(self.rows_written)}")
        expected = self._rows.start + self.rows_written[groups.start : groups.stop]
        check_rows("bins", expected, first_row, packed.shape[1], self._rows.stop)


def check_rows(what: str, expected: np.ndarray, first_row: int, count: int, stop: int) -> None:
    for row in expected[expected != first_row][:1]:
        raise ValueError(f"the rows of {what} must come in order: expected row {row}, not {first_row}")
    if first_row + count > stop:
        raise ValueError(f"{first_row + count} rows of {what} do not fit in {stop}")


def join_fragments(
    files: BinFiles, fragments: Sequence[tuple[range, np.ndarray]], groups: range, memory: int
) -> np.ndarray:
    """Build one block's tiles for `groups` from *fragments*, the temporary files that each hold some of its rows.

    Each of `fragments` is (rows, checksums for `groups`). `groups` must come from `files.runs_of_groups`. Return the
    new strips' checksums, as uint64 [1, len(groups)]. The buffer takes `memory` bytes, or at least one strip.
    """
    block, folder = files.block_of(fragments[0][0].start), files.journal.folder
    array = next(array for array in files.arrays if array.share(groups))
    width, step = array.layout.width, max(1, memory // (len(block) * GROUP_BYTES))
    packed = np.empty((min(step, len(groups)), len(block), GROUP_BYTES), np.uint8)
    with BinWriter(files, block, 1) as writer:
        for first in range(0, len(groups), step):
            some = groups[first : first + step]
            for rows, checksums in fragments:
                name, strip_bytes = files.name_of(array, rows, 0, 0), len(rows) * width
                strips = np.empty((len(some), strip_bytes), np.uint8)
                with folder.reading(name, array.layout.groups * strip_bytes) as file:
                    file.read_into(array.share(some).start * strip_bytes, [strips.reshape(-1)])
                if list(map(checksum, strips)) != checksums[first : first + step].tolist():
                    files.discard_fragment(rows)  # The next run will write it again.
                    raise folder.damaged(name)
                place = slice(rows.start - block.start, rows.stop - block.start)
                packed[: len(some), place, :width] = strips.reshape(len(some), len(rows), width)
            writer.write_bins(block.start, some.start, packed[: len(some)])
        return writer.finish()[0][:, groups.start : groups.stop]
