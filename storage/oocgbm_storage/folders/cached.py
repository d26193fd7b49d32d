"""Reads a store through local copies of its data files. Those never change, so a copy is never out of date.

A file of which only some ranges are wanted gets a *partial copy*, so that reading few columns downloads few bytes. That
is a sparse file with those ranges in their places. After its last byte, it lists each range once that is written.
"""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.files import OpenFile, join_ranges
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.folders.remote import RemoteFolder
from oocgbm_storage.remote.path import RemotePath

PARTIAL_SUFFIX = ".partial"

# A range is listed as its start and stop, both int64.
_RANGE_BYTES = 16
_DISK_BLOCK_BYTES = 4 << 10


class Copies(Protocol):
    """The local copies of one store's files, kept in `folder` under their names in the store."""

    folder: Path

    def admit(self, name: str, size: int, fill: Callable[[IO[bytes]], object]) -> bool:
        """Cache the file `name` if its `size` bytes fit, calling `fill(file)` to write it. Return whether it did."""

    def extend(self, name: str, size: int, fill: Callable[[Path], object]) -> bool:
        """If `size` more bytes fit, call `fill(path)` to add them to the file `name`. Return whether it did."""


Cache = Callable[[str, Collection[str]], Copies | None]
"""A picklable function that is given a store's URL or absolute path, and the paths that its manifest lists. It returns
the store's `Copies`, or None if copies would be no quicker to read."""


def cached_folder(folder: StoreFolder, cache: Cache, parts: Collection[str]) -> StoreFolder:
    """Return a folder that reads the `parts` of the store in `folder` through `cache`, if that wants to hold them."""
    copies = cache(folder.locate("") if isinstance(folder, LocalFolder) else str(folder.path), parts)
    if copies is None:
        return folder
    return (_CachedRemoteFolder if isinstance(folder.path, RemotePath) else _CachedLocalFolder)(folder, copies)


class _CachedFolder(StoreFolder):
    """Makes a folder read through local copies of the files of `source`. A copy that proves damaged is deleted."""

    def __init__(self, source: StoreFolder, copies: Copies) -> None:
        super().__init__(source.path)  # type: ignore[call-arg]
        self.source, self.copies, self.local = source, copies, LocalFolder(copies.folder)
        self.copying: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

    def damaged(self, name: str, how: str = "its checksum does not match") -> StoreError:
        self.local.discard(name)
        self.local.discard(name + PARTIAL_SUFFIX)
        return super().damaged(name, how)

    @contextlib.contextmanager
    def reading(self, name: str, size: int, *, direct: bool = False) -> Iterator[Any]:
        yield _CachedFile(self, name, size, direct)


class _CachedRemoteFolder(_CachedFolder, RemoteFolder):
    pass


class _CachedLocalFolder(_CachedFolder, LocalFolder):
    pass


class _CachedFile:
    """A file of a store. Each read copies what the cache lacks, if that fits, and is then served from the copy."""

    def __init__(self, folder: _CachedFolder, name: str, size: int, direct: bool) -> None:
        self._folder, self._name, self._size, self._direct = folder, name, size, direct

    def read_into(self, offset: int, buffers: Sequence[np.ndarray]) -> None:
        with self._open(np.array([offset]), np.array([sum(map(len, buffers))])) as file:
            file.read_into(offset, buffers)

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> int:
        with self._open(offsets, sizes) as file:
            return file.read_ranges(offsets, sizes, out)

    @contextlib.contextmanager
    def _open(self, offsets: np.ndarray, sizes: np.ndarray) -> Iterator[Readable]:
        """Open a copy that has these ranges, or else the store's own file."""
        with contextlib.ExitStack() as stack:
            copy = None
            # Another process may drop a copy at any time. A fault of the store's own file shows again below.
            with suppress_damage(), contextlib.suppress(OSError):
                copy = self._open_copy(stack, offsets[sizes > 0], sizes[sizes > 0])
            yield copy or stack.enter_context(self._open_source())

    def _open_source(self) -> contextlib.AbstractContextManager[Readable]:
        return self._folder.source.reading(self._name, self._size, direct=False)

    def _open_copy(self, stack: contextlib.ExitStack, offsets: np.ndarray, sizes: np.ndarray) -> Readable | None:
        folder, name, size = self._folder, self._name, self._size
        if folder.local.size(name) != size:
            is_missing = ~self._is_listed(offsets, sizes)
            # Windows would fill a partial copy's gaps with zeros, which take as much room as the whole file.
            if sizes[is_missing].sum() == size or sys.platform == "win32":
                with folder.copying[name]:  # Several threads may want the same file.
                    if folder.local.size(name) != size and not folder.copies.admit(name, size, self._copy_whole):
                        return None
            elif is_missing.any() and not self._copy_ranges(*join_ranges(offsets[is_missing], sizes[is_missing])):
                return None
            else:
                direct = self._direct and not is_missing.any()
                return stack.enter_context(folder.local.reading(name + PARTIAL_SUFFIX, None, direct=direct))
        return stack.enter_context(folder.local.reading(name, size, direct=self._direct))

    def _copy_whole(self, file: IO[bytes]) -> None:
        with self._open_source() as source:
            source.copy_into(file, [(0, self._size)])

    def _is_listed(self, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return whether the partial copy has each of these ranges."""
        listing = b""
        with contextlib.suppress(OSError), open(self._folder.local.locate(self._name + PARTIAL_SUFFIX), "rb") as file:
            file.seek(self._size)
            listing = file.read()
        ranges = np.frombuffer(listing, "<i8", len(listing) // _RANGE_BYTES * 2).reshape(-1, 2)
        if len(ranges) == 0:
            return np.zeros(len(offsets), bool)
        ranges = ranges[np.argsort(ranges[:, 0])]
        reach = np.maximum.accumulate(ranges[:, 1])
        is_first = np.r_[True, ranges[1:, 0] > reach[:-1]]
        starts, stops = ranges[is_first, 0], reach[np.r_[is_first[1:], True]]
        runs = starts.searchsorted(offsets, "right") - 1
        return (runs >= 0) & (offsets + sizes <= stops[runs])

    def _copy_ranges(self, offsets: np.ndarray, sizes: np.ndarray) -> bool:
        def fill(path: Path) -> None:
            content = np.empty(sizes.sum(), np.uint8)
            with self._open_source() as source:
                source.read_ranges(offsets, sizes, content)
            with contextlib.closing(OpenFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))) as file:
                if file.size() < self._size:  # At worst this cuts off the list that another process has just begun.
                    os.ftruncate(file.descriptor, self._size)
                for offset, part in zip(offsets.tolist(), np.split(content, np.cumsum(sizes[:-1])), strict=True):
                    file.write(offset, part)
            with (
                contextlib.suppress(FileNotFoundError),
                open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as listing,
            ):
                listing.write(np.column_stack([offsets, offsets + sizes]).astype("<i8").tobytes())

        room = min(int(sizes.sum()) + _DISK_BLOCK_BYTES * len(sizes), self._size) + _RANGE_BYTES * len(sizes)
        return self._folder.copies.extend(self._name + PARTIAL_SUFFIX, room, fill)
