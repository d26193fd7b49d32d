"""The log and the progress on standard error: bars on a terminal, and plain timed lines anywhere else."""

import datetime
import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from oocgbm.progress import Task, describe_record, displayed_on, log, printable
from oocgbm.resources import format_bytes

_SECONDS_BETWEEN_LINES = 10.0
# Bars of shorter steps would only flicker.
_SECONDS_BEFORE_BAR = 0.25


@contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True, highlight=False)
    display = BarDisplay(console) if sys.stderr.isatty() and console.is_interactive else LineDisplay()
    log.addHandler(display)
    try:
        with closing(display), displayed_on(display), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: log.warning("%s", message)
            yield
    finally:
        log.removeHandler(display)


def describe_progress(task: Task, seconds: float) -> str:
    """How far a task has come in `seconds`, how fast, and how long the rest will take at that rate."""

    def amount(count: float) -> str:
        if task.unit == "bytes":
            return format_bytes(count)
        return f"{count:,.0f} {task.unit}" if count >= 100 else f"{count:.3g} {task.unit}"

    done, total = task.completed, task.total
    parts = [f"{min(100 * done // total, 100)}% of {amount(total)}" if total else amount(done)]
    if done and seconds > 0:
        parts.append(f"{amount(done / seconds)}/s")
        if total and done < total:
            parts.append(f"{datetime.timedelta(seconds=round((total - done) * seconds / done))} left")
    return ", ".join(parts)


class LineDisplay(logging.Handler):
    """For log files. A thread reports the running tasks, so that lines keep coming while one step is slow."""

    def __init__(self, interval: float = _SECONDS_BETWEEN_LINES) -> None:
        super().__init__()
        self._started = time.monotonic()
        self._tasks: list[Task] = []
        self._finished = threading.Event()
        self._reporter = threading.Thread(target=self._report_every, args=(interval,), daemon=True)
        self._reporter.start()

    def add(self, task: Task) -> None:
        self._tasks.append(task)

    def remove(self, task: Task) -> None:
        self._tasks.remove(task)

    def emit(self, record: logging.LogRecord) -> None:
        self._write(describe_record(record))

    def close(self) -> None:
        self._finished.set()
        self._reporter.join()
        super().close()

    def _report_every(self, interval: float) -> None:
        while not self._finished.wait(interval):
            now = time.monotonic()
            steps = [f"{task.description}: {describe_progress(task, now - task.started)}" for task in list(self._tasks)]
            if steps:
                self._write(printable(" | ".join(steps)))

    def _write(self, line: str) -> None:
        # A log on a full disk, or with no reader left, is no reason to lose the run.
        with suppress(OSError):
            sys.stderr.write(f"[{time.monotonic() - self._started:7.1f}s] {line}\n")
            sys.stderr.flush()


class BarDisplay(logging.Handler):
    """For terminals. The bars stay below the log, and go when their tasks end."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._tasks: list[Task] = []
        self._live: Live | None = None
        self._changing = threading.Lock()

    def add(self, task: Task) -> None:
        with self._changing:
            self._tasks.append(task)
            if self._live is None:
                self._live = Live(
                    console=self._console, get_renderable=self._bars, transient=True, redirect_stdout=False
                )
                self._live.start()

    def remove(self, task: Task) -> None:
        with self._changing:
            self._tasks.remove(task)
            if not self._tasks:
                self._stop_drawing()

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self._console.print(Text(describe_record(record), style), soft_wrap=True)

    def close(self) -> None:
        self._stop_drawing()
        super().close()

    def _stop_drawing(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _bars(self) -> Table:
        table = Table.grid(Column(no_wrap=True), Column(max_width=30), Column(no_wrap=True), padding=(0, 1))
        for task in list(self._tasks):
            seconds = time.monotonic() - task.started
            if seconds >= _SECONDS_BEFORE_BAR:
                # Text objects, because rich would read markup in plain strings.
                table.add_row(
                    Text(printable(task.description)),
                    ProgressBar(task.total, task.completed),
                    Text(describe_progress(task, seconds)),
                )
        return table
