"""The log, and the progress of long steps.

Steps only count, so that thousands a second cost next to nothing. Whatever shows or watches them polls `runs`: the
timed lines here, the terminal's bars and the watchdog.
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
# An inner step that is younger than this has no rate to speak of.
_SECONDS_BEFORE_INNER_STEP = 1.0

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters with which a column or file name could drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def as_one_message(text: str) -> str:
    """Later lines are indented, so that a name with a line break in it cannot pass for another message."""
    return printable(text).replace("\n", "\n  ")


def format_seconds(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_record(record: logging.LogRecord) -> str:
    prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
    return prefix + as_one_message(record.getMessage())


def write_line(line: str) -> None:
    """To standard error. A log on a full disk, or with no reader left, is no reason to lose the run."""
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
    """Send the log to these two methods of `logger`, in place of the "oocgbm" logger's ancestors or standard error."""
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
        """Those under way, the outermost first."""
        self.beats = 0
        """Changes whenever a task begins, advances or ends."""
        self.has_bars = False
        self.has_watchdog = False
        self.started = self.last_line = time.monotonic()

    @property
    def threshold(self) -> int:
        return (self.thresholds[-1:] or [logging.INFO])[0]

    def join(self) -> None:
        """Makes the calling thread, which serves this run alone, log with its verbosity."""
        _thread.run = self


class _ThreadState(threading.local):
    run: Run | None = None


runs: list[Run] = []
_thread = _ThreadState()


def _own_run() -> Run | None:
    return _thread.run if _thread.run and _thread.run.thresholds else None


def _is_shown(record: logging.LogRecord) -> bool:
    # A pool's thread does not know whom it works for, so it says what any run would want to hear.
    listeners = [own] if (own := _own_run()) else list(runs)
    return record.levelno >= min((run.threshold for run in listeners), default=logging.INFO)


# `verbosity` filters instead of setting the logger's level, which stays the program's to raise.
log.addFilter(_is_shown)
log.addHandler(_DefaultHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.DEBUG)


@contextmanager
def verbosity(level: int) -> Iterator[Run]:
    """Apply LightGBM's `verbosity` to this thread's run, which starts here if there is none.

    Below 0 the log has errors only; at 0 warnings, at 1 information and progress, and above 1 detail.
    """
    threshold = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)[min(max(level, -1), 2) + 1]
    run = _own_run()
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
    """A count of finished work, and the context in which it is under way."""

    def __init__(self, description: str, total: int | None, unit: Unit) -> None:
        self.description = description
        self.total = total
        self.unit = unit
        self.completed = 0
        self.started = time.monotonic()
        self.on_end: Callable[[], None] | None = None
        self._lock = threading.Lock()
        # A pool's thread works for the latest run. With none at all, the task is a run by itself.
        self._run = _own_run() or (runs[-1:] or [Run()])[0]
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
        """How far it has come; nothing, for a step that counts nothing."""
        if self.total:
            return f"{min(100 * self.completed // self.total, 100)}% of {self._quantity(self.total)}"
        return self._quantity(self.completed) if self.completed else ""

    def describe(self, now: float, *, with_elapsed: bool = True) -> str:
        """How far it has come, how fast, and how long the rest will take at that rate."""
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
    """Track one step, whose `total` is None if unknown. Tasks may nest, and any thread may advance them."""
    return Task(description, total, unit)


def beat() -> None:
    """Shows that this thread's run is alive, in work that has no task of its own, and lets it be stopped here."""
    if _thread.run:
        _thread.run.beats += 1
    stopping.poll()


def log_progress(run: Run, now: float) -> None:
    """Logs a line on the run's tasks, if one is due."""
    interval = min(max(_SECONDS_BETWEEN_LINES, (now - run.started) / 30), _MOST_SECONDS_BETWEEN_LINES)
    tasks = list(run.tasks)
    if tasks and now - run.last_line >= interval and run.threshold <= logging.INFO and not run.has_bars:
        run.last_line = now
        shown = tasks[:1] + [inner for inner in tasks[1:] if now - inner.started >= _SECONDS_BEFORE_INNER_STEP]
        log.info("%s", " > ".join(f"{step.description}: {step.describe(now)}" for step in shown))


class _Reporter:
    """One thread for all runs, so that lines keep coming while a step is slow. It ends soon after the last run."""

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
        if runs:  # One began after the last look.
            self.wake()


_reporter = _Reporter()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reporter.__init__)  # type: ignore[misc]
