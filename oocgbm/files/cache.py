"""The entries of `cache_dir`: who uses them, how much room they take, and which are evicted.

An entry is a folder named by a hash of all that decides its content: a binned input, or copies of the files of a store
that is at a URL or on a network file system. Each run that uses an entry holds a lock of its own in it. Runs join an
entry, and entries are evicted, only under the lock of the whole cache.
"""

import contextlib
import os
import re
import secrets
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO

import xxhash

from oocgbm.errors import InputError, ParameterError
from oocgbm.files.folder_lock import FolderInUse, folder_lock
from oocgbm.files.mounts import is_on_a_network
from oocgbm.runtime.progress import log, task
from oocgbm_storage.access import EVERYONE, OWNER, PRIVATE, Access, Readers, is_owned_by_user
from oocgbm_storage.folders.cached import EXCERPTS_SUFFIX
from oocgbm_storage.locks import Lock
from oocgbm_storage.scratch_stores import Lease, is_own_folder

_ENTRY = re.compile(r"oocgbm-[0-9a-f]{32}(\.evicted-[0-9a-f]+)?")
_LAST_USED = "last-used"
# This file holds the size of all entries, to save adding it up for each new tile. It is removed when it may be wrong.
_LEDGER = ".oocgbm-size"
_POLL_SECONDS = 0.05


class CacheEntry:
    """One run's use of the cache entry named `key`, a folder in `root`. The entry is not evicted before `leave`.

    The folder is created if need be. `access` says who may read its data. `most_bytes` is the run's `cache_size`.
    """

    def __init__(self, root: Path, key: str, access: Access, most_bytes: int | None) -> None:
        self.root, self.folder, self._most_bytes = root, root / f"oocgbm-{key}", most_bytes
        readers = access.readers_at(self.folder)
        with wait_for(root, readers=readers):
            try:
                if sys.platform != "win32" and os.path.lexists(self.folder) and not _may_join(self.folder, readers):
                    self.folder = root / f"oocgbm-{xxhash.xxh3_128_hexdigest(f'{key} of {os.getuid()}'.encode())}"
                if not readers.create_folder(self.folder) and not readers.is_closed_enough(old := self.folder.stat()):
                    with contextlib.suppress(OSError):  # File systems without permissions refuse this.
                        readers.restrict(self.folder, stat.S_IMODE(old.st_mode))
                (self.folder / _LAST_USED).touch(readers.mode & 0o666)
                self._lock = Lock(str(self.folder / f"user-{secrets.token_hex(8)}.lock"))
            except OSError as error:
                raise ParameterError(f"cache_dir={root} cannot be written: {error.strerror}") from None
            if self._lock.exclusive:
                _is_idle(self.folder)  # This also removes the locks and drafts of dead runs.
            (root / _LEDGER).unlink(missing_ok=True)

    def leave(self) -> None:
        _release(self._lock)
        self.tidy()

    def tidy(self) -> None:
        # Without locks, no entry can be known to be idle. A run that holds the cache's lock will evict in its turn.
        if self._lock.exclusive and self.root.is_dir():
            with contextlib.suppress(FolderInUse, OSError), folder_lock(self.root, "a run that is tidying the cache"):
                _evict(self.root, self._most_bytes)

    def reserve(self, size: int) -> Path | None:
        """Return a new temporary file of `size` bytes here, evicting unused entries, or None if it cannot fit."""
        with wait_for(self.root):
            ledger, total = self.root / _LEDGER, None
            with contextlib.suppress(OSError, ValueError):
                total = int(ledger.read_bytes())
            if total is None or total + size > _limit(self.root, total, self._most_bytes):
                total = _evict(self.root, self._most_bytes, size) if self._lock.exclusive else _bytes_in(self.root)
            if total + size > _limit(self.root, total, self._most_bytes):
                return None
            ledger.unlink(missing_ok=True)  # It may be another user's.
            ledger.write_bytes(b"%d" % (total + size))
            draft = self._lock.path.with_suffix(".drafts") / secrets.token_hex(8)
            OWNER.create_folder(draft.parent)
            with open(OWNER.create_file(draft), "wb") as file:
                file.truncate(size)
            return draft


def _may_join(entry: Path, readers: Readers) -> bool:
    """Return whether this user may use the cache folder `entry`: their own, or a writable one for just `readers`."""
    if is_owned_by_user(status := entry.lstat()):
        return True
    return readers != OWNER and readers.is_closed_enough(status) and os.access(entry, os.W_OK)


def _release(lock: Lock) -> None:
    """Release the lock by which a run uses a cache entry, and remove the files that the run left unfinished there."""
    shutil.rmtree(lock.path.with_suffix(".drafts"), ignore_errors=True)
    lock.release()


