"""Writes the index and the zarr metadata of an array of bins. The index grows with the store, so it is not held."""

import threading
from collections.abc import Iterator

import numpy as np

from oocgbm_storage.bin_files import BinArray, Tile
from oocgbm_storage.checksums import checksum, read_in_steps, text_checksum
from oocgbm_storage.dense_layout import DensePlan
from oocgbm_storage.errors import StoreError
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME
from oocgbm_storage.parts import DenseEntry, SparseEntry
from oocgbm_storage.sparse_layout import COUNTS_KEY
from oocgbm_storage.transaction import Transaction

_CHECKSUM_BYTES = 8


class IndexWriter:
    """Records the chunks of an array's tiles, which may come in any order and from any thread, and completes it."""

    def __init__(self, transaction: Transaction, array: BinArray) -> None:
        self.array, self._transaction, layout = array, transaction, array.plan.layout
        is_dense = isinstance(array.plan, DensePlan)
        # The file of checksums starts with one for each block's line in each table.
        head_bytes = _CHECKSUM_BYTES * layout.blocks * (1 if is_dense else 2)
        self._checksums = _Table(transaction, array, CHECKSUMS_NAME, "<u8", head_bytes)
        self._counts = None if is_dense else _Table(transaction, array, COUNTS_KEY, "<u4", 0)
        self._tile_entries = np.full((layout.blocks, layout.slabs), -1, np.int64)  # -1 until the tile is written
        self._adding = threading.Lock()

    def add(self, block: int, slab: int, checksums: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Record the checksums of a tile's chunks, and for a sparse tile their numbers of entries. The checksums of
        empty bundles are ignored."""
        chunks = Tile(self.array, block, slab).chunks
        with self._adding:
            if self._counts is not None and counts is not None:
                self._counts.write(block, chunks, counts)
                checksums = np.where(counts, checksums, np.uint64(checksum(b"")))
            self._checksums.write(block, chunks, checksums)
            self._tile_entries[block, slab] = 0 if counts is None else counts.sum()

    def finish(self) -> DenseEntry | SparseEntry:
        """Write the rest of the array's files, and return its entry for the manifest."""
        path, plan = self.array.path, self.array.plan
        for block, _ in np.argwhere(self._tile_entries < 0)[:1].tolist():
            start = plan.layout.first_row + block * plan.layout.block_rows
            rows = f"rows {start:,} to {start + plan.layout.block_rows - 1:,}"
            raise StoreError(f"cannot finish {self._transaction.folder.path}: some bins of {rows} were not written")
        tables = [self._checksums] if self._counts is None else [self._checksums, self._counts]
        head = np.array([list(map(checksum, table.lines())) for table in tables], "<u8").reshape(-1)
        self._checksums.write_at(0, head)
        for table in tables:
            self._transaction.sync_soon(table.name)
        metadata = plan.zarr_metadata()
        self._write(f"{path}/{METADATA_NAME}", metadata)
        summary = len(metadata), text_checksum([metadata]), text_checksum([head])
        if isinstance(plan, DensePlan):
            return DenseEntry(path, plan.layout, *summary)
        entry = SparseEntry(path, plan.layout, *summary, self._tile_entries.tolist())
        for name, content in entry.derived_files():
            self._write(name, content)
        return entry

    def _write(self, name: str, content: bytes) -> None:
        transaction = self._transaction
        if transaction.is_resumed and not transaction.folder.is_remote:  # An upload replaces a file.
            transaction.folder.discard(name)
        transaction.write(name, [content])


class _Table:
    """A file of an array that has a number of the type `dtype` for each block and chunk, after `head_bytes`."""

    def __init__(self, transaction: Transaction, array: BinArray, key: str, dtype: str, head_bytes: int) -> None:
        self.name, self._folder, self._dtype = f"{array.path}/{key}", transaction.folder, np.dtype(dtype)
        self._head_bytes, self._line_bytes = head_bytes, array.plan.layout.chunks * self._dtype.itemsize
        self._size = head_bytes + array.plan.layout.blocks * self._line_bytes

    def write(self, block: int, chunks: range, values: np.ndarray) -> None:
        if len(values) != len(chunks):
            raise ValueError(f"a tile of {len(chunks)} chunks cannot have {len(values)} items in {self.name}")
        self.write_at(self._head_bytes + block * self._line_bytes + chunks.start * self._dtype.itemsize, values)

    def write_at(self, offset: int, values: np.ndarray) -> None:
        with self._folder.updating(self.name, self._size) as file:
            file.write(offset, np.ascontiguousarray(values, self._dtype).view(np.uint8))

    def lines(self) -> Iterator[np.ndarray]:
        """Yield the bytes of each block's numbers. Every yield reuses the same buffer."""
        with self._folder.reading(self.name, self._size) as file:
            yield from read_in_steps(file, self._head_bytes, self._size, self._line_bytes)
