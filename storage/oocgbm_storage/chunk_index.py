"""Reads the index of a dense or sparse array: each chunk's checksum, and each bundle's number of entries.

The index of a large store does not fit in memory, so it is read and checked a *page* of a few blocks at a time.
"""

import threading
from typing import NamedTuple

import numpy as np

from oocgbm_storage.checksums import checksum, text_checksum
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.layout import CHECKSUMS_NAME
from oocgbm_storage.parts import DenseEntry, SparseEntry
from oocgbm_storage.recent import Recent
from oocgbm_storage.retries import retried
from oocgbm_storage.sparse_layout import COUNTS_KEY

_PAGE_CHUNKS = 1 << 15


class IndexPage(NamedTuple):
    """Some blocks' part of an index, as [blocks, chunks]. For a dense array, the last two have no chunks."""

    checksums: np.ndarray
    counts: np.ndarray
    is_valid: np.ndarray  # set once a bundle's entries have been checked, after which its checksum is proof enough


class ChunkIndex:
    """The index of one array. It is thread-safe."""

    def __init__(self, folder: StoreFolder, entry: DenseEntry | SparseEntry, pages: Recent) -> None:
        self._folder, self._entry, self._pages = folder, entry, pages
        self._page_blocks = max(_PAGE_CHUNKS // entry.layout.chunks, 1)
        self._head: np.ndarray | None = None  # the checksums of each block's checksums, and of its counts
        self._loading = threading.Lock()

    def of(self, block: int) -> IndexPage:
        """Return the part of the index for one block, as [chunks]."""
        number, line = divmod(block, self._page_blocks)
        with self._loading:
            page = self._pages.get((self._entry.path, number), self._load, block - line)
        return IndexPage(page.checksums[line], page.counts[line], page.is_valid[line])

    @retried
    def _load(self, first_block: int) -> IndexPage:
        entry, (blocks, chunks) = self._entry, (self._entry.layout.blocks, self._entry.layout.chunks)
        lines, tables = min(self._page_blocks, blocks - first_block), entry.index_tables
        name, counts_name = f"{entry.path}/{CHECKSUMS_NAME}", f"{entry.path}/{COUNTS_KEY}"
        checksums, counts = np.empty((lines, chunks), "<u8"), np.empty((lines, chunks * (tables - 1)), "<u4")
        is_head_known = self._head is not None
        head = np.empty((tables, blocks), "<u8") if self._head is None else self._head
        with self._folder.reading(name, 8 * blocks * (tables + chunks)) as file:
            if not is_head_known:
                file.read_into(0, [_as_bytes(head), *([] if first_block else [_as_bytes(checksums)])])
            if is_head_known or first_block:
                file.read_into(head.nbytes + 8 * first_block * chunks, [_as_bytes(checksums)])
        if not is_head_known and text_checksum([head]) != entry.index_checksum:
            raise self._folder.damaged(name)
        self._head = head
        if isinstance(entry, SparseEntry):
            with self._folder.reading(*entry.counts_file()) as file:
                file.read_into(4 * first_block * chunks, [_as_bytes(counts)])
        for source, table, expected in zip((name, counts_name), (checksums, counts), head, strict=False):
            if list(map(checksum, table)) != expected[first_block:][:lines].tolist():
                raise self._folder.damaged(source)
            table.flags.writeable = False
        return IndexPage(checksums, counts, np.zeros(counts.shape, bool))


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1).view(np.uint8)
