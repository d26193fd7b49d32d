import os
import re
import tempfile

from command_line import call, succeeded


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
