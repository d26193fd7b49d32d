"""Lets one run at a time hold a folder, such as `checkpoint_dir` or `cache_dir`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from oocgbm.errors import InputError
from oocgbm.files.origins import LOCK_NAME
from oocgbm.runtime.resources import why_unwritable
from oocgbm_storage.access import EVERYONE, Readers
from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.locations import Location
from oocgbm_storage.locks import Holder, Lock
from oocgbm_storage.remote.credentials import Url
from oocgbm_storage.remote.lock import LockHeld, RemoteLock, check_locks
from oocgbm_storage.remote.path import RemotePath

# The note of who holds the lock is a separate file, because Windows lets nobody read a locked one.
_HOLDER_NAME = f"{LOCK_NAME}-holder"


class FolderInUse(InputError):
    """A folder such as `checkpoint_dir` cannot be locked, because another run holds its lock."""


@contextlib.contextmanager
def folder_lock(path: str | os.PathLike[str], holder: str, readers: Readers = EVERYONE) -> Iterator[None]:
    """Lock the folder `path` against other processes and threads, or raise `FolderInUse` at once if it is locked.

    A missing folder is created, and only `readers` may read it. `holder` describes this process to others, as in "a
    training run". The lock's files are in the folder while it is held. A process that dies frees the lock.
    """
    with contextlib.ExitStack() as releases:
        try:
            if isinstance(path, RemotePath):
                releases.callback(RemoteLock(path / LOCK_NAME, holder).release)
            else:
                _lock_locally(path, holder, readers, releases)
        except LockHeld as other_holder:
            raise FolderInUse(f"{path} is in use by {other_holder}") from None
        yield


def _lock_locally(path: str | os.PathLike[str], holder: str, readers: Readers, releases: contextlib.ExitStack) -> None:
    folder = Path(path).absolute()
    note = folder / _HOLDER_NAME
    try:
        readers.create_folder(folder)
        lock = Lock(str(folder / LOCK_NAME))
        releases.callback(lock.release)
        if lock.exclusive:
            releases.callback(note.unlink, missing_ok=True)
            note.unlink(missing_ok=True)
            with open(EVERYONE.create_file(note), "wb") as file:
                file.write(Holder.this_process(holder).encode())
        elif (other := _read_holder(note)) and other.runs_here():
            raise LockHeld(other)
        else:
            # The file system has no locks, so the note is the lock, as at a URL. Other machines see it change.
            releases.callback(RemoteLock(_as_url(note), holder).release)
    except BlockingIOError:
        raise LockHeld(_read_holder(note) or "another process") from None
    except OSError as error:
        raise InputError(f"cannot write in {path}: {why_unwritable(error)}") from None
    except Inaccessible as error:
        raise InputError(str(error)) from None


def check_still_held(path: Location) -> None:
    """Raise Inaccessible if another run has taken over this process's lock on a folder that contains `path`."""
    check_locks(_as_url(path))


def _as_url(path: Location) -> RemotePath:
    """Return a path as a URL, which is what RemoteLock works on. fsspec has `local://` for local files."""
    return path if isinstance(path, RemotePath) else RemotePath(Url("local", "", path.absolute().as_posix(), ""))


def _read_holder(note: Path) -> Holder | None:
    with contextlib.suppress(OSError):
        return Holder.decode(note.read_bytes().partition(b"\n")[0])  # A RemoteLock writes more lines.
    return None
