"""Matrices in zarr, format 2 or 3."""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.libraries import reading_as
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.field_columns import UNCOUNTED_BYTES, Opening
from oocgbm.readers.typed.matrix import MatrixBatch, matrix_layout
from oocgbm.readers.typed.table import StoredTable, TypedBatch, cut_rows, row_ranges, rows_to_copy
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location
from oocgbm_storage.remote.path import RemotePath

# A chunk is held packed, unpacked, in the band that is being read, and in the band before.
_COPIES_OF_A_CHUNK = 4


def open_zarr(path: Location, opening: Opening) -> "ZarrArray":
    import zarr

    with reading_as(path, "zarr"):
        array = open_zarr_node(path)
        inside = sorted(array.array_keys()) if isinstance(array, zarr.Group) else None
    if inside is not None:
        example = f", such as {quote(inside[0])}" if inside else ""
        raise InputError(f"{path} is a zarr group, and not a store of oocgbm; give the path of an array in it{example}")
    return ZarrArray(array, str(path), opening)


def open_zarr_node(path: Location) -> Any:
    """Return the array or the group at `path`."""
    import zarr

    return zarr.open(_remote_store(path) if isinstance(path, RemotePath) else path, mode="r")


def refuse_pickles(array: Any, origin: str) -> None:
    metadata = array.metadata.to_dict()
    if "pickle" in json.dumps([metadata.get(key) for key in ("filters", "compressor", "codecs")], default=repr):
        raise InputError(f"{origin} holds pickled Python objects, which are never loaded")


def _remote_store(folder: RemotePath) -> Any:
    """Return a zarr store that reads through `RemotePath`, for its retries and its handling of credentials."""
    from zarr.storage import MemoryStore

    class RemoteStore(MemoryStore):
        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            from zarr.core.buffer import default_buffer_prototype

            def read() -> bytes | None:
                with contextlib.suppress(FileNotFoundError, IsADirectoryError), (folder / key).open() as file:
                    if hasattr(byte_range, "suffix"):
                        file.seek(max(file.seek(0, os.SEEK_END) - byte_range.suffix, 0))
                    else:
                        file.seek(getattr(byte_range, "start", getattr(byte_range, "offset", 0)))
                    return file.read(byte_range.end - byte_range.start if hasattr(byte_range, "end") else -1)
                return None

            content = await asyncio.to_thread(read)
            return None if content is None else (prototype or default_buffer_prototype()).buffer.from_bytes(content)

    return RemoteStore(read_only=True)


class ZarrArray(StoredTable):
    """A matrix in zarr. Its chunks are read whole, as many at a time as fit the memory."""

    def __init__(self, array: Any, origin: str, opening: Opening) -> None:
        self.layout = matrix_layout(origin, array.shape, array.dtype)
        refuse_pickles(array, origin)
        self._array, self._origin = array, origin
        self.rows: int = array.shape[0]
        self._chunk_rows, self._chunk_columns = (max(1, length) for length in array.chunks)
        self._chunk_bytes: int = self._chunk_rows * self._chunk_columns * array.dtype.itemsize
        subject = f"a chunk of {self._chunk_rows:,} x {self._chunk_columns:,} in {origin}"
        opening.require(_COPIES_OF_A_CHUNK * self._chunk_bytes, subject, ", or write the array in smaller chunks")
        self.held_bytes = max(0, _COPIES_OF_A_CHUNK * self._chunk_bytes - UNCOUNTED_BYTES)
        self.cuts, self.sizes = cut_rows(self.rows, array.shape[1] * array.dtype.itemsize, self._chunk_rows)

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> int:
        return self._chunks_at_a_time(limits) * self._chunk_columns

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        most_chunks = self._chunks_at_a_time(limits)
        firsts = np.flatnonzero(np.diff(fields // self._chunk_columns, prepend=-1))
        band_rows = max(1, most_chunks // len(firsts)) * self._chunk_rows
        for first, last in row_ranges(start, stop, band_rows):
            band = np.empty((last - first, len(fields)), self._array.dtype)
            # zarr unpacks many chunks at once, so it is asked for no more than there is room for.
            for positions in np.split(np.arange(len(fields)), firsts[most_chunks::most_chunks]):
                self._read(band[:, positions[0] : positions[-1] + 1], slice(first, last), fields[positions])
            for begin, end in row_ranges(0, len(band), rows_to_copy(limits, 8 * len(fields))):
                yield MatrixBatch(band[begin:end], fields)

    def _read(self, target: np.ndarray, rows: slice, fields: np.ndarray) -> None:
        is_range = fields[-1] - fields[0] + 1 == len(fields)
        with reading_as(f"{self._origin}, rows {rows.start} to {rows.stop - 1},", "zarr"):
            target[:] = self._array.oindex[rows, slice(int(fields[0]), int(fields[-1]) + 1) if is_range else fields]

    def _chunks_at_a_time(self, limits: ReadLimits) -> int:
        return max(1, limits.memory // 2 // _COPIES_OF_A_CHUNK // self._chunk_bytes)
