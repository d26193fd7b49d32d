"""Reads a remote store through local copies of its data files. Those never change, so a copy is never out of date."""

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Protocol

from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.folders.base import Readable
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.folders.remote import RemoteFolder
from oocgbm_storage.remote.path import RemotePath


class Copies(Protocol):
    """The local copies of one remote store's files, kept in `folder` under their names in the store."""

    folder: Path

    def admit(self, name: str, size: int, fill: Callable[[IO[bytes]], object]) -> bool:
        """Cache the file `name` if its `size` bytes fit, calling `fill(file)` to write it. Return whether it did."""


Cache = Callable[[str, Collection[str]], Copies]
"""A picklable function that returns the `Copies` of a store, given its URL and the paths that its manifest lists."""


class CachedFolder(RemoteFolder):
    """A remote store's folder, read through local copies of its files. A copy that proves damaged is deleted."""

    def __init__(self, path: RemotePath, cache: Cache, parts: Collection[str]) -> None:
        super().__init__(path)
        self._copies = cache(str(path), parts)
        self._local = LocalFolder(self._copies.folder)
        self._copying: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

    def damaged(self, name: str, how: str = "its checksum does not match") -> StoreError:
        self._local.discard(name)
        return super().damaged(name, how)

    @contextlib.contextmanager
    def reading(self, name: str, size: int, *, direct: bool = False) -> Iterator[Readable]:
        with contextlib.ExitStack() as stack:
            copy = None
            if self._has_copy(name, size):
                with contextlib.suppress(StoreError):  # Another process may have dropped it since.
                    copy = stack.enter_context(self._local.reading(name, size, direct=direct))
            yield copy or stack.enter_context(self._downloading(name, size))

    def _has_copy(self, name: str, size: int) -> bool:
        def download(file: IO[bytes]) -> None:
            with self._downloading(name, size) as reader:
                reader.copy_into(file, [(0, size)])

        # Several threads read strips of the same tile.
        with self._copying[name]:
            if self._local.size(name) == size:
                return True
            # If the remote file is at fault, and not the local disk, the uncached read that follows will report it.
            with suppress_damage():
                return self._copies.admit(name, size, download)
            return False
