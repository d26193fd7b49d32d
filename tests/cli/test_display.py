import io
import logging
import re
from contextlib import closing

import pytest
from rich.console import Console

from oocgbm.cli.display import BarDisplay, showing_progress
from oocgbm.runtime import progress

AWKWARD_NAME = "[bold]x[/oops]\x1b[2J"
AS_SHOWN = "[bold]x[/oops]\\x1b[2J"
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def half_done(description):
    task = progress.task(description, 2, "rounds")
    task.advance()
    task.started -= 100
    return task


@pytest.fixture
def terminal():
    screen = io.StringIO()
    console = Console(
        file=screen, force_terminal=True, force_interactive=True, legacy_windows=False, width=120, _environ={}
    )
    with progress.verbosity(1) as run, closing(BarDisplay(console, run)) as display:
        yield display, screen


def test_a_log_file_gets_timed_lines(capsys):
    with showing_progress(), half_done(AWKWARD_NAME):
        (run,) = progress.runs
        progress.log_progress(run, run.started + 11)
    line = capsys.readouterr().err
    assert re.fullmatch(rf"\[ +\d+\.\ds\] {re.escape(AS_SHOWN)}: 50% of 2 rounds in .* left\n", line)


def test_a_terminal_gets_nested_bars_and_keeps_names_as_text(terminal):
    display, screen = terminal
    with half_done("Training"), half_done(AWKWARD_NAME):
        display.draw()
        display.emit(logging.makeLogRecord({"msg": f"column {AWKWARD_NAME}", "levelno": logging.INFO}))
    drawn = screen.getvalue()
    assert f"column {AS_SHOWN}" in drawn
    assert re.search(rf"Training .*\n  {re.escape(AS_SHOWN)} .*━.* 50% of 2 rounds", drawn)
    assert "\x1b[2J" not in drawn
    assert drawn.rindex(SHOW_CURSOR) > drawn.rindex(HIDE_CURSOR), "the bars outlast their tasks"


def test_brief_or_quiet_tasks_draw_nothing(terminal):
    display, screen = terminal
    brief = progress.task("brief")
    brief.started += 1000
    with brief:
        display.draw()
    with progress.verbosity(0), half_done("quiet"):
        display.draw()
    assert screen.getvalue() == ""
