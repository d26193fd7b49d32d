"""The entries of `cache_dir`: who uses them, how much room they take, and which are evicted.

An entry is a folder named by a hash of all that decides its content. Each run that uses it holds a lock of its own in
it. Runs join an entry, and entries are evicted, only under the lock of the whole cache.
"""

import contextlib
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from oocgbm.errors import ParameterError
from oocgbm.files.output import FolderInUse, folder_lock
from oocgbm.runtime.progress import log, task
from oocgbm_storage.access import EVERYONE, OWNER, Access, Readers, is_own
from oocgbm_storage.locks import Lock
from oocgbm_storage.scratch_stores import is_own_folder

_ENTRY = re.compile(r"oocgbm-[0-9a-f]{32}(\.evicted-[0-9a-f]+)?")
_LAST_USED = "last-used"
# The size of all entries, so that it need not be counted for each tile. Whoever doubts it removes it.
_LEDGER = ".oocgbm-size"
_POLL_SECONDS = 0.05


def join_entry(root: Path, key: str, access: Access) -> tuple[Path, Lock]:
    """The entry is not evicted while the lock is held. `access` is that of what it will hold."""
    entry = root / f"oocgbm-{key}"
    readers = access.readers_at(entry)
    with wait_for(root, readers=readers):
        try:
            if sys.platform != "win32" and os.path.lexists(entry) and not _may_join(entry, readers):
                entry = root / f"oocgbm-{xxhash.xxh3_128_hexdigest(f'{key} of {os.getuid()}'.encode())}"
            if not readers.create_folder(entry) and not readers.allow(status := entry.stat()):
                with contextlib.suppress(OSError):  # File systems without permissions refuse this.
                    readers.restrict(entry, stat.S_IMODE(status.st_mode))
            (entry / _LAST_USED).touch(readers.mode & 0o666)
            lock = Lock(str(entry / f"user-{secrets.token_hex(8)}.lock"))
        except OSError as error:
            raise ParameterError(f"cache_dir={root} cannot be written: {error.strerror}") from None
        if lock.exclusive:
            _is_idle(entry)  # frees what dead users left
        (root / _LEDGER).unlink(missing_ok=True)
    return entry, lock


def _may_join(entry: Path, readers: Readers) -> bool:
    """Another user's entry is shared only if it can be written, and all that can read it may read the input too."""
    if is_own(status := entry.lstat()):
        return True
    return readers != OWNER and readers.allow(status) and os.access(entry, os.W_OK)


def leave_entry(root: Path, lock: Lock, most_bytes: int | None) -> None:
    shutil.rmtree(lock.path.with_suffix(".drafts"), ignore_errors=True)
    lock.release()
    tidy(root, lock, most_bytes)


def reserve(root: Path, lock: Lock, most_bytes: int | None, size: int) -> Path | None:
    """A new file of `size` bytes for the holder of `lock`, if the cache has room for it once idle entries are gone."""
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
def wait_for(folder: Path, news: str = "", readers: Readers = EVERYONE) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(FolderInUse):
                stack.enter_context(folder_lock(folder, "a run with this cache_dir", readers))
                break
            if news:
                log.info(news, folder)
                news = ""
            with task("Waiting for the cache"):
                time.sleep(_POLL_SECONDS)
        yield


def _evict(root: Path, most_bytes: int | None, wanted: int = 0) -> int:
    """Removes the longest unused of the idle entries until the rest fit, and `wanted` too. Returns the rest's size."""
    (root / _LEDGER).unlink(missing_ok=True)
    folders = [path for path in root.iterdir() if _ENTRY.fullmatch(path.name) and is_own_folder(path)]
    for remains in (folder for folder in folders if folder.suffix):
        shutil.rmtree(remains, ignore_errors=True)
    sizes = {entry: _bytes_in(entry) for entry in folders if (entry / _LAST_USED).is_file()}
    total = sum(sizes.values())
    most_bytes = _limit(root, total, most_bytes) - wanted
    for entry in sorted(sizes, key=lambda entry: (entry / _LAST_USED).stat().st_mtime_ns):
        if (total > most_bytes or not sizes[entry]) and _is_idle(entry):
            # Out of the way at once, so that a kill cannot leave half of a store under the entry's name.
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
            with contextlib.suppress(OSError):  # the run that is binning it moves files
                total += os.lstat(os.path.join(folder, name)).st_size
    return total
