"""The log, and the progress of long steps. What is drawn, if anything, is up to the installed display."""

import logging
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

Unit = Literal["rows", "bytes", "rounds", "features"]

log = logging.getLogger("oocgbm")
# Lines that a callback was asked to print. As in LightGBM, `verbosity` does not silence them.
evaluation_log = log.getChild("evaluation")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters with which a column or file name could drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def describe_record(record: logging.LogRecord) -> str:
    prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
    return prefix + printable(record.getMessage())


class _DefaultHandler(logging.Handler):
    """Shows the log on standard error, until the program sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        has_other_handler = len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers)
        if not has_other_handler and sys.stderr is not None:
            print(f"[oocgbm] {describe_record(record)}", file=sys.stderr, flush=True)


# `verbosity` filters instead of setting the logger's level, which stays the program's to raise.
_thresholds = [logging.INFO]
log.addFilter(lambda record: record.levelno >= _thresholds[-1])
log.addHandler(_DefaultHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.DEBUG)


@contextmanager
def verbosity(level: int) -> Iterator[None]:
    """Apply LightGBM's `verbosity` to the log: below 0 errors only, 0 warnings, 1 information, above 1 detail."""
    threshold = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)[min(max(level, -1), 2) + 1]
    _thresholds.append(threshold)
    try:
        yield
    finally:
        # Runs in several threads can end in any order, so take out this threshold and not simply the last.
        del _thresholds[-1 - _thresholds[::-1].index(threshold)]


class Task:
    """A count of finished work. Displays poll it, so that advancing costs no drawing."""

    def __init__(self, description: str, total: int | None, unit: Unit) -> None:
        self.description = description
        self.total = total
        self.unit = unit
        self.completed = 0
        self.started = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self.completed += int(amount)


class Display(Protocol):
    def add(self, task: Task) -> None: ...

    def remove(self, task: Task) -> None: ...


_displays: list[Display] = []


@contextmanager
def displayed_on(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)


@contextmanager
def task(description: str, total: int | None = None, unit: Unit = "rows") -> Iterator[Task]:
    """Track one step, whose `total` is None if unknown. Tasks may nest, and any thread may advance them."""
    tracked = Task(description, total, unit)
    displays = list(_displays) if _thresholds[-1] <= logging.INFO else []
    for display in displays:
        display.add(tracked)
    try:
        yield tracked
    finally:
        for display in displays:
            display.remove(tracked)
