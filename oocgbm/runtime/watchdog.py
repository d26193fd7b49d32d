"""Names the step of a run that makes no progress, and can end the process so that a scheduler restarts it."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from oocgbm.runtime import progress
from oocgbm.runtime.progress import Run, format_seconds, log

if TYPE_CHECKING:
    from oocgbm.params import Params
    from oocgbm.runtime.freeze_guard import FreezeGuard

STALLED_STATUS = 76

_MOST_SECONDS_BETWEEN_CHECKS = 1.0
# The FreezeGuard takes a moment to load, so a run that would only warn starts it after this long.
_SECONDS_BEFORE_GUARD = 30.0


@contextmanager
def watching(params: Params) -> Iterator[None]:
    """Apply `verbosity` and the watchdog's parameters to this thread's run. A nested call keeps the outer watchdog.

    The run counts as making progress whenever a `progress.task` begins, advances or ends.
    """
    with progress.verbosity(params.verbosity) as run:
        if run.has_watchdog or not params.watchdog_timeout:
            yield
            return
        watchdog = _Watchdog(run, params.watchdog_timeout, ends_process=params.watchdog_action == "exit")
        run.has_watchdog = True
        try:
            yield
        finally:
            run.has_watchdog = False
            watchdog.stop()


class _Watchdog:
    def __init__(self, run: Run, timeout: float, ends_process: bool) -> None:
        self._run, self._timeout, self._ends_process = run, timeout, ends_process
        self._stopped = threading.Event()
        self._guard = self._new_guard() if ends_process else None
        self._thread = threading.Thread(target=self._watch, name="oocgbm-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        self._run.adopt_thread()
        interval = min(self._timeout / 10, _MOST_SECONDS_BETWEEN_CHECKS)
        beats, idle, patience = self._run.beats, 0.0, self._timeout
        checked = time.monotonic()
        lacks_guard = self._guard is None and self._run.threshold <= logging.WARNING
        try:
            while not self._stopped.wait(interval):
                # A check that comes late means that the whole process was suspended, which is no stall.
                previous, checked = checked, time.monotonic()
                idle += min(checked - previous, 2 * interval)
                if self._run.beats != beats:
                    if patience > self._timeout:
                        log.warning("progress has resumed after %s", format_seconds(idle))
                    beats, idle, patience = self._run.beats, 0.0, self._timeout
                    if lacks_guard and checked - self._run.started > _SECONDS_BEFORE_GUARD:
                        lacks_guard = False
                        with suppress(OSError):  # numba's cache may be on a full disk.
                            self._guard = self._new_guard()
                elif idle >= patience:
                    self._report(idle)
                    patience *= 2
                if self._guard:
                    self._guard.feed(_describe_step(self._run))
        finally:
            if self._guard:
                self._guard.stop()

    def _new_guard(self) -> FreezeGuard:
        from oocgbm.runtime.freeze_guard import FreezeGuard

        return FreezeGuard(self._timeout, STALLED_STATUS if self._ends_process else None)

    def _report(self, idle: float) -> None:
        stall = f"no progress for {format_seconds(idle)} in {_describe_step(self._run)}"
        if not self._ends_process:
            log.warning("%s; watchdog_action=exit would end the run, and verbosity=2 shows where it waits", stall)
            log.debug("%s", _describe_threads())
            return
        try:
            log.debug("%s", _describe_threads())
            log.error("%s; ending with status %d, as watchdog_action=exit asks", stall, STALLED_STATUS)
            if self._run.has_bars:
                progress.write_line("\x1b[?25h")  # The bars hid the cursor.
        finally:
            # Anything gentler would wait for the thread that is stuck.
            os._exit(STALLED_STATUS)


def _describe_step(run: Run) -> str:
    steps = [
        f"{task.description} ({amount})" if (amount := task.describe_amount()) else task.description
        for task in list(run.tasks)
    ]
    return " > ".join(steps) or "the work before or between steps"


def _describe_threads() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)} is at:\n{''.join(traceback.format_stack(frame, limit=12)).rstrip()}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
