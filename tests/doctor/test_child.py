import pytest

from oocgbm.doctor.child import run_probe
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
    facts, failure = run_probe("Trying", "early:probe", [ending], timeout=None)
    assert (facts, type(failure), str(failure)) == ({"count": 1}, kind, text)
