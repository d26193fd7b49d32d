"""Writes and reads the columns that are kept unbinned, as Arrow IPC files small enough to read and check whole."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oocgbm_storage.checksums import read_checked
from oocgbm_storage.feature_file import encode_batch
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.manifest import ArrowEntry

_MOST_FILE_ROWS = 1 << 18
_MOST_FILE_BYTES = 8 << 20


class KeptWriter:
    """Writes one unbinned column as a series of Arrow files, cut at the same rows however the values are batched."""

    def __init__(self, write_file: Callable[[str, int, Sequence[Any]], ArrowEntry]) -> None:
        self._write_file = write_file
        self._files: list[ArrowEntry] = []
        self._pending: list[Any] = []
        self._pending_rows = self._pending_bytes = 0

    def add(self, values: Any) -> None:
        ends = np.cumsum(_value_bytes(values))
        start = 0
        while start < len(values):
            before = int(ends[start - 1]) if start else 0
            filling = int(np.searchsorted(ends, before + _MOST_FILE_BYTES - self._pending_bytes))
            stop = min(filling + 1, start + _MOST_FILE_ROWS - self._pending_rows, len(values))
            self._pending.append(values.slice(start, stop - start))
            self._pending_rows += stop - start
            self._pending_bytes += int(ends[stop - 1]) - before
            if self._pending_rows == _MOST_FILE_ROWS or self._pending_bytes >= _MOST_FILE_BYTES:
                self._flush()
            start = stop

    def finish(self) -> list[ArrowEntry]:
        if self._pending:
            self._flush()
        return self._files

    def _flush(self) -> None:
        import pyarrow as pa

        # `take` makes fresh buffers, so that nothing that lay under a null or beyond a slice reaches the file.
        values = pa.concat_arrays(self._pending).take(np.arange(self._pending_rows))
        self._files.append(self._write_file("kept", len(values), encode_batch(pa.record_batch({"values": values}))))
        self._pending, self._pending_rows, self._pending_bytes = [], 0, 0


def _value_bytes(values: Any) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = values.type
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(values).fill_null(0).to_numpy().astype(np.int64) + 8
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return 8 * pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64) + 8
    return np.full(len(values), 8)


def read_kept_file(folder: StoreFolder, entry: ArrowEntry) -> Any:
    import pyarrow as pa

    content = read_checked(folder, entry.path, entry.size, entry.checksum)
    try:
        values = pa.ipc.open_file(pa.py_buffer(content)).read_all().column(0).combine_chunks()
        values.validate(full=True)
    except (ValueError, IndexError, OSError, pa.ArrowException) as error:
        raise folder.damaged(entry.path, f"it is not a kept column ({error})") from error
    if len(values) != entry.rows:
        raise folder.damaged(entry.path, f"it has {len(values):,} rows instead of {entry.rows:,}")
    return values
