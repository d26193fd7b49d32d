"""Stands in for the watchdog when no Python code can run, as when a driver call hangs while it holds the GIL.

The guard's threads run compiled code, which does not need the GIL. So does `faulthandler`, but that can only exit with
status 1, and it goes off when a suspended process wakes.
"""

import ctypes
import sys
import threading
from collections.abc import Callable

import numpy as np

from oocgbm.runtime.progress import format_seconds, printable
from oocgbm_kernels.cpu.threads import compiled

_TICK_SECONDS = 0.05
# The guard waits this long for the watchdog to report first, and as long again for its own message to be written.
_GRACE_TICKS = 20
_MESSAGE_BYTES = 1024
_FEEDS, _STOPPED, _LENGTH = range(3)

if sys.platform == "win32":
    _sleep, _TICK = ctypes.windll.kernel32["Sleep"], int(_TICK_SECONDS * 1e3)
    _write, _exit = ctypes.cdll.msvcrt["_write"], ctypes.cdll.msvcrt["_exit"]
else:
    _sleep, _TICK = ctypes.CDLL(None)["usleep"], int(_TICK_SECONDS * 1e6)
    _write, _exit = ctypes.CDLL(None)["write"], ctypes.CDLL(None)["_exit"]
_sleep.argtypes, _exit.argtypes = [ctypes.c_uint], [ctypes.c_int]
_write.argtypes = [ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t]


@compiled
def _stand_guard(
    state: np.ndarray,
    patience: int,
    status: int,
    message: int,
    sleep: Callable[[int], int],
    write: Callable[[int, int, int], int],
    end: Callable[[int], int],
) -> None:
    """Watch the counter in `state` that `FreezeGuard.feed` raises, until `FreezeGuard.stop`. If it stands still for
    `patience` ticks of 50 ms, exit with `status`, or if that is 0, print the text at the address `message`. `sleep`,
    `write` and `end` are C's `usleep`, `write` and `_exit`."""
    feeds, idle_ticks = state[_FEEDS], 0
    while not state[_STOPPED]:
        # Counting ticks, and not the clock, leaves out the time for which the process is suspended.
        sleep(_TICK)
        idle_ticks = idle_ticks + 1 if state[_FEEDS] == feeds else 0
        feeds = state[_FEEDS]
        if idle_ticks == patience and status:
            end(status)
        elif idle_ticks == patience:
            write(2, message, state[_LENGTH])


class FreezeGuard:
    """Warns on standard error if `timeout` seconds pass without a call to `feed`, even while Python is frozen. If
    `status` is given, it then ends the process with that exit status."""

    def __init__(self, timeout: float, status: int | None) -> None:
        self._timeout, self._status = timeout, status
        self._state = np.zeros(3, np.int64)
        self._message = np.zeros(_MESSAGE_BYTES, np.uint8)
        self.feed("the start of the run")
        patience = min(int(timeout / _TICK_SECONDS), 2**62) + _GRACE_TICKS
        # Two threads, because a write to a pipe that nobody reads never returns.
        duties = [(patience, 0), *([(patience + _GRACE_TICKS, status)] if status else [])]
        calls = (self._message.ctypes.data, _sleep, _write, _exit)
        _stand_guard(np.ones(3, np.int64), 0, 0, *calls)  # Compile now, while Python can still run.
        self._threads = [
            threading.Thread(target=_stand_guard, args=(self._state, *duty, *calls), name="oocgbm-guard", daemon=True)
            for duty in duties
        ]
        for thread in self._threads:
            thread.start()

    def feed(self, step: str) -> None:
        line = f"no progress for {format_seconds(self._timeout)} in {printable(step)[:200]}, where Python is frozen"
        line = f"error: {line}; ending with status {self._status}\n" if self._status else f"warning: {line}\n"
        text = np.frombuffer(line.encode("ascii", "backslashreplace")[-_MESSAGE_BYTES:], np.uint8)
        self._message[: len(text)] = text
        self._state[_LENGTH] = len(text)
        self._state[_FEEDS] += 1

    def stop(self) -> None:
        self._state[_STOPPED] = 1
        for thread in self._threads:
            thread.join(10 * _TICK_SECONDS)
