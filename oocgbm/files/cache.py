"""The entries of `cache_dir`: who uses them, how much room they take, and which are evicted.

An entry is a folder named by a hash of all that decides its content: a binned input, or copies of a remote store's
files. Each run that uses an entry holds a lock of its own in it. Runs join an entry, and entries are evicted, only
under the lock of the whole cache.
"""

import contextlib
import functools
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
from oocgbm.runtime.progress import log, task
from oocgbm_storage.access import EVERYONE, OWNER, PRIVATE, Access, Readers, is_owned_by_user
from oocgbm_storage.locks import Lock
from oocgbm_storage.scratch_stores import STORE_NAME, Lease, is_own_folder

_ENTRY = re.compile(r"oocgbm-[0-9a-f]{32}(\.evicted-[0-9a-f]+)?")
_LAST_USED = "last-used"
# This file holds the size of all entries, so that it is not counted for each tile. It is removed when it may be wrong.
_LEDGER = ".oocgbm-size"
_POLL_SECONDS = 0.05


def join_entry(root: Path, key: str, access: Access) -> tuple[Path, Lock]:
    """Create or join the cache entry for `key`. Return its folder, and a lock that keeps it from being evicted.

    `access` says who may read the data that the entry will hold.
    """
    entry = root / f"oocgbm-{key}"
    readers = access.readers_at(entry)
    with wait_for(root, readers=readers):
        try:
            if sys.platform != "win32" and os.path.lexists(entry) and not _may_join(entry, readers):
                entry = root / f"oocgbm-{xxhash.xxh3_128_hexdigest(f'{key} of {os.getuid()}'.encode())}"
            if not readers.create_folder(entry) and not readers.is_closed_enough(status := entry.stat()):
                with contextlib.suppress(OSError):  # File systems without permissions refuse this.
                    readers.restrict(entry, stat.S_IMODE(status.st_mode))
            (entry / _LAST_USED).touch(readers.mode & 0o666)
            lock = Lock(str(entry / f"user-{secrets.token_hex(8)}.lock"))
        except OSError as error:
            raise ParameterError(f"cache_dir={root} cannot be written: {error.strerror}") from None
        if lock.exclusive:
            _is_idle(entry)  # This also removes the locks and drafts of dead runs.
        (root / _LEDGER).unlink(missing_ok=True)
    return entry, lock


def _may_join(entry: Path, readers: Readers) -> bool:
    """Return whether this user may use an entry. Another user's must be writable, and no more open than the input."""
    if is_owned_by_user(status := entry.lstat()):
        return True
    return readers != OWNER and readers.is_closed_enough(status) and os.access(entry, os.W_OK)


def leave_entry(root: Path, lock: Lock, most_bytes: int | None) -> None:
    shutil.rmtree(lock.path.with_suffix(".drafts"), ignore_errors=True)
    lock.release()
    tidy(root, lock, most_bytes)


def reserve(root: Path, lock: Lock, most_bytes: int | None, size: int) -> Path | None:
    """Create a file of `size` bytes in the entry of `lock`, evicting idle entries. Return None if it cannot fit."""
    with wait_for(root):
        ledger, total = root / _LEDGER, None
        with contextlib.suppress(OSError, ValueError):
            total = int(ledger.read_bytes())
        if total is None or total + size > _limit(root, total, most_bytes):
            total = _evict(root, most_bytes, size) if lock.exclusive else _bytes_in(root)
        if total + size > _limit(root, total, most_bytes):
            return None
        ledger.unlink(missing_ok=True)  # It may be another user's.
        ledger.write_bytes(b"%d" % (total + size))
        draft = lock.path.with_suffix(".drafts") / secrets.token_hex(8)
        OWNER.create_folder(draft.parent)
        with open(OWNER.create_file(draft), "wb") as file:
            file.truncate(size)
        return draft


def tidy(root: Path, lock: Lock, most_bytes: int | None) -> None:
    # Without locks, no entry can be known to be idle. A run that holds the cache's lock will evict in its turn.
    if lock.exclusive and root.is_dir():
        with contextlib.suppress(FolderInUse, OSError), folder_lock(root, "a run that is tidying the cache"):
            _evict(root, most_bytes)


def _limit(root: Path, total: int, most_bytes: int | None) -> int:
    return (total + shutil.disk_usage(root).free) // 2 if most_bytes is None else most_bytes


@contextlib.contextmanager
def wait_for(folder: Path, message: str = "", readers: Readers = EVERYONE) -> Iterator[None]:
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
    """Remove idle entries, longest unused first, until the rest and `wanted` more bytes fit. Return the rest's size."""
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
            lock = Lock(str(path))
        except OSError:
            is_idle = False
        else:
            shutil.rmtree(path.with_suffix(".drafts"), ignore_errors=True)
            lock.release()
    return is_idle


def _bytes_in(entry: Path) -> int:
    total = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(OSError):  # A run that is binning the entry moves its files.
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


class RemoteCopies:
    """Keeps copies of one remote store's files as an entry of the cache. Threads and processes may share it.

    When the cache is full, the files that came first stay: scans are cyclic, so replacing tiles would never give a hit.
    The copies are private to this user, since reading the store may need credentials.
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
            log.warning("cannot write in cache_dir=%s (%s); going on without", self._root, error)
            self._least_refused = 0
            return False
        finally:
            if draft is not None:
                with contextlib.suppress(OSError):
                    draft.unlink()
        return True
