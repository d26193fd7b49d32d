"""A lock for file systems that have none: a file that its holder keeps rewriting."""

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from pathlib import Path

from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.locks import Holder
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.remote.writing import read_if_present, remove, swap

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0

_log = logging.getLogger("oocgbm")
_held_locks: set["RemoteLock"] = set()


class LockHeld(Exception):
    """Another live process holds the lock. The message names that process."""


class RemoteLock:
    """A lock file that a thread rewrites every few seconds. Another process takes it over once it stops changing.

    No clocks of different machines are compared. A paused holder can lose the lock, so the lock only saves runs from
    wasting each other's work: their writes must be safe without it.
    """

    exclusive = True

    def __init__(self, path: RemotePath, holder: str) -> None:
        """Take the lock file `path`, or raise LockHeld if its holder is alive. `holder` describes us to others."""
        self.folder, self._path = path.parent, path
        self._identity = b"\n".join(
            [Holder.this_process(holder).encode(), _process_space(), os.urandom(8).hex().encode()]
        )
        self._note = self._wait_until_free()
        self._is_lost = False
        self._renewing, self._released = threading.Lock(), threading.Event()
        if not self._rewrite():
            raise LockHeld(_describe(read_if_present(path)))
        _held_locks.add(self)
        threading.Thread(target=self._keep_renewing, name="oocgbm-lock", daemon=True).start()

    def is_held(self, *, ask: bool = True) -> bool:
        """Renew the lock, and return whether it is still ours. `ask=False` skips the request after a recent renewal."""
        if ask or time.time() - self._renewed_at > EXPIRY_SECONDS / 2:
            with self._renewing:
                self._is_lost = self._is_lost or self._released.is_set() or not self._renew()
        return not self._is_lost

    def release(self) -> None:
        _held_locks.discard(self)
        self._released.set()
        with self._renewing, contextlib.suppress(Inaccessible):
            if self._is_own(read_if_present(self._path)):
                remove(self._path)

    def _wait_until_free(self) -> bytes | None:
        """Wait until the lock file is gone (return None), or its holder is dead or silent for 30 s (return its bytes).
        Raise LockHeld if the holder renews it meanwhile."""
        note = read_if_present(self._path)
        if note is None or _has_died(note):
            return note
        _log.info(
            "%s is held by %s; waiting up to %.0f s for a sign of life", self.folder, _describe(note), EXPIRY_SECONDS
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            if (later := read_if_present(self._path)) is None:
                return None
            if later != note:
                raise LockHeld(_describe(later))
        return note

    def _is_own(self, note: bytes | None) -> bool:
        return note is not None and note.startswith(self._identity)

    def _rewrite(self) -> bool:
        # This uses the wall clock, because the monotonic clock stops while a machine sleeps.
        note, started = self._identity + b"\n" + secrets.token_hex(8).encode(), time.time()
        if is_written := swap(self._path, self._note, note):
            self._note, self._renewed_at = note, started
        return is_written

    def _renew(self) -> bool:
        while not self._rewrite():
            # A renewal that seemed to fail may have arrived after all.
            if not self._is_own(found := read_if_present(self._path)) or found == self._note:
                return False
            self._note = found
        return True

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS) and not self._is_lost:
            with contextlib.suppress(Inaccessible):
                self.is_held()


def check_locks(path: RemotePath) -> None:
    """Raise Inaccessible if this process has lost its lock on a folder above `path`. Call it before a write."""
    for lock in list(_held_locks):
        if lock.folder in path.parents and not lock.is_held(ask=False):
            raise Inaccessible(f"another run has taken over {lock.folder}, since this one seemed to have died")


def _process_space() -> bytes:
    """Return an id of this boot and pid namespace. Processes with the same id can look up each other's pids."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
        return boot + os.readlink(b"/proc/self/ns/pid")
    return socket.gethostname().encode()


def _has_died(note: bytes) -> bool:
    holder, *rest = note.split(b"\n")
    other = Holder.decode(holder)
    return other is not None and rest[:1] == [_process_space()] and not other.runs_here()


def _describe(note: bytes | None) -> str:
    return str(Holder.decode((note or b"").partition(b"\n")[0]) or "another process")
