"""Who holds a lock, as a note that other processes can read."""

import contextlib
import json
import os
import socket
from typing import NamedTuple, Self


class Holder(NamedTuple):
    """The process that holds a lock, as a note that other processes can read. `name` says what it is doing."""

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
