"""`cache_dir` as a tier for a remote store: copies of its files, as one entry of the cache.

A scan is cyclic, so putting out old tiles for new ones would never give a hit. The files that come first stay.
"""

import contextlib
import functools
import os
import shutil
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO

import xxhash

from oocgbm.errors import InputError
from oocgbm.files.cache import join_entry, leave_entry, reserve, wait_for
from oocgbm.runtime.progress import log
from oocgbm_storage.access import OWNER, PRIVATE
from oocgbm_storage.scratch_stores import STORE_NAME, Lease


class RemoteCopies:
    """The `Copies` of one store. Thread-safe, and any number of processes may share them.

    They are for this user alone, since reading the store may need credentials.
    """

    def __init__(self, cache_dir: str, cache_size: int | None, url: str, parts: Collection[str]) -> None:
        self._root, self._most_bytes = Path(cache_dir), cache_size
        entry, lock = join_entry(self._root, xxhash.xxh3_128_hexdigest(f"copies of {url}".encode()), PRIVATE)
        self._lease = Lease(entry, functools.partial(leave_entry, self._root, lock, cache_size))
        self.folder = entry / STORE_NAME
        self._lock = lock
        self._least_refused = float("inf")
        self._reserving = threading.Lock()
        with wait_for(self._root), contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if path.name not in parts:  # The store has been replaced.
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def admit(self, name: str, size: int, fill: Callable[[IO[bytes]], object]) -> bool:
        draft, copy = None, self.folder / name
        try:
            with self._reserving:
                if size >= self._least_refused:
                    return False
                if (draft := reserve(self._root, self._lock, self._most_bytes, size)) is None:
                    log.debug("cache_size is reached, so %s and its like stay remote", name)
                    self._least_refused = size
                    return False
            with draft.open("r+b") as file:
                fill(file)
            # It is not synced. What a power cut spoils fails its checksum, and is fetched again.
            for folder in reversed(Path(name).parents):
                OWNER.create_folder(self.folder / folder)
            os.replace(draft, copy)
        except (OSError, InputError) as error:
            log.warning("cannot write in cache_dir=%s (%s); going on without", self._root, error)
            self._least_refused = 0
            return False
        finally:
            if draft is not None:
                with contextlib.suppress(OSError):
                    draft.unlink()
        return True
