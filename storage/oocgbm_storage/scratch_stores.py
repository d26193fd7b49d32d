"""Private folders for temporary stores and files. What a killed process left is removed by the next one."""

import contextlib
import os
import shutil
import socket
import tempfile
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path

from oocgbm_storage.access import is_owned_by_user
from oocgbm_storage.locks import Lock

STORE_NAME = "store.zarr"
_LOCK_NAME = "in-use.lock"


class Lease(contextlib.AbstractContextManager["Lease"]):
    """A claim on the `folder` of a temporary or cached store. `end` removes or releases the folder, and runs once: when
    it is called, after a `with`, when the lease is garbage-collected, or at exit."""

    def __init__(self, folder: Path, end: Callable[[], None]) -> None:
        self.folder, self.path = folder, folder / STORE_NAME
        self.made_from: object = None  # The caller's note of the store's inputs, kept alive with the lease.
        self.end = weakref.finalize(self, _call_in_owner, end, os.getpid())

    def __exit__(self, *exception: object) -> None:
        self.end()


def scratch_lease(parent: Path) -> Lease:
    """Make a private folder in `parent`, removed when the returned `Lease` ends. Remove any that dead runs left."""
    # Some network file systems lock within one host only, so each host judges only its own folders.
    prefix = f"oocgbm-store-{zlib.crc32(socket.gethostname().encode()):08x}-"
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        # Between the making of the lock's file and its locking, another process can take the folder for abandoned.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            lock = Lock(str(folder / _LOCK_NAME))
            break
    lease = Lease(folder, lambda: _remove(folder, lock))
    if lock.exclusive:
        for other in parent.glob(f"{prefix}*"):
            with contextlib.suppress(OSError):
                if is_own_folder(other) and (other / _LOCK_NAME).is_file():
                    _remove(other, Lock(str(other / _LOCK_NAME)))
    return lease


def is_own_folder(path: Path) -> bool:
    """Return whether `path` is a real folder, not a link, that belongs to this user."""
    return path.is_dir() and not path.is_symlink() and is_owned_by_user(path.stat())


def _remove(folder: Path, lock: Lock) -> None:
    """Remove a scratch folder. The store goes before the lock file, by which the next run finds a half-removed one."""
    shutil.rmtree(folder / STORE_NAME, ignore_errors=True)
    lock.release()
    shutil.rmtree(folder, ignore_errors=True)


def _call_in_owner(end: Callable[[], None], owner: int) -> None:
    # A forked child inherits the finalizer, but not the folder.
    if os.getpid() == owner:
        end()
