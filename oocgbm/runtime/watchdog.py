"""Warns of a step that makes no progress, and can end the process so that a scheduler restarts it."""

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
    """Inside the `with`, apply `verbosity`, and warn or exit if the run makes no progress for `watchdog_timeout`.

    Progress is any `progress.task` beginning, advancing or ending, or a `beat`. A nested call keeps the outer watchdog.
    """
    with progress.verbosity(params.verbosity) as run:
        if run.has_watchdog or not params.watchdog_timeout:
            yield
            return
        guard = _new_guard(params) if params.watchdog_action == "exit" else None
        stopped = threading.Event()
        watch = threading.Thread(target=_watch, args=(run, params, guard, stopped), name="oocgbm-watchdog", daemon=True)
        watch.start()
        run.has_watchdog = True
        try:
            yield
        finally:
            run.has_watchdog = False
            stopped.set()
            watch.join()


def _watch(run: Run, params: Params, guard: FreezeGuard | None, stopped: threading.Event) -> None:
    run.adopt_thread()
    timeout = params.watchdog_timeout
    interval = min(timeout / 10, _MOST_SECONDS_BETWEEN_CHECKS)
    beats, idle, patience = run.beats, 0.0, timeout
    checked = time.monotonic()
    lacks_guard = guard is None and run.threshold <= logging.WARNING
    try:
        while not stopped.wait(interval):
            # A check that comes late means that the whole process was suspended, which is no stall.
            previous, checked = checked, time.monotonic()
            idle += min(checked - previous, 2 * interval)
            if run.beats != beats:
                if patience > timeout:
                    log.warning("progress has resumed after %s", format_seconds(idle))
                beats, idle, patience = run.beats, 0.0, timeout
                if lacks_guard and checked - run.started > _SECONDS_BEFORE_GUARD:
                    lacks_guard = False
                    with suppress(OSError):  # numba's cache may be on a full disk.
                        guard = _new_guard(params)
            elif idle >= patience:
                _report_stall(run, idle, ends_process=params.watchdog_action == "exit")
                patience *= 2
            if guard:
                guard.feed(_describe_step(run))
    finally:
        if guard:
            guard.stop()


def _new_guard(params: Params) -> FreezeGuard:
    from oocgbm.runtime.freeze_guard import FreezeGuard

    return FreezeGuard(params.watchdog_timeout, STALLED_STATUS if params.watchdog_action == "exit" else None)


def _report_stall(run: Run, idle: float, ends_process: bool) -> None:
    stall = f"no progress for {format_seconds(idle)} in {_describe_step(run)}"
    if not ends_process:
        log.warning("%s; watchdog_action=exit would end the run, and verbosity=2 shows where it waits", stall)
        log.debug("%s", _describe_threads())
        return
    try:
        log.debug("%s", _describe_threads())
        log.error("%s; ending with status %d, as watchdog_action=exit asks", stall, STALLED_STATUS)
        if run.has_bars:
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
