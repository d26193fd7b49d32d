import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, call

import pytest

from oocgbm import progress


def log_at_every_level():
    for level in ("debug", "info", "warning", "error"):
        getattr(progress.log, level)(level)


@pytest.mark.parametrize(
    ("level", "shown"),
    [(-9, "error"), (0, "warning error"), (1, "info warning error"), (9, "debug info warning error")],
)
def test_verbosity_filters_the_log_for_a_while(caplog, level, shown):
    with progress.verbosity(level):
        log_at_every_level()
        progress.evaluation_log.info("asked")
    log_at_every_level()
    assert caplog.messages == f"{shown} asked info warning error".split()


def test_runs_may_end_in_any_order(caplog):
    quiet, detailed = progress.verbosity(-1), progress.verbosity(2)
    quiet.__enter__()
    detailed.__enter__()
    quiet.__exit__(None, None, None)
    progress.log.debug("while detailed")
    detailed.__exit__(None, None, None)
    log_at_every_level()
    assert caplog.messages == ["while detailed", "info", "warning", "error"]


def test_the_log_shows_once_with_or_without_logging_set_up():
    program = (
        "import logging; from oocgbm.progress import log; log.warning('before \\x1b[2J');"
        "logging.basicConfig(format='mine: %(message)s'); log.info('after')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr.splitlines() == ["[oocgbm] warning: before \\x1b[2J", "mine: after"]


def test_nested_tasks_reach_the_display_unless_quiet():
    display = Mock()
    with progress.displayed_on(display), progress.task("outer", 2) as outer, progress.task("inner") as inner:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(inner.advance, range(1000)))
        with progress.verbosity(0), progress.task("hidden", 1):
            pass
    assert inner.completed == sum(range(1000))
    assert display.mock_calls == [call.add(outer), call.add(inner), call.remove(inner), call.remove(outer)]
