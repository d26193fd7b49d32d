"""The log, and the progress of long steps.

A step only increments a counter, so that thousands of updates a second cost next to nothing. The timed log lines here,
the terminal's bars and the watchdog all poll those counters, through this module's list `runs`.
"""

import datetime
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self

from oocgbm.runtime import stopping
from oocgbm.runtime.resources import format_bytes

Unit = Literal["rows", "bytes", "rounds", "features", "pieces"]

log = logging.getLogger("oocgbm")
# Lines that a callback was asked to print. As in LightGBM, `verbosity` does not silence them.
evaluation_log = log.getChild("evaluation")

# The first line comes this late, so that short runs stay quiet. Lines then thin out, to one a minute.
_SECONDS_BETWEEN_LINES = 10.0
_MOST_SECONDS_BETWEEN_LINES = 60.0
# An inner step is not shown until it has run this long, since its rate would mean little.
_SECONDS_BEFORE_INNER_STEP = 1.0

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape the control characters in a text, so that a column or file name cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def as_one_message(text: str) -> str:
    """Escape control characters and indent later lines, so that a name with a line break cannot forge a message."""
    return printable(text).replace("\n", "\n  ")


def format_seconds(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_record(record: logging.LogRecord) -> str:
    prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
    return prefix + as_one_message(record.getMessage())


def write_line(line: str) -> None:
    """Write a line to standard error. A failure, such as a full disk or a closed pipe, does not end the run."""
    if sys.stderr is not None:
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        with suppress(OSError):
            sys.stderr.write(f"{line}\n".encode(encoding, "backslashreplace").decode(encoding))
            sys.stderr.flush()


class _DefaultHandler(logging.Handler):
    """Shows the log on standard error, until the program sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        has_other_handler = len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers)
        if not has_other_handler:
            write_line(f"[oocgbm] {describe_record(record)}")


class _RegisteredHandler(logging.Handler):
    def __init__(self, inform: Callable[[str], object], warn: Callable[[str], object]) -> None:
        super().__init__()
        self._inform, self._warn = inform, warn

    def emit(self, record: logging.LogRecord) -> None:
        (self._warn if record.levelno >= logging.WARNING else self._inform)(as_one_message(record.getMessage()))


def register_logger(logger: object, info_method_name: str = "info", warning_method_name: str = "warning") -> None:
    """Send oocgbm's log to the two named methods of `logger`, and not to standard error or the root logger."""
    inform, warn = (getattr(logger, name, None) for name in (info_method_name, warning_method_name))
    if not (callable(inform) and callable(warn)):
        raise TypeError(f"the logger needs the methods {info_method_name!r} and {warning_method_name!r}")
    log.handlers = [handler for handler in log.handlers if not isinstance(handler, _RegisteredHandler)]
    log.propagate = logger is log
    if logger is not log:
        log.addHandler(_RegisteredHandler(inform, warn))


class Run:
    """One call into the library, such as `train`. Runs in different threads have their own verbosity and steps."""

    def __init__(self) -> None:
        self.thresholds: list[int] = []
        self.tasks: list[Task] = []
        """The run's steps that are under way, the outermost first."""
        self.beats = 0
        """A counter that grows whenever a step begins, advances or ends. The watchdog takes that as a sign of life."""
        self.has_bars = False
        self.has_watchdog = False
        self.started = self.last_line = time.monotonic()

    @property
    def threshold(self) -> int:
        return (self.thresholds[-1:] or [logging.INFO])[0]

    def adopt_thread(self) -> None:
        """Attach the calling helper thread to this run, so that the thread logs with this run's verbosity."""
        _thread.run = self


class _ThreadState(threading.local):
    run: Run | None = None
    subject = ""


runs: list[Run] = []
_thread = _ThreadState()


def _current_run() -> Run | None:
    return _thread.run if _thread.run and _thread.run.thresholds else None


def _is_shown(record: logging.LogRecord) -> bool:
    # A pool's thread belongs to no run, so its records are shown if any run's verbosity allows them.
    candidates = [current] if (current := _current_run()) else list(runs)
    return record.levelno >= min((run.threshold for run in candidates), default=logging.INFO)


def _name_subject(record: logging.LogRecord) -> bool:
    if _thread.subject:
        record.msg, record.args = f"{_thread.subject}: {record.getMessage()}", None
    return True


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Begin the lines that this thread logs within the block with `subject`, such as a model's name, if not empty."""
    outer, _thread.subject = _thread.subject, subject
    try:
        yield
    finally:
        _thread.subject = outer


# `verbosity` is applied by a filter, so that the logger's level is left for the user's program to set.
log.addFilter(_is_shown)
log.addFilter(_name_subject)
evaluation_log.addFilter(_name_subject)
log.addHandler(_DefaultHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.DEBUG)


@contextmanager
def verbosity(level: int) -> Iterator[Run]:
    """Apply LightGBM's `verbosity` to this thread's run, which starts here if there is none.

    Below 0 the log has errors only; at 0 warnings, at 1 information and progress, and above 1 detail.
    """
    threshold = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)[min(max(level, -1), 2) + 1]
    run = _current_run()
    if run is None:
        run = _thread.run = Run()
        runs.append(run)
    run.thresholds.append(threshold)
    try:
        yield run
    finally:
        # Generators can end in any order, so take out this threshold and not simply the last.
        del run.thresholds[-1 - run.thresholds[::-1].index(threshold)]
        if not run.thresholds:
            runs.remove(run)


