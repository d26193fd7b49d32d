import time

import psutil
import pytest

from oocgbm.doctor.child import Probe
from oocgbm_kernels import DeviceMemoryError

PROBE = """
import os
from oocgbm_kernels import DeviceMemoryError
def probe(ending):
    yield {"step": "counting", "count": 1}
    exec(ending)
"""


@pytest.mark.parametrize(
    ("ending", "kind", "text"),
    [
        ("raise DeviceMemoryError('it is full')", DeviceMemoryError, "it failed while counting: it is full"),
        ("print('bye', flush=True); os._exit(0)", RuntimeError, "it crashed while counting (status 0): bye"),
    ],
)
def test_a_probe_that_ends_early_keeps_its_facts(ending, kind, text, tmp_path, monkeypatch):
    (tmp_path / "early.py").write_text(PROBE)
    monkeypatch.syspath_prepend(tmp_path)
    facts, failure = Probe("early:probe", [ending]).finish("Trying", timeout=None)
    assert (facts, type(failure), str(failure)) == ({"count": 1}, kind, text)


def test_a_probe_starts_at_once_and_waits_for_its_turn(tmp_path, monkeypatch):
    (tmp_path / "early.py").write_text(PROBE)
    monkeypatch.syspath_prepend(tmp_path)
    before, after = tmp_path / "before", tmp_path / "after"
    steps = f"from oocgbm.doctor.child import *; os.mkdir({str(before)!r}); wait_for_turn(); os.mkdir({str(after)!r})"
    with Probe("early:probe", [steps]) as probe:
        deadline = time.monotonic() + 60
        while not before.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
        assert (before.exists(), after.exists()) == (True, False)
        assert probe.finish("Trying", timeout=None) == ({"count": 1}, None)
    assert after.exists()


def test_a_probe_is_done_even_if_a_process_that_it_started_keeps_its_output_open(tmp_path, monkeypatch):
    (tmp_path / "early.py").write_text(PROBE)
    monkeypatch.syspath_prepend(tmp_path)
    ended = tmp_path / "ended"
    helper = f"import os, time; time.sleep(30); os.mkdir({str(ended)!r})"
    steps = (
        f"import subprocess, sys; helper = subprocess.Popen([sys.executable, '-c', {helper!r}], stdout=sys.stdout); "
        "print('oocgbm-facts {\"helper\": %d}' % helper.pid, flush=True)"
    )
    facts, failure = Probe("early:probe", [steps]).finish("Trying", timeout=None)
    assert (failure, ended.exists()) == (None, False)
    psutil.Process(facts["helper"]).kill()
