"""Shows the log and progress on standard error: with bars on a terminal, and as plain timed lines anywhere else."""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from oocgbm.runtime.progress import Run, Task, describe_record, log, printable, verbosity, write_line

# The bar of a task that is shorter than this would only flicker.
_SECONDS_BEFORE_BAR = 0.25
_SECONDS_BETWEEN_FRAMES = 0.2


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the log, Python's warnings and progress on standard error until the `with` body ends."""
    console = Console(stderr=True, highlight=False)
    with verbosity(1) as run, warnings.catch_warnings():
        display = BarDisplay(console, run) if sys.stderr.isatty() and console.is_interactive else LineDisplay()
        warnings.showwarning = lambda message, *_: log.warning("%s", message)
        log.addHandler(display)
        try:
            with closing(display):
                yield
        finally:
            log.removeHandler(display)


class LineDisplay(logging.Handler):
    """Writes each log record to standard error, with the seconds since the start. Progress is logged as lines too."""

    def __init__(self) -> None:
        super().__init__()
        self._started = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        write_line(f"[{time.monotonic() - self._started:7.1f}s] {describe_record(record)}")


class BarDisplay(logging.Handler):
    """Writes the log to a terminal, and below it a progress bar for each long step that is under way."""

    def __init__(self, console: Console, run: Run) -> None:
        super().__init__()
        self._console, self._run = console, run
        run.has_bars = True
        self._live: Live | None = None
        self._drawing = threading.RLock()
        self._finished = threading.Event()
        self._animator = threading.Thread(target=self._animate, name="oocgbm-bars", daemon=True)
        self._animator.start()

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self._console.print(Text(describe_record(record), style), soft_wrap=True)

    def close(self) -> None:
        self._finished.set()
        self._animator.join()
        self.draw()
        super().close()

    def draw(self) -> None:
        with self._drawing:
            now = time.monotonic()
            is_wanted = self._run.threshold <= logging.INFO and not self._finished.is_set()
            tasks = [task for task in list(self._run.tasks) if is_wanted and now - task.started >= _SECONDS_BEFORE_BAR]
            for task in tasks:
                # Redraw when the task ends, so that its bar is gone before the command prints its result.
                task.on_end = self.draw
            tasks = [task for task in tasks if task in self._run.tasks]
            if tasks:
                if self._live is None:
                    self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
                    self._live.start()
                self._live.update(_bars(tasks, now), refresh=True)
            elif self._live is not None:
                self._live.stop()
                self._live = None

    def _animate(self) -> None:
        while not self._finished.wait(_SECONDS_BETWEEN_FRAMES):
            self.draw()


def _bars(tasks: list[Task], now: float) -> Table:
    table = Table.grid(Column(no_wrap=True), Column(max_width=30), Column(no_wrap=True), padding=(0, 1))
    for depth, task in enumerate(tasks):
        # These are Text objects, because rich would read markup in plain strings.
        name = Text("  " * depth + printable(task.description))
        table.add_row(name, ProgressBar(task.total, task.completed), Text(task.describe(now, with_elapsed=False)))
    return table
