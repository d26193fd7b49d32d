"""Reads a remote store through local copies of its files. A part never changes, so a copy is never out of date."""

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Protocol

from oocgbm_storage.errors import StoreError, suppress_faults
from oocgbm_storage.folders.base import Readable
from oocgbm_storage.folders.local import Folder
from oocgbm_storage.folders.remote import RemoteFolder
from oocgbm_storage.remote.path import RemotePath


class Copies(Protocol):
    """The copies of one store's files, under their names in `folder`."""

    folder: Path

    def admit(self, name: str, size: int, fill: Callable[[IO[bytes]], object]) -> bool:
        """Makes a copy if there is room for it."""


Cache = Callable[[str, Collection[str]], Copies]
"""Gives the copies for a store's URL and the names of its parts. It pickles small."""


class CachedFolder(RemoteFolder):
    """Whoever reads checks the bytes, and reports wrong ones through `damaged`. That drops the copy."""

    def __init__(self, path: RemotePath, cache: Cache, parts: Collection[str]) -> None:
        super().__init__(path)
        self._copies = cache(str(path), parts)
        self._local = Folder(self._copies.folder)
        self._copying: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

    def damaged(self, name: str, how: str) -> StoreError:
        self._local.discard(name)
        return super().damaged(name, how)

    def read(self, name: str, most_bytes: int = -1) -> bytes:
        with contextlib.suppress(OSError), self._local.path_to_read(name).open("rb") as file:
            return file.read(most_bytes)
        content = super().read(name, most_bytes)
        self._copies.admit(name, len(content), lambda file: file.write(content))
        return content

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
            # If the fault is the store's and not the local disk's, reading it there will say so.
            with suppress_faults():
                return self._copies.admit(name, size, download)
            return False
