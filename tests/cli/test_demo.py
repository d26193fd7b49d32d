import os
import re
import subprocess
import sys
import tempfile

from command_line import call, succeeded
from oocgbm.cli.demo import rehearse_binning, rehearse_prediction
from oocgbm_storage import Store


def test_the_demo_trains_out_of_core_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # Fewer rows mean a smaller budget and less to learn from, so this is harder to pass than the full demo.
    monkeypatch.setattr("oocgbm.cli.demo._TRAINING_BATCHES", 6)
    printed = succeeded(call("demo")).stdout
    store, budget = (float(re.search(rf"{before}([\d.]+) MB", printed)[1]) for before in ("store of ", "_memory="))
    assert store >= 3 * budget
    assert "streaming 0 B" not in printed
    assert float(re.search(r"Test AUC: (\S+)", printed)[1]) > 0.85
    assert os.listdir(tmp_path) == []


def test_the_rehearsals_in_other_processes_work(tmp_path):
    """The demo ignores their failures, which would only make it slower."""
    assert [*rehearse_binning(str(tmp_path / "store")), *rehearse_prediction()]
    assert Store.open(tmp_path / "store").features.bits.tolist() == [4] * 200


def test_a_cold_start_says_once_that_it_is_compiling(tmp_path):
    script = "import numpy as np; from oocgbm.model.outputs import output_transform as of\n"
    script += "of('poisson')(np.ones((1, 1))), of('binary')(np.ones((1, 1)))"
    command, environment = [sys.executable, "-c", script], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    cold, warm = (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in range(2)
    )
    assert (cold.stderr.count("Compiling kernels"), warm.stderr) == (1, "")
