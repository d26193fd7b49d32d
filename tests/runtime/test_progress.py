import logging.handlers
import queue
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from oocgbm.runtime import progress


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
        "import logging; from oocgbm.runtime.progress import log; log.warning('before \\x1b[2J');"
        "logging.basicConfig(format='mine: %(message)s'); log.info('after')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr.splitlines() == ["[oocgbm] warning: before \\x1b[2J", "mine: after"]


def test_runs_in_two_threads_keep_their_own_verbosity(caplog):
    both_running = threading.Barrier(2, timeout=60)

    def run(level):
        with progress.verbosity(level):
            both_running.wait()
            progress.log.info("info at %d", level)
            progress.log.debug("detail at %d", level)
            both_running.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [0, 2]))
    assert caplog.messages == ["info at 2", "detail at 2"]


def test_a_pool_s_threads_work_for_the_run(caplog):
    with progress.verbosity(-1) as run, progress.task("outer") as outer, ThreadPoolExecutor(4) as pool:
        list(pool.map(outer.advance, range(1000)))
        pool.submit(log_at_every_level).result()
        inner = pool.submit(lambda: progress.task("inner").__enter__()).result()
        assert run.tasks == [outer, inner]
    assert (outer.completed, caplog.messages, progress.runs) == (sum(range(1000)), ["error"], [])


@pytest.mark.parametrize(
    ("done", "total", "unit", "text"),
    [
        (10**9, 4 * 10**9, "bytes", "25% of 4 GB in 0:01:40, 10 MB/s, 0:05:00 left"),
        (5, 5, "rounds", "100% of 5 rounds in 0:01:40, 0.05 rounds/s"),
        (1_234_500, None, "rows", "1,234,500 rows in 0:01:40, 12,345 rows/s"),
        (0, None, "rows", "0:01:40 so far"),
    ],
)
def test_progress_gives_the_share_rate_and_time_left(done, total, unit, text):
    task = progress.task("Reading", total, unit)
    task.advance(done)
    assert task.describe(task.started + 100) == text


@pytest.mark.parametrize(("level", "lines"), [(1, 2), (0, 0)])
def test_only_long_runs_log_their_progress(caplog, level, lines):
    with (
        progress.verbosity(level) as run,
        progress.task("Training", 4, "rounds") as training,
        progress.task("Scanning", 10**9, "bytes") as scan,
        progress.task("A moment's work") as moment,
    ):
        training.advance()
        scan.advance(10**8)
        run.started = run.last_line = training.started = scan.started = start = run.started + 1000
        for seconds in (9, 10.1, 19, 21):
            moment.started = start + seconds
            progress.log_progress(run, start + seconds)
    assert len(caplog.messages) == lines
    assert not lines or caplog.messages[0] == (
        "Training: 25% of 4 rounds in 0:00:10, 0.099 rounds/s, 0:00:30 left"
        " > Scanning: 10% of 1 GB in 0:00:10, 9.9 MB/s, 0:01:31 left"
    )


def test_lines_keep_coming_while_nothing_advances(monkeypatch):
    records = queue.Queue()
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(progress.log, "handlers", [logging.handlers.QueueHandler(records)])
    with progress.task("Waiting"):
        for _ in range(2):
            assert re.fullmatch(r"Waiting: [\d:]+ so far", records.get(timeout=60).getMessage())
