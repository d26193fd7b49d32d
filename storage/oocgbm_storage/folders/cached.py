"""Reads a store through local copies of its data files. Those never change, so a copy is never out of date.

If only some ranges of a file are wanted, only they are copied, so that reading few columns fetches few bytes. The
ranges of one read become an *excerpt*: a file with their bytes, and then each one's start and stop as int64. It lies in
a folder named after the store's file, and its own name is the number of its ranges and their checksum.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from oocgbm_storage.checksums import text_checksum
from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.files import join_ranges
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.folders.remote import RemoteFolder
from oocgbm_storage.remote.path import RemotePath

EXCERPTS_SUFFIX = ".excerpts"

_RANGE_BYTES = 16


class Copies(Protocol):
    """The local copies of one store's files, kept in `folder` under their names in the store."""

    folder: Path

    def admit(self, name: str, size: int, fill: Callable[[IO[bytes]], object]) -> bool:
        """Cache the file `name` if its `size` bytes fit, calling `fill(file)` to write it. Return whether it did."""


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
        self._ranges: dict[str, np.ndarray] = {}  # by an excerpt's own name

    def damaged(self, name: str, how: str = "its checksum does not match") -> StoreError:
        self.local.discard(name)
        self.local.discard(name + EXCERPTS_SUFFIX)
        return super().damaged(name, how)

    def excerpts_of(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name of each excerpt of the file `name`, and its ranges as int64 [ranges, 2]."""
        with contextlib.suppress(OSError):
            for key in os.listdir(self.local.locate(name + EXCERPTS_SUFFIX)):
                excerpt = f"{name}{EXCERPTS_SUFFIX}/{key}"
                if key not in self._ranges:
                    with contextlib.suppress(OSError, ValueError), open(self.local.locate(excerpt), "rb") as file:
                        file.seek(-_RANGE_BYTES * int(key.partition("-")[0]), os.SEEK_END)
                        if _key_of(ranges := np.frombuffer(file.read(), "<i8").reshape(-1, 2)) == key:
                            self._ranges[key] = ranges
                if key in self._ranges:
                    yield excerpt, self._ranges[key]

    @contextlib.contextmanager
    def reading(self, name: str, size: int, *, direct: bool = False) -> Iterator[Any]:
        yield _CachedFile(self, name, size, direct)


class _CachedRemoteFolder(_CachedFolder, RemoteFolder):
    pass


class _CachedLocalFolder(_CachedFolder, LocalFolder):
    pass


class _CachedFile:
    """A file of a store. A read takes what it can from the cache, and adds the rest to the cache if that fits."""

    def __init__(self, folder: _CachedFolder, name: str, size: int, direct: bool) -> None:
        self._folder, self._name, self._size, self._direct = folder, name, size, direct

    def read_into(self, offset: int, buffers: Sequence[np.ndarray]) -> None:
        sizes = np.array(list(map(len, buffers)))
        content = buffers[0] if len(buffers) == 1 else np.empty(sizes.sum(), np.uint8)
        self.read_ranges(np.array([offset]), sizes.sum(keepdims=True), content)
        for buffer, part in zip(buffers, np.split(content, np.cumsum(sizes[:-1])), strict=True):
            buffer[:] = part

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> int:
        folder, (offsets, sizes) = self._folder, (offsets[sizes > 0], sizes[sizes > 0])
        excerpts = list(folder.excerpts_of(self._name))
        if len(out) == self._size and not excerpts:
            self._copy_whole()
        if folder.local.size(self._name) == self._size:
            # Another process may drop a copy at any time.
            with suppress_damage(), folder.local.reading(self._name, self._size, direct=self._direct) as file:
                return file.read_ranges(offsets, sizes, out)
        is_missing = np.ones(len(sizes), bool)
        for excerpt, ranges in excerpts:
            (starts, stops), lengths = ranges.T, np.diff(ranges)[:, 0]
            found = starts.searchsorted(offsets, "right") - 1
            if (is_here := is_missing & (found >= 0) & (offsets + sizes <= stops[found])).any():
                positions = offsets + (np.cumsum(lengths) - lengths - starts)[found]
                size = lengths.sum() + ranges.nbytes
                with suppress_damage(), folder.local.reading(excerpt, size, direct=self._direct) as file:
                    _read_some(file, positions, sizes, is_here, out)
                    is_missing &= ~is_here
        if is_missing.any():
            with folder.source.reading(self._name, self._size) as source:
                content = _read_some(source, offsets, sizes, is_missing, out)
            starts, lengths = join_ranges(offsets[is_missing], sizes[is_missing])
            ranges = np.column_stack([starts, starts + lengths]).astype("<i8")
            name, buffers = f"{self._name}{EXCERPTS_SUFFIX}/{_key_of(ranges)}", [content.data, ranges.data]
            folder.copies.admit(name, len(content) + ranges.nbytes, lambda file: file.writelines(buffers))
        return len(out)

    def _copy_whole(self) -> None:
        def fill(file: IO[bytes]) -> None:
            with self._folder.source.reading(self._name, self._size) as source:
                source.copy_into(file, [(0, self._size)])

        # If the store's own file is at fault, and not the cache, the uncached read that follows will report it.
        with self._folder.copying[self._name], suppress_damage():
            if self._folder.local.size(self._name) != self._size:
                self._folder.copies.admit(self._name, self._size, fill)


def _key_of(ranges: np.ndarray) -> str:
    return f"{len(ranges)}-{text_checksum([ranges])}"


def _read_some(
    file: Readable, offsets: np.ndarray, sizes: np.ndarray, is_chosen: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Read the chosen ranges into their places in `out`, which has all ranges back to back. Return their bytes."""
    places, lengths = join_ranges((np.cumsum(sizes) - sizes)[is_chosen], sizes[is_chosen])
    content = out[places[0] :][: lengths[0]] if len(places) == 1 else np.empty(lengths.sum(), np.uint8)
    file.read_ranges(offsets[is_chosen], sizes[is_chosen], content)
    for place, part in zip(places.tolist(), np.split(content, np.cumsum(lengths[:-1])), strict=True):
        out[place : place + len(part)] = part
    return content
