import io
import logging
import queue
import re
from contextlib import closing
from types import SimpleNamespace

import pytest
from rich.console import Console

from oocgbm.cli.display import BarDisplay, LineDisplay, describe_progress
from oocgbm.progress import Task

AWKWARD_NAME = "[bold]x[/oops]\x1b[2J"
AS_SHOWN = "[bold]x[/oops]\\x1b[2J"


def task_at(completed, total, unit, description="Reading"):
    task = Task(description, total, unit)
    task.advance(completed)
    task.started -= 100
    return task


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (task_at(10**9, 4 * 10**9, "bytes"), "25% of 4 GB, 10 MB/s, 0:05:00 left"),
        (task_at(5, 5, "rounds"), "100% of 5 rounds, 0.05 rounds/s"),
        (task_at(1_234_500, None, "rows"), "1,234,500 rows, 12,345 rows/s"),
        (task_at(0, 0, "rows"), "0 rows"),
    ],
)
def test_progress_gives_the_share_rate_and_time_left(task, text):
    assert describe_progress(task, seconds=100) == text


def test_a_log_file_gets_timed_lines_while_nothing_advances(monkeypatch):
    written = queue.Queue()
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=written.put, flush=lambda: None))
    with closing(LineDisplay(interval=0.01)) as display:
        display.add(task_at(1, 2, "rounds", AWKWARD_NAME))
        lines = [written.get(timeout=60) for _ in range(2)]
    for line in lines:
        assert re.fullmatch(rf"\[ +\d+\.\ds\] {re.escape(AS_SHOWN)}: 50% of 2 rounds, .* left\n", line)


def test_a_terminal_gets_bars_and_keeps_names_as_text():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, force_interactive=True, width=120, _environ={})
    with closing(BarDisplay(console)) as display:
        task = task_at(1, 2, "rounds", AWKWARD_NAME)
        display.add(task)
        display.emit(logging.makeLogRecord({"msg": f"column {AWKWARD_NAME}", "levelno": logging.INFO}))
        display.remove(task)
    drawn = screen.getvalue()
    assert f"column {AS_SHOWN}" in drawn
    assert re.search(rf"{re.escape(AS_SHOWN)} .*━.* 50% of 2 rounds", drawn)
    assert "\x1b[2J" not in drawn
    assert drawn.rindex("\x1b[?25h") > drawn.rindex("\x1b[?25l"), "the cursor is left hidden"
