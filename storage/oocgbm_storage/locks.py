"""Locks on local files."""

import contextlib
import os
import sys
from pathlib import Path

from oocgbm_storage.files import UNSUPPORTED


class Lock:
    """An exclusive lock on a file that lasts until `release`. The system frees the lock of a process that dies.

    `exclusive` is false on a file system that has no locks.
    """

    def __init__(self, location: str) -> None:
        self.path = Path(location)
        while True:
            self._file = open(location, "ab", buffering=0)  # noqa: SIM115 (open until `release`)
            try:
                self.exclusive = _lock(self._file.fileno())
                # The last holder may have removed this file between our opening and locking it.
                with contextlib.suppress(FileNotFoundError):
                    if not self.exclusive or os.path.samestat(os.fstat(self._file.fileno()), os.stat(location)):
                        return
            except BaseException:
                self._file.close()
                raise
            self._file.close()

    def is_held(self) -> bool:
        return not self._file.closed

    def release(self) -> None:
        if sys.platform == "win32":
            self._file.close()  # Windows removes no open file, so it cannot remove the next holder's either.
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        self._file.close()


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except ImportError:
        return False
    except PermissionError as error:
        raise BlockingIOError from error
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True
