import logging.handlers
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import oocgbm
from command_line import launch
from oocgbm.params import Params
from oocgbm.runtime import progress
from oocgbm.runtime.watchdog import watching
from store_samples import Sample

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs named pipes, SIGSTOP or the C library")

# It is suspended while it waits for a line, and then holds Python's lock in a call that does not return.
FREEZING = """
import ctypes, select, sys
from oocgbm.params import Params
from oocgbm.runtime.progress import task
from oocgbm.runtime.watchdog import watching
with watching(Params.parse({"watchdog_timeout": 1, "watchdog_action": "exit"})), task("Training", 4, "rounds") as bar:
    print("working", flush=True)
    while not select.select([sys.stdin], [], [], 0.3)[0]:
        bar.advance(0)
    with task("Waiting for the driver"):
        for _ in range(10):
            select.select([], [], [], 0.05)
            bar.advance(0)
        print("woke", flush=True)
        ctypes.PyDLL(None).sleep(600)
"""


@pytest.fixture
def next_message(monkeypatch):
    records = queue.Queue()
    monkeypatch.setattr(progress.log, "handlers", [logging.handlers.QueueHandler(records)])
    return lambda: records.get(timeout=60).getMessage()


def test_a_stalled_step_is_named_until_it_resumes(next_message):
    params = Params.parse({"watchdog_timeout": 0.2, "verbosity": 2})
    with watching(params), watching(params), progress.task("Training", 4, "rounds") as bar, progress.task("Callback"):
        bar.advance()
        for _ in range(2):
            assert re.match(r"no progress for \S+ in Training \(25% of 4 rounds\) > Callback;", next_message())
            assert re.search(r"Thread MainThread is at:.*in test_a_stalled_step", next_message(), re.DOTALL)
        bar.advance()
        while not (message := next_message()).startswith("progress has resumed"):
            assert message.startswith(("no progress", "Thread"))
    assert "oocgbm-watchdog" not in [thread.name for thread in threading.enumerate()]


def test_another_run_s_progress_hides_no_stall(next_message):
    stop = threading.Event()

    def busy_run():
        with progress.verbosity(1), progress.task("Busy") as bar:
            while not stop.wait(0.005):
                bar.advance()

    with watching(Params.parse({"watchdog_timeout": 0.2})), progress.task("Stuck"):
        (other := threading.Thread(target=busy_run)).start()
        try:
            assert " in Stuck;" in next_message()
        finally:
            stop.set()
            other.join()


@pytest.mark.parametrize("entry", ["build_store", "Dataset", "predict"])
def test_python_calls_are_watched(entry, next_message, tmp_path):
    X, y = np.arange(100.0).reshape(50, 2), np.arange(50.0)
    params, heard = {"watchdog_timeout": 0.2, "verbosity": 0}, []

    def stalling_batches():
        heard.append(heard[0] if heard else next_message())
        yield X if entry == "predict" else (X, y)

    if entry == "build_store":
        oocgbm.build_store(stalling_batches, tmp_path, params)
    elif entry == "Dataset":
        oocgbm.Dataset(stalling_batches, params=params).construct()
    else:
        oocgbm.train({"verbosity": -1}, oocgbm.Dataset(X, y), 1).predict(stalling_batches, **params)
    assert heard[0].startswith("no progress for")


@posix_only
def test_a_read_that_never_returns_ends_the_command(tmp_path):
    Sample.random().write(tmp_path)
    chunk = next(tmp_path.glob("bins-*/c/0/0"))
    chunk.unlink()
    os.mkfifo(chunk)
    result = launch("verify", tmp_path, "watchdog_timeout=3", "watchdog_action=exit")
    assert result.returncode == 76
    assert re.search(r"error: no progress for 0:00:0\d in Verifying \(\d+% of .*status 76", result.stderr)


@posix_only
def test_a_frozen_interpreter_is_ended_but_a_suspended_one_is_not():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FREEZING], text=True, **pipes) as run:
        try:
            assert run.stdout.readline() == "working\n"
            run.send_signal(signal.SIGSTOP)
            time.sleep(3.5)
            run.send_signal(signal.SIGCONT)
            output, errors = run.communicate("go\n", timeout=120)
        finally:
            run.kill()
    assert (run.returncode, output) == (76, "woke\n")
    assert errors.splitlines()[-1] == (
        "error: no progress for 0:00:01 in Training (0% of 4 rounds) > Waiting for the driver, where Python is frozen; "
        "ending with status 76"
    )