def _limit(root: Path, total: int, most_bytes: int | None) -> int:
    return (total + shutil.disk_usage(root).free) // 2 if most_bytes is None else most_bytes


@contextlib.contextmanager
def wait_for(folder: Path, message: str = "", readers: Readers = EVERYONE) -> Iterator[None]:
    """Hold the lock of `folder` inside the `with`, waiting until it is free. If it has to wait, log `message`, with the
    folder in place of %s. If the folder has to be created, only `readers` may read it."""
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(FolderInUse):
                stack.enter_context(folder_lock(folder, "a run with this cache_dir", readers))
                break
            if message:
                log.info(message, folder)
                message = ""
            with task("Waiting for the cache"):
                time.sleep(_POLL_SECONDS)
        yield


def _evict(root: Path, most_bytes: int | None, wanted: int = 0) -> int:
    """Remove unused entries of the cache `root`, oldest use first, until the rest and `wanted` more bytes fit in
    `most_bytes` (if None, half of the cache's size plus the free disk). Return the bytes of the entries that stay."""
    (root / _LEDGER).unlink(missing_ok=True)
    folders = [path for path in root.iterdir() if _ENTRY.fullmatch(path.name) and is_own_folder(path)]
    for leftover in (folder for folder in folders if folder.suffix):
        shutil.rmtree(leftover, ignore_errors=True)
    sizes = {entry: _bytes_in(entry) for entry in folders if (entry / _LAST_USED).is_file()}
    total = sum(sizes.values())
    most_bytes = _limit(root, total, most_bytes) - wanted
    for entry in sorted(sizes, key=lambda entry: (entry / _LAST_USED).stat().st_mtime_ns):
        if (total > most_bytes or not sizes[entry]) and _is_idle(entry):
            # Rename it first, so that a kill cannot leave half of a store under the entry's name.
            shutil.rmtree(entry.rename(entry.with_suffix(f".evicted-{secrets.token_hex(4)}")), ignore_errors=True)
            total -= sizes[entry]
    return total


def _is_idle(entry: Path) -> bool:
    is_idle = True
    for path in entry.glob("user-*.lock"):
        try:
            _release(Lock(str(path)))
        except OSError:
            is_idle = False
    return is_idle


def _bytes_in(entry: Path) -> int:
    total = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(OSError):  # A run that is binning the entry moves its files.
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


def copies_of(cache_dir: str, cache_size: int | None, store: str, parts: Collection[str]) -> "RemoteCopies | None":
    """Return the cache's copies of the store at a URL or an absolute path, whose manifest lists `parts`. Return None
    for a path, unless the store is on a network file system and the cache is not."""
    if os.path.isabs(store):
        if not is_on_a_network(store) or is_on_a_network(cache_dir):
            return None
        store = os.path.realpath(store)
    return RemoteCopies(cache_dir, cache_size, store, parts)


class RemoteCopies:
    """Keeps copies of one store's files as an entry of the cache. Threads and processes may share it.

    When the cache is full, the files that came first stay: scans are cyclic, so replacing tiles would never give a hit.
    The copies are private to this user, since reading the store may need credentials.
    """

    def __init__(self, cache_dir: str, cache_size: int | None, url: str, parts: Collection[str]) -> None:
        key = xxhash.xxh3_128_hexdigest(f"copies of {url}".encode())
        self._entry = CacheEntry(Path(cache_dir), key, PRIVATE, cache_size)
        self._lease = Lease(self._entry.folder, self._entry.leave)
        self.folder = self._lease.path
        self._least_refused = float("inf")
        self._reserving = threading.Lock()
        with wait_for(self._entry.root), contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if path.name.removesuffix(EXCERPTS_SUFFIX) not in parts:  # The store has been replaced.
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def admit(self, name: str, size: int, fill: Callable[[IO[bytes]], object]) -> bool:
        draft, copy = None, self.folder / name
        try:
            with self._reserving:
                if size >= self._least_refused:
                    return False
                if (draft := self._entry.reserve(size)) is None:
                    log.debug("cache_size is reached, so %s and other files of its size are not cached", name)
                    self._least_refused = size
                    return False
            with draft.open("r+b") as file:
                fill(file)
            # The copy is not synced. If a power cut spoils it, it fails its checksum and is fetched again.
            for folder in reversed(Path(name).parents):
                OWNER.create_folder(self.folder / folder)
            os.replace(draft, copy)
        except (OSError, InputError) as error:
            log.warning("cannot write in cache_dir=%s (%s); going on without", self._entry.root, error)
            self._least_refused = 0
            return False
        finally:
            if draft is not None:
                with contextlib.suppress(OSError):
                    draft.unlink()
        return True