class Task:
    """A context manager that counts the progress of one step. `total` is in `unit`s, or None if it is unknown."""

    def __init__(self, description: str, total: int | None, unit: Unit) -> None:
        self.description = description
        self.total = total
        self.unit = unit
        self.completed = 0
        self.started = time.monotonic()
        self.on_end: Callable[[], None] | None = None
        self._lock = threading.Lock()
        # A task on a pool's thread joins the latest run. If there is no run at all, the task gets one of its own.
        self._run = _current_run() or (runs[-1:] or [Run()])[0]
        self._is_whole_run = self._run not in runs

    def __enter__(self) -> Self:
        if self._is_whole_run:
            runs.append(self._run)
        self._run.tasks.append(self)
        self._run.beats += 1
        _reporter.wake()
        return self

    def __exit__(self, *exception: object) -> None:
        self._run.tasks.remove(self)
        self._run.beats += 1
        if self._is_whole_run:
            runs.remove(self._run)
        if self.on_end:
            self.on_end()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self.completed += int(amount)
            self._run.beats += 1
        stopping.poll()

    def describe_amount(self) -> str:
        """Return how much is done, as in "25% of 4 rounds", or "" if nothing has been counted."""
        if self.total:
            return f"{min(100 * self.completed // self.total, 100)}% of {self._quantity(self.total)}"
        return self._quantity(self.completed) if self.completed else ""

    def describe(self, now: float, *, with_elapsed: bool = True) -> str:
        """Return how much is done at the time `now`, the rate, the time left and, if `with_elapsed`, the time taken."""
        done, seconds, amount = self.completed, now - self.started, self.describe_amount()
        if not amount:
            return f"{format_seconds(seconds)} so far"
        parts = [f"{amount} in {format_seconds(seconds)}" if with_elapsed else amount]
        if done and seconds > 0:
            parts.append(f"{self._quantity(done / seconds)}/s")
            if self.total and done < self.total:
                parts.append(f"{format_seconds((self.total - done) * seconds / done)} left")
        return ", ".join(parts)

    def _quantity(self, count: float) -> str:
        if self.unit == "bytes":
            return format_bytes(count)
        return f"{count:,.0f} {self.unit}" if count >= 100 else f"{count:.3g} {self.unit}"


def task(description: str, total: int | None = None, unit: Unit = "rows") -> Task:
    """Return a context manager that counts the progress of one step to `total` `unit`s (None if unknown)."""
    return Task(description, total, unit)


def beat() -> None:
    """Tell the watchdog that this thread's run is alive, in work that no `Task` counts. Raise if the run must stop."""
    if _thread.run:
        _thread.run.beats += 1
    stopping.poll()


def log_progress(run: Run, now: float) -> None:
    """Log how far the run's steps have got by the time `now`, unless bars show that or the last line is too recent."""
    interval = min(max(_SECONDS_BETWEEN_LINES, (now - run.started) / 30), _MOST_SECONDS_BETWEEN_LINES)
    tasks = list(run.tasks)
    if tasks and now - run.last_line >= interval and run.threshold <= logging.INFO and not run.has_bars:
        run.last_line = now
        shown = tasks[:1] + [inner for inner in tasks[1:] if now - inner.started >= _SECONDS_BEFORE_INNER_STEP]
        log.info("%s", " > ".join(f"{step.description}: {step.describe(now)}" for step in shown))


class _Reporter:
    """One thread that logs the progress of all runs, even while a step is slow. It ends soon after the last run."""

    def __init__(self) -> None:
        self._awake = threading.Lock()

    def wake(self) -> None:
        if self._awake.acquire(blocking=False):
            threading.Thread(target=self._report, name="oocgbm-progress", daemon=True).start()

    def _report(self) -> None:
        try:
            while True:
                time.sleep(_SECONDS_BETWEEN_LINES / 10)
                if not runs:
                    break
                for run in list(runs):
                    log_progress(run, time.monotonic())
        finally:
            self._awake.release()
        if runs:  # A run began after the last check.
            self.wake()


_reporter = _Reporter()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reporter.__init__)  # type: ignore[misc]
