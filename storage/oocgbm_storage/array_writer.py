"""Writes a zarr array of whole rows, such as the labels, without holding a chunk in memory."""

import numpy as np

from oocgbm_storage.bin_checks import check_rows
from oocgbm_storage.checksums import RunningChecksum, text_checksum
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME, Layout, split_range
from oocgbm_storage.parts import ArrayEntry
from oocgbm_storage.transaction import Transaction


class ArrayWriter:
    """Writes one column into a new folder of a store that a `Transaction` is changing. Errors call it `what`."""

    def __init__(self, transaction: Transaction, layout: Layout, what: str = "a column") -> None:
        self.layout, self.rows_written = layout, 0
        self._transaction, self._path, self._what = transaction, transaction.new_part("column"), what
        self._checksums = np.zeros(layout.blocks, "<u8")
        self._running = RunningChecksum()  # of the unfinished chunk

    def write(self, first_row: int, values: np.ndarray) -> None:
        """Write the next rows, which start at `first_row`. `values` has the array's type."""
        layout, rows = self.layout, range(int(first_row), int(first_row) + len(values))
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(len(rows), layout.width)
        check_rows(self._what, np.array([self.rows_written]), rows, layout.rows)
        for block, start, stop in split_range(rows.start, rows.stop, layout.block_rows):
            name = f"{self._path}/{layout.chunk_key(0, block)}"
            share = content[start - rows.start : stop - rows.start].reshape(-1)
            with self._transaction.folder.updating(name, layout.chunk_bytes) as file:
                file.write(start % layout.block_rows * layout.width, share)
            self._running.update(share.data)
            if stop == block * layout.block_rows + layout.rows_in(block):
                self._checksums[block], self._running = self._running.intdigest(), RunningChecksum()
                self._transaction.sync_soon(name)
        self.rows_written = rows.stop

    def finish(self) -> ArrayEntry:
        """Write the zarr metadata and the checksums, and return the array's entry for the manifest."""
        files = {METADATA_NAME: self.layout.zarr_metadata(), CHECKSUMS_NAME: self._checksums.tobytes()}
        for name, content in files.items():
            self._transaction.write(f"{self._path}/{name}", [content])
        return ArrayEntry(self._path, self.layout, *(text_checksum([content]) for content in files.values()))
