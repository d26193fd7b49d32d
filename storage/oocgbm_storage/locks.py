"""Locks on local files, and the note that says who holds a lock."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple, Self

from oocgbm_storage.files import UNSUPPORTED


class Lock:
    """An exclusive lock on a file that lasts until `release`. The system frees the lock of a process that dies.

    Taking it raises BlockingIOError if another holds it. `exclusive` is false on a file system that has no locks.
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
    """Lock an open file, and return whether its file system has locks. Raise BlockingIOError if the lock is taken."""
    # FileLock would not do: it makes a missing folder again, open to all, and expects lock files never to be removed.
    from filelock import lock_descriptor

    try:
        if not lock_descriptor(descriptor, blocking=False):
            raise BlockingIOError
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


class Holder(NamedTuple):
    """The process that holds a lock, as saved in a file for others to read. `name` is a text like "a training run"."""

    name: str
    pid: int
    host: str
    started: float
    """The time at which the process started, which tells it from a later one with the same pid."""

    @classmethod
    def this_process(cls, name: str) -> Self:
        import psutil

        return cls(name, os.getpid(), socket.gethostname(), psutil.Process().create_time())

    @classmethod
    def decode(cls, note: bytes) -> Self | None:
        try:
            name, pid, host, started = json.loads(note)
            return cls(str(name), abs(int(pid)), str(host), float(started))
        except (ValueError, TypeError, OverflowError):
            return None

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid} on {self.host})"

    def runs_here(self) -> bool:
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = self.host == socket.gethostname() and abs(process.create_time() - self.started) < 2
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False
